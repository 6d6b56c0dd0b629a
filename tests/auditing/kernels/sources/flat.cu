// A flat launch, with the host code that goes with it.
#include <cstdio>
#include <vector>
#include <cuda_runtime.h>
#include <curand_kernel.h>

#define CHECK(call) do { cudaError_t e = (call); if (e) puts(cudaGetErrorString(e)); } while (0)

__global__ void init(curandState *state, unsigned long long seed, int n)
{
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id < n)
        curand_init(seed, id, 0, state + id);
}

__global__ void pick(curandState *state, const float *__restrict__ p, int *out, int n, int k)
{
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id >= n) return;
    curandState local = state[id];
    float total = 0.f;
    for (int a = 0; a < k; a++) total += p[id * k + a];
    float u = curand_uniform(&local) * total, sum = 0.f;
    state[id] = local;
    for (int a = 0; a < k; a++) {
        sum += p[id * k + a];
        if (u <= sum) { out[id] = a; return; }
    }
}

int main()
{
    std::vector<float> p(4096, .25f);
    curandState *state;
    CHECK(cudaMalloc(&state, 1024 * sizeof *state));
    init<<<4, 256>>>(state, 1, 1024);
}
