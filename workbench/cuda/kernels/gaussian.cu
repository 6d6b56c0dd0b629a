// workbench.GaussianSampler's kernel: one component of one action.
// Macros: SQUASH (0 none, 1 tanh, 2 softsign); DRIFTS (1 for Ornstein-Uhlenbeck noise).
#include "portable.cuh"

// The evidence is 1 for a mean, and 2 for a log_std, that is not finite or is out of range.
WB_INLINE wb::Fault sample_gaussian(wb::Index i, wb::Draws<2> draws, const float* mean,
                                    const float* log_std, float low, float high, float keep,
                                    float log_root_dt,
#if DRIFTS
                                    float* drift,
#endif
                                    float* actions, float* log_probs) {
    const wb::Fault fault = !(wb::abs(mean[i]) <= 1e30f) ? 1 : !(wb::abs(log_std[i]) <= 60.f) ? 2 : 0;
    const float log_scale = fault ? 0.f : log_std[i] + log_root_dt;
    const float normal = wb::standard_normal(draws.word[0], draws.word[1]);
    float noise = wb::exp(log_scale) * normal;
#if DRIFTS
    drift[i] = noise += keep * drift[i];
#endif
    const float u = (fault ? 0.f : mean[i]) + noise;
    float log_prob = -0.5f * normal * normal - log_scale - 0.918938533f;
#if SQUASH
    const float size = wb::abs(u);
#if SQUASH == 1
    // ln(1 - tanh^2) in a form that stays finite where tanh rounds to 1.
    const float small = wb::exp(-2.f * size), squashed = (1.f - small) / (1.f + small);
    log_prob -= 2.f * (0.693147181f - size - wb::log(1.f + small));
#else
    const float squashed = size / (1.f + size);
    log_prob += 2.f * wb::log(1.f + size);
#endif
    const float half = 0.5f * (high - low);
    const float action = 0.5f * (low + high) + half * (u < 0.f ? -squashed : squashed);
    actions[i] = action < low ? low : action > high ? high : action;
    log_probs[i] = log_prob - wb::log(half);
#else
    actions[i] = u;
    log_probs[i] = log_prob;
#endif
    return fault;
}
