// No cuRAND: a hash of its own, a grid-stride loop, doubles, and a local array of a fixed size.
#include <mixing.cuh>

constexpr int MAX_ACTIONS = 8;

static __device__ __noinline__ void accumulate(const double* row, double* sums, int k) {
    double sum = 0;
    for (int j = 0; j < k; ++j) sums[j] = sum += row[j];
}

extern "C" __global__ void choose(const double* weights, unsigned char* picks, float* log_probs,
                                  size_t count, int k, uint64_t seed, unsigned tick) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        double sums[MAX_ACTIONS];
        accumulate(weights + i * k, sums, k);
        const uint64_t bits = mix(mix(mix(seed) + i) + tick * 0x9E3779B97F4A7C15ull);
        const double point = (bits >> 11) * 0x1p-53 * sums[k - 1];
        int below = 0;
        for (int j = 0; j < k - 1; ++j) below += sums[j] <= point;
        picks[i] = below;
        log_probs[i] = log(weights[i * k + below] / sums[k - 1]);
    }
}
