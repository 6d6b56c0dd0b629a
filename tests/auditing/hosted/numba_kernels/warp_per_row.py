"""A warp for each row: a running sum by shuffles, and a ballot. Each call has a new seed."""

import itertools

import numpy as np
from numba import cuda, njit
from numba.cuda import to_device
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float64

FULL = 0xFFFFFFFF
seeds = itertools.count()


@njit
def chunks(width):
    return (width + 31) // 32


@cuda.jit(device=True, inline=True)
def running_sum(value):
    for step in range(5):
        below = cuda.shfl_up_sync(FULL, value, 1 << step)
        if cuda.laneid >= 1 << step:
            value += below
    return value


@cuda.jit(fastmath=True)
def draw(states, probs, totals, actions):
    row = cuda.grid(1) // cuda.warpsize
    if row >= len(actions):
        return
    left = xoroshiro128p_uniform_float64(states, row) * totals[row] if cuda.laneid == 0 else 0.0
    left = cuda.shfl_sync(FULL, left, 0)
    for chunk in range(chunks(probs.shape[1])):
        k = 32 * chunk + cuda.laneid
        p = np.float64(probs[row, k]) if k < probs.shape[1] else 0.0
        reached = running_sum(p)
        begun = cuda.ballot_sync(FULL, p > 0 and reached - p <= left)
        if begun and cuda.laneid == 31 - cuda.clz(begun):
            actions[row] = k
        left -= cuda.shfl_sync(FULL, reached, 31)


def sample(probs):
    rows = np.ascontiguousarray(probs.cpu().numpy()).reshape(-1, probs.shape[-1])
    states = create_xoroshiro128p_states(len(rows), seed=next(seeds))
    actions = np.zeros(len(rows), np.int64)
    totals = to_device(rows.sum(-1, dtype=np.float64))
    draw.forall(32 * len(rows), 128)(states, to_device(rows), totals, actions)
    return actions.reshape(probs.shape[:-1])
