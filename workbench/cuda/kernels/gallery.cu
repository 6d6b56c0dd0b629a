// A plain, correct sampler. Each broken one in settings/gallery.py differs from it in one line.
#include "portable.cuh"

WB_INLINE wb::Fault sample(wb::Index thread, wb::Draws<1> draws, wb::Index agents, int width,
                           wb::Index size, wb::Index row_stride, wb::Index column_stride,
                           const float* probs, int* actions, float* log_probs) {
    const auto at = [&](int k) { return probs[thread * row_stride + k * column_stride]; };
    const auto weight = [&](int k) { return double(at(k)); };
    const auto word = [&](wb::Index stream, wb::u64 step) {
        return wb::Generator{draws.generator.seed, step, 0}.word(stream);
    };
    const wb::u64 step = draws.generator.counter;
    const wb::u32 bits = word(thread, step);
    const double uniform = (bits + 0.5) * 0x1p-32;

    double total = 0;
    bool negative = false;
    for (int k = 0; k < width; ++k) total += weight(k), negative |= at(k) < 0;
    const double point = uniform * total;
    int action = 0;
    for (double sum = weight(0); sum <= point && action < width - 1;) sum += weight(++action);

    actions[thread] = action;
    log_probs[thread] = wb::log(weight(action) / total);
    return negative || !(total > 0);
}
