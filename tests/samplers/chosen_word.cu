// The sampler's own search, with the random word chosen by the test.
#include "categorical.cuh"

WB_INLINE void choose(wb::Index i, int width, categorical::Values values, const int* words,
                      int* actions) {
    actions[i] = categorical::Distribution(values, {}, width, 1.f).draw(words[i]);
}
