// The same for a user's kernel: cuRAND, and the C library in place of the prelude for NVRTC.
#include <math.h>
#include <stdint.h>
#include "cuda_runtime.h"
#include <curand_kernel.h>

#define threadIdx twin_threadIdx
#define blockIdx twin_blockIdx
#define blockDim twin_blockDim
#define gridDim twin_gridDim
#include "threads.h"

inline long long clock64() { return 0; }
