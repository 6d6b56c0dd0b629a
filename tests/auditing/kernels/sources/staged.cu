// An environment's rows are staged in dynamic shared memory, and each agent scans its own there.
#include <curand_kernel.h>

__global__ void seed_all(curandStatePhilox4_32_10_t* rng, unsigned seed) {
    unsigned g = blockIdx.x * blockDim.x + threadIdx.x;
    curand_init(seed, g, 0, &rng[g]);
}

__global__ void act(curandStatePhilox4_32_10_t* rng, const float* policy, long long* action,
                    int num_agents, int num_actions) {
    extern __shared__ float tile[];
    const int size = num_agents * num_actions;
    for (int j = threadIdx.x; j < size; j += blockDim.x) tile[j] = policy[blockIdx.x * size + j];
    __syncthreads();
    float* cdf = tile + threadIdx.x * num_actions;
    for (int a = 1; a < num_actions; ++a) cdf[a] += cdf[a - 1];
    unsigned g = blockIdx.x * blockDim.x + threadIdx.x;
    const float target = curand_uniform(&rng[g]) * cdf[num_actions - 1];
    int a = 0;
    while (cdf[a] < target) ++a;
    action[g] = a;
}
