"""A block for each row: Gumbel-max, with a reduction in shared memory."""

import math

import numba
import numpy as np
from numba import cuda
from numba.cuda import random

LANES = 8
states = random.create_xoroshiro128p_states(LANES << 14, seed=3)


@cuda.jit("void(float64[::1], int32[::1])", device=True)
def keep_best(scores, winners):
    lane = cuda.threadIdx.x
    stride = cuda.blockDim.x // 2
    while stride > 0:
        if lane < stride and scores[lane + stride] > scores[lane]:
            scores[lane] = scores[lane + stride]
            winners[lane] = winners[lane + stride]
        cuda.syncthreads()  # each round
        stride //= 2


@cuda.jit((random.xoroshiro128p_type[::1], numba.float32[:, :, :], numba.int32[:, ::1]))
def draw(states, probs, actions):
    scores = cuda.shared.array(0, numba.float64)
    winners = cuda.shared.array(shape=LANES, dtype=np.int32)
    env, agent, lane = cuda.blockIdx.y, cuda.blockIdx.x, cuda.threadIdx.x
    own = (env * cuda.gridDim.x + agent) * LANES + lane
    scores[lane], winners[lane] = -math.inf, 0
    for k in range(lane, probs.shape[2], LANES):
        u = max(random.xoroshiro128p_uniform_float64(states, own), 1e-300)
        score = math.log(probs[env, agent, k]) - math.log(-math.log(u))
        if score > scores[lane]:
            scores[lane], winners[lane] = score, k
    cuda.syncthreads()  # before the reduction
    keep_best(scores, winners)
    if lane == 0:
        actions[env, agent] = winners[0]


def sample(probs):
    envs, agents, _ = probs.shape
    stream = cuda.stream()
    actions = cuda.device_array((envs, agents), np.int32, stream=stream)
    draw[(agents, envs), LANES, stream, 8 * LANES](states, cuda.as_cuda_array(probs), actions)
    stream.synchronize()
    return actions.copy_to_host()
