#include <curand_kernel.h>

__global__ void explore(const float* mean, const float* log_std, float* actions, int dims,
                        unsigned long long seed, unsigned long long step) {
    const int agent = blockIdx.x * blockDim.x + threadIdx.x;
    curandStatePhilox4_32_10_t state;
    curand_init(seed, agent, 2 * dims * step, &state);
    for (int at = agent * dims; at < (agent + 1) * dims; ++at)
        actions[at] = tanhf(mean[at] + expf(log_std[at]) * curand_normal(&state));
}
