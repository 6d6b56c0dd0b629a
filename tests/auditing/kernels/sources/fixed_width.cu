// Three actions, always; by rejection, with the generators in a __device__ array.
#include <curand_kernel.h>
#define ACTIONS 3

__device__ curandStateMRG32k3a pool[2048];

__global__ void prepare(long seed) {
    const int me = blockDim.x * blockIdx.x + threadIdx.x;
    curand_init(seed, me, 0, &pool[me]);
}

__global__ void reject(const float (*table)[ACTIONS], short* result) {
    const int me = blockDim.x * blockIdx.x + threadIdx.x;
    int candidate;
    do candidate = curand(&pool[me]) % ACTIONS;
    while (!(curand_uniform(&pool[me]) <= table[me][candidate]));
    result[me] = candidate;
}
