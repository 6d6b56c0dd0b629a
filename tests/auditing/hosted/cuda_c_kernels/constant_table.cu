// The host fills a table of the actions' numbers, and passes the sizes in a structure.
#include <curand_kernel.h>

struct Batch {
    const float* probs;
    int rows, width;
};

__constant__ int action_of[MOST_ACTIONS];
__device__ curandStatePhilox4_32_10_t* generators[MOST_ROWS];

extern "C" {

__global__ void make_generators(int seed) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    generators[row] = new curandStatePhilox4_32_10_t;
    curand_init(seed, row, 0, generators[row]);
}

__global__ void pick(Batch batch, int* actions) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= batch.rows) return;
    const float* own = batch.probs + row * batch.width;
    const float u = curand_uniform(generators[row]);
    int column = 0;
    float sum = 0;
    for (int a = 0; a < batch.width; ++a) {
        if (own[a] > 0 && sum < u) column = a;
        sum += own[a];
    }
    actions[row] = action_of[column];
}

__global__ void time_it(long long* ticks) { *ticks = clock64(); }
}
