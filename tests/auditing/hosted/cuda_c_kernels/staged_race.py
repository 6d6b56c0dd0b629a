"""CuPy: an exponential race, whose noise comes from the host and is staged in shared memory."""

import textwrap

import cupy as cp
import torch

THREADS = 32

SOURCE = textwrap.dedent(
    f"""
    extern "C" __global__
    void race(const float* probs, const float* uniforms, long long* actions, int rows, int width) {{
        __shared__ int winners[{THREADS}];
        const int lane = threadIdx.x, row = blockIdx.x * {THREADS} + lane;
        float best = -1;
        winners[lane] = 0;
        for (int at = row * width; row < rows && at < (row + 1) * width; ++at) {{
            const float speed = probs[at] / (1e-20f - log1pf(-uniforms[at]));
            if (probs[at] > 0 && speed > best) best = speed, winners[lane] = at % width;
        }}
        __syncthreads();
        const int other = {THREADS - 1} - lane;
        if (row - lane + other < rows) actions[row - lane + other] = winners[other];
    }}
    """
)
race = cp.RawKernel(SOURCE, "race")
generator = cp.random.default_rng()


def sample(probs):
    weights = cp.ascontiguousarray(cp.from_dlpack(probs.cuda()))
    uniforms = generator.random(weights.shape, dtype=cp.float32)
    actions = cp.empty(weights.shape[:2], dtype=cp.int64)
    blocks = (actions.size + THREADS - 1) // THREADS
    race((blocks,), (THREADS,), (weights, uniforms, actions, actions.size, weights.shape[2]))
    return torch.as_tensor(actions, device="cuda")
