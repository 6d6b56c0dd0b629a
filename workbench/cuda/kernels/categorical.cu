// workbench.Sampler's kernel: one action for row i. An invalid row gets action 0 and a Fault.
#include "categorical.cuh"

WB_INLINE wb::Fault sample_categorical(wb::Index i,
#if !ARGMAX
                                       wb::Draws<1> draws,
#endif
                                       int width, categorical::Values values,
#if MASKED
                                       categorical::Mask mask,
#endif
                                       float inverse_temperature, int* actions) {
#if !MASKED
    const categorical::Mask mask = {};
#endif
    const categorical::Distribution row(values, mask, WIDTH ? WIDTH : width, inverse_temperature);
#if ARGMAX
    const int action = row.mode();
#else
    const int action = row.draw(draws.word[0]);
#endif
    const wb::Fault fault = row.fault();
    actions[i] = fault ? 0 : action;
    return fault;
}
