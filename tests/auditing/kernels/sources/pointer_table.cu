// Generators on the device heap, and a binary search over a cumulative scratch array.
#include <curand_kernel.h>

__device__ curandState_t* generators[N_ENVS * N_AGENTS];

extern "C" {

__global__ void make_generators(int seed) {
  const int slot = threadIdx.x + blockIdx.x * blockDim.x;
  curandState_t* fresh = new curandState_t;
  if (fresh != NULL) curand_init(seed, slot, 0, fresh);
  generators[slot] = fresh;
}

__global__ void free_generators() { delete generators[threadIdx.x + blockIdx.x * blockDim.x]; }

__device__ int bisect(const float* sums, float point, int low, int high) {
  while (low < high) {
    const int middle = (low + high) / 2;
    if (sums[middle] < point) low = middle + 1; else high = middle;
  }
  return low;
}

__global__ void draw(float* distr, int* chosen, float* cumulative, int n_agents, int n_actions,
                     int use_argmax) {
  const int slot = blockIdx.x * n_agents + threadIdx.x, start = slot * n_actions;
  if (threadIdx.x >= n_agents || use_argmax) return;
  curandState_t generator = *generators[slot];
  const float u = curand_uniform(&generator);
  *generators[slot] = generator;
  cumulative[start] = distr[start];
  for (int i = 1; i < n_actions; i++)
    cumulative[start + i] = cumulative[start + i - 1] + distr[start + i];
  const float point = u * cumulative[start + n_actions - 1];
  chosen[slot] = bisect(cumulative + start, point, 0, n_actions - 1);
}

}
