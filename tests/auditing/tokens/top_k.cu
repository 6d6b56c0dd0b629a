// Temperature and top-k by repeated selection, with a thread for each row.
#include <curand_kernel.h>

constexpr int TOP_K = 5;
constexpr float TEMPERATURE = 0.8f;

__global__ void sample(const float* logits, int* actions, int threads, int k,
                       unsigned long long seed, unsigned long long offset) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= threads) return;
    const float* row = logits + (long long)i * k;
    int best[TOP_K], found = 0;
    for (int token = 0; token < k; ++token) {
        if (row[token] == -INFINITY) continue;
        if (found == TOP_K && row[token] <= row[best[TOP_K - 1]]) continue;
        int at = found < TOP_K ? found++ : TOP_K - 1;
        for (; at > 0 && row[best[at - 1]] < row[token]; --at) best[at] = best[at - 1];
        best[at] = token;
    }
    float sums[TOP_K], total = 0;
    for (int n = 0; n < found; ++n)
        sums[n] = total += expf((row[best[n]] - row[best[0]]) / TEMPERATURE);
    curandStatePhilox4_32_10_t state;
    curand_init(seed, i, offset, &state);
    float point = curand_uniform(&state) * total;
    int n = 0;
    while (n < found - 1 && sums[n] < point) ++n;
    actions[i] = found ? best[n] : -1;
}
