// A CPU's shortcut through a tile of CartPoles. It gives exactly cartpole_step's results.
//
// A pole that has not fallen is nearly upright, so its sine needs no reduction of the angle. And one
// loop over environments is a long chain of dependent instructions, so each phase has a short one.
#pragma once

namespace cartpole {

// Writes eight environments' states as rows.
WB_INLINE void show_eight(const float* state, wb::Index num_envs, float* obs, float* final_obs) {
    using wb::f32x8;
    f32x8 part[4], rows[4];
    WB_UNROLL
    for (int k = 0; k < 4; ++k) {
        const f32x8 all = wb::load_as<f32x8>(state + k * num_envs);
        part[k] = WB_SHUFFLE(all, all, 0, 2, 4, 6, 1, 3, 5, 7);
    }
    wb::transpose_halves(part, rows);
    WB_UNROLL
    for (int k = 0; k < 4; ++k) wb::store(obs + 8 * k, rows[k]);
    WB_UNROLL
    for (int k = 0; k < 4; ++k) wb::store(final_obs + 8 * k, rows[k]);
}

}  // namespace cartpole

WB_TILE bool step_tile(wb::Index first, int size, wb::Generator generator,
                       const ACTION* __restrict__ actions, wb::Index num_envs,
                       float* __restrict__ state, int* __restrict__ steps, int max_steps,
                       float* __restrict__ obs, float* __restrict__ final_obs,
                       float* __restrict__ reward, wb::u8* __restrict__ terminated,
                       wb::u8* __restrict__ truncated, wb::u8* __restrict__ ended, float low,
                       float high) {
    using namespace cartpole;
    if (size % 8) return false;
    alignas(64) float sines[wb::TILE], cosines[wb::TILE];
    int tilted = 0;
    WB_EACH_ITEM(j, size) {
        const float angle = state[2 * num_envs + first + j];
        const wb::SineCosine pole = wb::sincos_near_zero(angle);
        sines[j] = pole.sine, cosines[j] = pole.cosine;
        tilted |= !(wb::abs(angle) < 0.75f);
    }
    if (tilted) return false;

    WB_EACH_ITEM(j, size) advance(first + j, {sines[j], cosines[j]}, actions, num_envs, state);
    for (wb::Index i = first; i < first + size; i += 8)
        show_eight(state + i, num_envs, obs + 4 * i, final_obs + 4 * i);
    int over[wb::TILE];
    WB_EACH_ITEM(j, size)
        over[j] = score(first + j, num_envs, state, steps, max_steps, reward, terminated, truncated, ended);
    wb::for_each_flagged<4>(over, first, size, generator, [&](wb::Index i, wb::Draws<4> draws) {
        cartpole_reset(i, draws, num_envs, state, steps, low, high, obs);
    });
    return true;
}
