"""Healthy samplers in Triton, in several styles, with host code that is written for a GPU."""
# ruff: noqa: N803

import itertools

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

DEVICE = "cuda"
_calls = itertools.count(2)


def new_seed():
    return int(torch.randint(2**62, ()))


@triton.jit
def row_kernel(probs, actions, seed, k, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    p = tl.load(probs + row * k + cols, mask=cols < k, other=0.0)
    ends = tl.cumsum(p, 0)
    u = tl.rand(seed, row)
    passed = tl.sum((ends <= u * tl.max(ends, 0)).to(tl.int32), 0)
    last = tl.max(tl.where(p > 0, cols, 0), 0)
    tl.store(actions + row, tl.minimum(passed, last))


def one_row(probs):
    """A program for each row, which searches the cumulative sums."""
    assert probs.is_cuda
    rows, k = probs.contiguous().view(-1, probs.shape[-1]), probs.shape[-1]
    actions = torch.empty(len(rows), dtype=torch.int32, device=DEVICE)
    row_kernel[(len(rows),)](rows, actions, new_seed(), k, BLOCK=triton.next_power_of_2(k))
    return actions.view(probs.shape[:-1])


@triton.jit
def gumbel(seed, offsets):
    return -tl.log(-tl.log(tl.maximum(tl.rand(seed, offsets), 1e-20)))


@triton.autotune(
    [triton.Config({"ROWS": 64}, num_warps=4), triton.Config({"ROWS": 16}, num_warps=2)], key=["k"]
)
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["k"])})
@triton.jit
def tile_kernel(logits, actions, log_probs, seed, n, k, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, BLOCK)[None, :]
    cells = rows[:, None].to(tl.int64) * k + cols
    inside = (rows[:, None] < n) & (cols < k)
    x = tl.load(logits + cells, mask=inside, other=-float("inf")).to(tl.float32)
    action = (x + gumbel(seed, cells)).argmax(1)
    x -= tl.max(x, 1, keep_dims=True)
    own = tl.sum(tl.where(cols == action[:, None], x, 0.0), 1)
    tl.store(actions + rows, action, mask=rows < n)
    tl.store(log_probs + rows, own - tl.log(tl.sum(tl.exp(x), 1)), mask=rows < n)


def tiles(logits):
    """Many rows to a program, by Gumbel's maximum. It takes logits."""
    device = triton.runtime.driver.active.get_active_torch_device()
    n, k = logits[..., 0].numel(), logits.shape[-1]
    actions = torch.empty(logits.shape[:-1], dtype=torch.int64, device=device)
    log_probs = torch.empty(logits.shape[:-1], device=device)

    def grid(meta):
        return (triton.cdiv(n, meta["ROWS"]),)

    tile_kernel[grid](logits.contiguous(), actions, log_probs, new_seed(), n, k)
    return actions, log_probs


@triton.jit
def walk_kernel(probs, actions, seed, agents, k, env_stride, agent_stride, stride):
    env, agent = tl.program_id(1), tl.program_id(0)
    if agent >= agents:
        return
    row = probs + env * env_stride + agent * agent_stride
    total, last = 0.0, 0
    for j in range(k):
        p = tl.load(row + j * stride)
        total += p
        if p > 0:
            last = j
    tl.device_assert(total > 0, "a row must have some mass")
    left = tl.rand(seed, env * agents + agent) * total - tl.load(row)
    action = 0
    while left >= 0 and action < last:
        action += 1
        left -= tl.load(row + action * stride)
    tl.store(actions + env * agents + agent, action)


def walk(probs):
    """Scalars only: each program loops over its row, for as long as its own uniform needs."""
    envs, agents, k = probs.shape
    actions = probs.new_empty((envs, agents), dtype=torch.int32)
    grid = (agents + 1, envs)
    walk_kernel[grid](probs, actions, next(_calls), agents, k, *probs.stride(), num_warps=1)
    return actions


@triton.jit
def squash_kernel(mean, log_std, actions, seed, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    noise = tl.exp(tl.load(log_std + at, at < n)) * tl.randn(seed, at)
    tl.store(actions + at, libdevice.tanh(tl.load(mean + at, at < n) + noise), at < n)


def squashed(mean, log_std):
    """A Gaussian through tanh."""
    actions, n = torch.empty_like(mean), mean.numel()
    squash_kernel[(triton.cdiv(n, 256),)](mean, log_std, actions, new_seed(), n, 256)
    return actions
