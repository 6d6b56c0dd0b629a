// Broken on purpose. Every histogram is perfect, yet all environments act alike.
#include "portable.cuh"

WB_INLINE void sample(wb::Index thread, wb::Draws<1> draws, wb::Index agents, int width,
                      const float* probs, int* actions) {
    const wb::Index stream = thread % agents;  // threadIdx.x, without blockIdx.x
    float total = 0.f;
    for (int k = 0; k < width; ++k) total += probs[k];
    const float point = total * wb::open_unit(draws.generator.word(stream));
    float sum = 0.f;
    int action = 0;
    for (int k = 0; k < width && sum <= point; ++k) {
        if (probs[k] > 0.f) action = k;
        sum += probs[k];
    }
    actions[thread] = action;
}
