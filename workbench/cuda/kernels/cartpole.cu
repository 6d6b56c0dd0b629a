// CartPole-v1's dynamics (Barto, Sutton and Anderson, 1983), in float32.
// `state` is [4, num_envs]: position, velocity, angle, angular velocity. ACTION is an integer type.
#include "portable.cuh"

namespace cartpole {
constexpr float GRAVITY = 9.8f, CART_MASS = 1.f, POLE_MASS = 0.1f, HALF_LENGTH = 0.5f;
constexpr float FORCE = 10.f, SECONDS_PER_STEP = 0.02f;
constexpr float MAX_POSITION = 2.4f, MAX_ANGLE = float(12 * 3.14159265358979323846 / 180);

WB_INLINE float start(wb::u32 word, float low, float high) {
    return low + (high - low) * wb::open_unit(word);
}

template <class F> struct State { F part[4]; };

WB_INLINE float force_of(ACTION action) { return int(action) == 1 ? FORCE : -FORCE; }

// The state one step later. F is float, or several of them. `pole` is of the state's angle.
template <class F>
WB_INLINE State<F> advanced(const State<F>& now, const wb::SineCosineOf<F>& pole, const F& force) {
    constexpr float per_mass = 1.f / (CART_MASS + POLE_MASS), moment = POLE_MASS * HALF_LENGTH;
    const F &position = now.part[0], &velocity = now.part[1], &angle = now.part[2], &spin = now.part[3];
    const F push = (force + moment * spin * spin * pole.sine) * per_mass;
    const F inertia = HALF_LENGTH * (4.f / 3 - POLE_MASS * per_mass * pole.cosine * pole.cosine);
    const F spin_rate = (GRAVITY * pole.sine - pole.cosine * push) / inertia;
    const F acceleration = push - moment * per_mass * spin_rate * pole.cosine;
    return {{position + SECONDS_PER_STEP * velocity, velocity + SECONDS_PER_STEP * acceleration,
             angle + SECONDS_PER_STEP * spin, spin + SECONDS_PER_STEP * spin_rate}};
}

// Counts the step that led here. Returns the sum of the ways in which it ends the episode.
constexpr int FELL = 1, TIMED_OUT = 2;
WB_INLINE int count_step(float position, float angle, int& steps, int max_steps) {
    const int fell = int(wb::abs(position) > MAX_POSITION) | int(wb::abs(angle) > MAX_ANGLE);
    return fell * FELL | int(++steps >= max_steps) * TIMED_OUT;
}

WB_INLINE void tell_ends(wb::u8 ends, wb::u8& terminated, wb::u8& truncated, wb::u8& ended) {
    terminated = (ends & FELL) != 0, truncated = (ends & TIMED_OUT) != 0, ended = ends != 0;
}
}  // namespace cartpole

WB_INLINE void cartpole_reset(wb::Index i, wb::Draws<4> draws, wb::Index num_envs, float* state,
                              int* steps, float low, float high, float* obs) {
    WB_UNROLL
    for (int k = 0; k < 4; ++k)
        obs[4 * i + k] = state[k * num_envs + i] = cartpole::start(draws.word[k], low, high);
    steps[i] = 0;
}

// The evidence is the action itself, clamped to an int.
WB_INLINE wb::Fault cartpole_check(wb::Index i, const ACTION* actions) {
    const ACTION action = actions[i], most = 0x7FFFFFFF;
    const int clamped = int(action > most ? most : action < -most ? -most : action);
    return clamped == 1 ? 0 : clamped;
}

// True if the episode ends. cartpole_reset then follows, and `obs` becomes the next episode's first
// observation. `final_obs` is always the state that the action led to.
WB_INLINE bool cartpole_step(wb::Index i, const ACTION* actions, wb::Index num_envs, float* state,
                             int* steps, int max_steps, float* obs, float* final_obs, float* reward,
                             wb::u8* terminated, wb::u8* truncated, wb::u8* ended) {
    using namespace cartpole;
    State<float> now;
    WB_UNROLL
    for (int k = 0; k < 4; ++k) now.part[k] = state[k * num_envs + i];
    const State<float> next = advanced(now, wb::sincos(now.part[2]), force_of(actions[i]));
    WB_UNROLL
    for (int k = 0; k < 4; ++k)
        obs[4 * i + k] = final_obs[4 * i + k] = state[k * num_envs + i] = next.part[k];
    const int ends = count_step(next.part[0], next.part[2], steps[i], max_steps);
    tell_ends(ends, terminated[i], truncated[i], ended[i]);
    reward[i] = 1.f;
    return ends;
}
