"""A thread for each row, on torch tensors, with states that are made once."""

import torch
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

BLOCK = 48
states = create_xoroshiro128p_states(1 << 15, seed=7)


@cuda.jit(device=True)
def search(row, u):
    total = 0.0
    for p in row:
        total += p
    reached, last = 0.0, 0
    for k in range(len(row)):
        if row[k] > 0:
            reached, last = reached + row[k], k
            if u * total < reached:
                break
    return last


@cuda.jit
def draw(states, probs, actions):
    i = cuda.grid(1)
    if i < len(actions):
        u = xoroshiro128p_uniform_float32(states, i)
        actions[i] = search(probs[i], u)


def sample(probs):
    rows = probs.reshape(-1, probs.shape[-1]).contiguous().cuda()
    actions = torch.empty(len(rows), dtype=torch.int32, device="cuda")
    draw[(len(rows) + BLOCK - 1) // BLOCK, BLOCK](states, rows, actions)
    return actions.view(probs.shape[:-1])
