// A block for each row: its threads scan the row in shared memory.
#include <curand_kernel.h>

__global__ void scan_sample(const float* probs, int* actions, int k, unsigned long long seed,
                            unsigned long long step) {
    __shared__ float sums[64], point;
    const int t = threadIdx.x;
    const float own = t < k ? probs[blockIdx.x * k + t] : 0.0f;
    __shared__ int winner;
    sums[t] = own;
    __syncthreads();
    for (int reach = 1; reach < k; reach *= 2) {
        const float left = t >= reach ? sums[t - reach] : 0.0f;
        __syncthreads();  // all have read
        sums[t] += left;
        __syncthreads();  // all have written
    }
    if (t == 0) {
        curandStatePhilox4_32_10_t rng;
        curand_init(seed, blockIdx.x, step, &rng);
        point = curand_uniform(&rng) * sums[k - 1];
        winner = 0;
    }
    __syncthreads();
    if (own > 0 && (t == 0 || sums[t - 1] < point)) atomicMax(&winner, t);
    __syncthreads();
    if (t == 0) actions[blockIdx.x] = winner;
}
