// Scans along time, one call per environment. Arrays are [steps, num_envs].
#include "portable.cuh"

// Generalised advantage estimation. `next_values` is the value of the state that each action
// led to, before any reset. So a time limit bootstraps from it and a termination does not,
// and credit crosses neither.
WB_INLINE void advantages(wb::Index i, wb::Index steps, wb::Index num_envs, const float* rewards,
                          const float* values, const float* next_values, const wb::u8* terminated,
                          const wb::u8* truncated, float gamma, float gae_lambda, float* out) {
    float advantage = 0.f;
    for (wb::Index at = (steps - 1) * num_envs + i; at >= 0; at -= num_envs) {
        const float future = terminated[at] ? 0.f : gamma * next_values[at];
        const float later = terminated[at] | truncated[at] ? 0.f : gamma * gae_lambda * advantage;
        out[at] = advantage = rewards[at] + future - values[at] + later;
    }
}

// Each episode's return so far. `running` carries unfinished ones to the next rollout.
WB_INLINE void episode_returns(wb::Index i, wb::Index steps, wb::Index num_envs,
                               const float* rewards, const wb::u8* ended, float* running,
                               float* out) {
    float sum = running[i];
    for (wb::Index at = i; at < steps * num_envs; at += num_envs) {
        out[at] = sum += rewards[at];
        sum = ended[at] ? 0.f : sum;
    }
    running[i] = sum;
}
