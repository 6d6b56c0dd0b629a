"""Temperature and min-p, fused with a Gumbel draw in Triton."""

import itertools
import math

import torch
import triton
import triton.language as tl

_seeds = itertools.count()


@triton.jit
def _kernel(logits, out, rows, k, seed, heat, floor, ROWS: tl.constexpr, K: tl.constexpr):  # noqa: N803
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, K)
    at = row[:, None] * k + token[None, :]
    inside = (row[:, None] < rows) & (token[None, :] < k)
    x = tl.load(logits + at, inside, other=-float("inf")).to(tl.float32) / heat
    x = tl.where(x >= tl.max(x, 1)[:, None] + floor, x, -float("inf"))
    u = tl.maximum(tl.rand(seed, at), 1e-10)
    tl.store(out + row, tl.argmax(x - tl.log(-tl.log(u)), 1), row < rows)


def sample(logits):
    flat = logits.cuda().contiguous().flatten(0, 1)
    rows, k = flat.shape
    out = torch.empty(rows, dtype=torch.int32, device="cuda")
    width = triton.next_power_of_2(k)
    tile = max(1, 16384 // width)
    grid = (triton.cdiv(rows, tile),)
    _kernel[grid](flat, out, rows, k, next(_seeds), 0.8, math.log(0.1), ROWS=tile, K=width)
    return out.view(logits.shape[:2])
