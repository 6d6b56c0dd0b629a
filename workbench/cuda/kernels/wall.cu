// A surrogate of a wall model: each node corrects its own estimate of the wall stress.
// `state` is [3, nodes]: z (modelled over true stress), L (log sampling height), x (fluctuation).
// Of a node's words, 0 to 3 start an episode, and 4 and 5 drive the fluctuation.
#include "portable.cuh"

namespace wall {
constexpr float PER_KAPPA = 1.f / 0.41f, INTERCEPT = 5.2f;

WB_INLINE float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

WB_INLINE void start(const wb::u32* words, float (&node)[3]) {
    node[0] = wb::exp(0.693147181f * (2.f * wb::open_unit(words[0]) - 1.f));
    node[1] = 5.f + 2.f * wb::open_unit(words[1]);
    node[2] = wb::standard_normal(words[2], words[3]);
}

// Velocity, height-scaled gradient and log height, in modelled wall units.
WB_INLINE void observe(const float (&node)[3], float (&seen)[3]) {
    const float q = 1.f / wb::sqrt(node[0]);
    seen[0] = q * (node[1] * PER_KAPPA + INTERCEPT + node[2]);
    seen[1] = q * (PER_KAPPA + 0.25f * node[2]);
    seen[2] = node[1] + 0.5f * wb::log(node[0]);
}
}  // namespace wall

WB_INLINE void wall_reset(wb::Index i, wb::Draws<4> draws, wb::Index nodes, float* state,
                          int* steps, float* obs) {
    float node[3], seen[3];
    wall::start(draws.word, node);
    wall::observe(node, seen);
    WB_UNROLL
    for (int k = 0; k < 3; ++k) {
        state[k * nodes + i] = node[k];
        obs[3 * i + k] = seen[k];
    }
    steps[i] = 0;
}

// Clipping would pass a NaN on, so it is refused first.
WB_INLINE wb::Fault wall_check(wb::Index i, const float* actions) {
    return wb::abs(actions[i]) < wb::infinity() ? 0 : 1;
}

// A node whose episode ends starts its next one at once: `obs` is then the new episode's first
// observation. `final_obs` is always where the action led.
WB_INLINE void wall_step(wb::Index i, const float* actions, wb::Draws<8> draws, wb::Index nodes,
                         float* state, int* steps, int max_steps, float* obs, float* final_obs,
                         float* reward, wb::u8* terminated, wb::u8* truncated, wb::u8* ended) {
    using namespace wall;
    const float factor = wall_check(i, actions) ? 1.f : clip(actions[i], 0.9f, 1.1f);
    const float gust = 0.435889894f * wb::standard_normal(draws.word[4], draws.word[5]);
    const float next[3] = {clip(state[i] * factor, 0.25f, 4.f), state[nodes + i],
                           0.9f * state[2 * nodes + i] + gust};
    float fresh[3], seen[3], seen_fresh[3];
    start(draws.word, fresh);
    observe(next, seen);
    observe(fresh, seen_fresh);

    const int age = steps[i] + 1, over = age >= max_steps;
    WB_UNROLL
    for (int k = 0; k < 3; ++k) {
        state[k * nodes + i] = over ? fresh[k] : next[k];
        obs[3 * i + k] = over ? seen_fresh[k] : seen[k];
        final_obs[3 * i + k] = seen[k];
    }
    steps[i] = over ? 0 : age;
    reward[i] = -wb::abs(next[0] - 1.f);
    terminated[i] = 0;
    truncated[i] = ended[i] = over;
}
