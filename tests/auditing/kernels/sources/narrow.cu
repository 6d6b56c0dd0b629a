// Rows and log-probabilities in 16 bits, and all arithmetic in 32. -D REAL=... chooses the type.
#include <cuda_bf16.h>
#include <curand_kernel.h>

__global__ void draw(const REAL* __restrict__ probs, int* actions, REAL* log_probs, int rows, int k,
                     unsigned long long seed, unsigned long long step, REAL temperature) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    const REAL* p = probs + row * k;
    curandStatePhilox4_32_10_t state;
    curand_init(seed, row, step, &state);

    float total = 0;
    for (int j = 0; j < k; ++j) total += float(p[j] / temperature);
    const float uniform = curand_uniform(&state);
    float sum = 0;
    int action = -1;
    for (int j = 0; j < k && sum <= uniform * total; ++j) {
        if (__hgt(p[j], REAL(0))) action = j;
        sum += float(p[j]);
    }
    actions[row] = action;
    log_probs[row] = action < 0 ? REAL(0) : hlog(p[action]);
}
