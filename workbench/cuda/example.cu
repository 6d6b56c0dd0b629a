#include <curand_kernel.h>

__global__ void setup(curandState* states, unsigned long long seed, int threads) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < threads) curand_init(seed, i, 0, &states[i]);
}

__global__ void sample(curandState* states, const float* probs, int* actions, int threads, int k) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= threads) return;
    const float* row = probs + i * k;
    float total = 0;
    for (int j = 0; j < k; ++j) total += row[j] >= 0 ? row[j] : NAN;  // an invalid row gives -1

    // curand_uniform may return 1, so the search may pass every sum: keep the last possible action.
    curandState state = states[i];
    float point = curand_uniform(&state) * total, sum = 0;
    int action = -1;
    for (int j = 0; j < k && sum <= point; ++j) {
        if (row[j] > 0) action = j;
        sum += row[j];
    }
    states[i] = state;
    actions[i] = action;
}
