// A CPU's shortcut through a tile of CartPoles. It gives exactly cartpole_step's results.
//
// A pole that has not fallen is nearly upright, so its sine needs no reduction of the angle. The
// rest is cartpole_step's own arithmetic, on several vectors at once.
#pragma once

namespace cartpole {

constexpr int BATCH = wb::Floats::COUNT;

// Writes eight environments' states as rows.
WB_INLINE void show_eight(const float* state, wb::Index num_envs, float* obs, float* final_obs) {
    using wb::f32x8;
    f32x8 parts[4], pairs[4];
    WB_UNROLL
    for (int k = 0; k < 4; ++k) parts[k] = wb::load_as<f32x8>(state + k * num_envs);
    wb::transpose_halves(parts, pairs);
    const f32x8 rows[4] = {WB_SHUFFLE(pairs[0], pairs[1], 0, 1, 2, 3, 8, 9, 10, 11),
                           WB_SHUFFLE(pairs[2], pairs[3], 0, 1, 2, 3, 8, 9, 10, 11),
                           WB_SHUFFLE(pairs[0], pairs[1], 4, 5, 6, 7, 12, 13, 14, 15),
                           WB_SHUFFLE(pairs[2], pairs[3], 4, 5, 6, 7, 12, 13, 14, 15)};
    WB_UNROLL
    for (int k = 0; k < 4; ++k) __builtin_memcpy(obs + 8 * k, &rows[k], sizeof rows[k]);
    WB_UNROLL
    for (int k = 0; k < 4; ++k) __builtin_memcpy(final_obs + 8 * k, &rows[k], sizeof rows[k]);
}

}  // namespace cartpole

#define WB_SHORTCUT step_tile
WB_TILE bool step_tile(wb::Index first, int size, wb::Generator generator,
                       const ACTION* __restrict__ actions, wb::Index num_envs,
                       float* __restrict__ state, int* __restrict__ steps, int max_steps,
                       float* __restrict__ obs, float* __restrict__ final_obs,
                       float* __restrict__ reward, wb::u8* __restrict__ terminated,
                       wb::u8* __restrict__ truncated, wb::u8* __restrict__ ended, float low,
                       float high) {
    using namespace cartpole;
    if (size % BATCH) return false;
    alignas(64) float forces[wb::TILE];
    int tilted = 0;
    WB_EACH_ITEM(j, size) {
        forces[j] = force_of(actions[first + j]);
        tilted |= !(wb::abs(state[2 * num_envs + first + j]) < 0.75f);
    }
    if (tilted) return false;

    for (int at = 0; at < size; at += BATCH) {
        const wb::Index start = first + at;
        State<wb::Floats> now;
        WB_UNROLL
        for (int k = 0; k < 4; ++k) now.part[k] = wb::Floats::load(state + k * num_envs + start);
        const auto pole = wb::sincos_near_zero(now.part[2]);
        const auto next = advanced(now, pole, wb::Floats::load(forces + at));
        WB_UNROLL
        for (int k = 0; k < 4; ++k) next.part[k].store(state + k * num_envs + start);
        alignas(64) int ends[BATCH];
        WB_EACH_ITEM(j, BATCH) {
            const wb::Index i = start + j;
            ends[j] = count_step(state[i], state[2 * num_envs + i], steps[i], max_steps);
            reward[i] = 1.f;
        }
        for (wb::Index i = start; i < start + BATCH; i += 8)
            show_eight(state + i, num_envs, obs + 4 * i, final_obs + 4 * i);
        WB_EACH_ITEM(j, BATCH)
            tell_ends(ends[j], terminated[start + j], truncated[start + j], ended[start + j]);
    }

    int restarting[wb::TILE + 16];
    const int count = wb::list_flagged(ended + first, size, restarting);
    for (int n = 0; n < 16; ++n) restarting[count + n] = 0;  // Philox runs for 16 at once.
    for (int done = 0; done < count; done += 16) {
        wb::Chains index, words[4];
        WB_UNROLL
        for (int n = 0; n < 16; ++n) index.chain[n / 4][n % 4] = first + restarting[done + n];
        generator.block(index, words);
        for (int n = 0; n < 16 && done + n < count; ++n) {
            wb::Draws<4> draws;
            for (int k = 0; k < 4; ++k) draws.word[k] = wb::u32(words[k].chain[n / 4][n % 4]);
            cartpole_reset(first + restarting[done + n], draws, num_envs, state, steps, low, high, obs);
        }
    }
    return true;
}
