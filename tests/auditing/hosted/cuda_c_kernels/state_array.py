"""PyCUDA on torch's tensors: a thread for each row, and an array of cuRAND states."""

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401
import pycuda.driver as cuda
import torch
from pycuda import characterize
from pycuda.compiler import SourceModule

SOURCE = """
#include <curand_kernel.h>

extern "C" __global__ void seed_states(curandState* states, unsigned long long seed, int rows) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) curand_init(seed, row, 0, &states[row]);
}

extern "C" __global__ void draw(curandState* states, const float* probs, int* actions,
                                int rows, int width) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    const float* own = probs + row * width;
    float total = 0;
    for (int a = 0; a < width; ++a) total += own[a];
    curandState state = states[row];
    float left = curand_uniform(&state) * total;
    states[row] = state;
    int action = 0;
    for (int a = 0; a < width && left > 0; ++a)
        if (own[a] > 0) action = a, left -= own[a];
    actions[row] = action;
}
"""
MOST_ROWS = 20_000
BLOCK = (96, 1, 1)

module = SourceModule(SOURCE, no_extern_c=True)
seed_states, draw = module.get_function("seed_states"), module.get_function("draw")
states = cuda.mem_alloc(
    MOST_ROWS * characterize.sizeof("curandState", "#include <curand_kernel.h>")
)


class Holder(cuda.PointerHolderBase):
    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.gpudata = tensor, tensor.data_ptr()

    def get_pointer(self):
        return self.gpudata


def grid_for(rows):
    return (rows + BLOCK[0] - 1) // BLOCK[0], 1


def seed():
    number = np.uint64(np.random.randint(2**31))
    seed_states(states, number, np.int32(MOST_ROWS), block=BLOCK, grid=grid_for(MOST_ROWS))


seed()


def sample(probs):
    probs = probs.cuda().contiguous()
    actions = torch.empty(probs.shape[:2], dtype=torch.int32, device="cuda")
    rows, width = actions.numel(), probs.shape[2]
    pointers = states, Holder(probs), np.intp(actions.data_ptr())
    draw(*pointers, np.int32(rows), np.int32(width), block=BLOCK, grid=grid_for(rows))
    return actions
