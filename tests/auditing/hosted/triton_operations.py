"""Kernels that use much of Triton's language. As a script, it saves their results to a file.

Run so under TRITON_INTERPRET=1, it gives what the emulation is compared with.
"""

import sys

import torch
import triton
import triton.language as tl

PROGRAMS, WIDTH, LINES = 6, 16, 16


@triton.jit
def put(out, line, value):
    cols = tl.arange(0, 16)
    tl.store(out + (tl.program_id(0) * 16 + line) * 16 + cols, (value + cols * 0).to(tl.float64))


@triton.jit
def random_numbers(x, i, out, seed):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    put(out, 0, tl.rand(seed, at))
    put(out, 1, tl.randint(seed, at))
    put(out, 2, tl.randn(seed, at))
    put(out, 3, tl.rand(seed, at.to(tl.int64) + 2**40))
    put(out, 4, tl.rand(seed + tl.program_id(0), -at))
    a, b, c, d = tl.rand4x(seed, at)
    put(out, 5, a + 2 * b + 3 * c + 4 * d)
    a, b, c, d = tl.randn4x(7, at, 7)
    put(out, 6, a + 2 * b + 3 * c + 4 * d)


@triton.jit
def integers(x, i, out, seed):
    n = tl.load(i + tl.program_id(0) * 16 + tl.arange(0, 16))
    u = n.to(tl.uint32, bitcast=True)
    put(out, 0, n // 7 + n % -5)
    put(out, 1, u // 7 + u % 5)
    put(out, 2, (n >> 3) ^ (n << 5))
    put(out, 3, (u >> 3) | 1)
    put(out, 4, tl.umulhi(u, u))
    put(out, 5, tl.minimum(u, 2**31).to(tl.int64) + tl.maximum(n, 3))
    put(out, 6, (u > 100).to(tl.int32) + 2 * (n > 100).to(tl.int32))
    put(out, 7, n.to(tl.int8).to(tl.int32) + n.to(tl.uint8))
    put(out, 8, n * n)
    put(out, 9, tl.abs(n) + tl.xor_sum(n, 0).to(tl.int64))
    put(out, 10, tl.histogram(n & 15, 16))
    put(out, 11, tl.cumsum(n & 255, 0, reverse=True))


@triton.jit
def floats(x, i, out, seed):
    cols = tl.arange(0, 16)
    v = tl.load(x + tl.program_id(0) * 16 + cols, mask=cols < 13)
    put(out, 0, tl.exp(v) + tl.exp2(v) + tl.sin(v) + tl.cos(v) + tl.erf(v))
    put(out, 1, tl.log(v))
    put(out, 2, tl.sqrt(tl.abs(v)) + tl.rsqrt(v * v + 1) + tl.log2(v * v + 1))
    put(out, 3, tl.floor(v) + 3 * tl.ceil(v) + (v * 9).to(tl.int32))
    put(out, 4, tl.clamp(v, -0.5, 0.25) + tl.fma(v, v, v) + v % 0.3)
    put(out, 5, tl.softmax(v) + tl.sigmoid(v))
    put(out, 6, v.to(tl.float16) * v.to(tl.float16))
    put(out, 7, v.to(tl.int32, bitcast=True))
    put(out, 8, tl.sort(v, descending=True))
    put(out, 9, tl.cumprod(v + 1, 0) + tl.cumsum(v, 0))
    put(out, 10, tl.argmax(tl.floor(v), 0) + 16 * tl.argmin(tl.floor(v), 0))
    put(out, 11, tl.gather(v, 15 - cols, 0) + tl.flip(v, 0))


@triton.jit
def decayed(a, x, b, y):
    return a * b, x * b + y


@triton.jit
def shapes(x, i, out, seed):
    cols = tl.arange(0, 16)
    v = tl.load(x + tl.program_id(0) * 16 + cols)
    square = v[:, None] * cols[None, :]
    put(out, 0, tl.sum(square, 0) + tl.max(tl.trans(square), 0) + tl.min(square))
    put(out, 1, tl.sum(tl.dot(square, square, input_precision="ieee"), 1))
    left, right = tl.split(tl.reshape(v, (8, 2)))
    put(out, 2, tl.reshape(tl.join(right, left * 2), (16,)))
    put(out, 3, tl.interleave(left, left + right))
    put(out, 4, tl.associative_scan((v * 0 + 0.5, v), 0, decayed)[1])
    put(out, 5, tl.sum(tl.cumsum(square, 1), 0) + tl.num_programs(0))
    put(out, 6, tl.sum(tl.full((16, 4), 2, tl.int32), 1))


@triton.jit
def halved(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def branches(x, i, out, seed):
    program = tl.program_id(0)
    if program == 4:
        return
    n, steps = program + 1, program * 0
    while n != 1:
        n = halved(n)
        steps += 1
    put(out, 0, steps)
    total = tl.zeros((16,), tl.float32)
    for row in range(program, -1, -2):
        if tl.load(x + row) > 0:
            total += tl.load(x + row * 16 + tl.arange(0, 16))
        else:
            total -= 1
    put(out, 1, total)
    put(out, 2, tl.load(x + 1 if program > 2 else x + 2))


@triton.jit
def atomics(x, i, out, seed):
    program, cols = tl.program_id(0), tl.arange(0, 16)
    put(out, 0, tl.atomic_add(i, program))
    tl.atomic_max(i + 16 + cols, program * 2**28, mask=cols > 3)
    tl.atomic_add(x + cols % 4, 1.0)
    tl.atomic_min(x + 16, -program.to(tl.float32))
    tl.atomic_xor(i + 1, 1 << program)
    put(out, 1, tl.atomic_xchg(i + 2, program))


@triton.jit
def lock(x, i, out, seed):
    flag = (out + 255).to(tl.pointer_type(tl.int32))
    while tl.atomic_cas(flag, 0, 1) == 1:
        pass
    tl.store(x, tl.load(x) * 0.5 + tl.program_id(0))
    tl.atomic_xchg(flag, 0)


@triton.jit
def block_pointers(x, i, out, seed):
    block = tl.make_block_ptr(x, (6, 13), (16, 1), (tl.program_id(0), 0), (2, 8), (1, 0))
    for line in tl.static_range(2):
        loaded = tl.load(block, boundary_check=(0, 1), padding_option="zero")
        put(out, line, tl.reshape(loaded, (16,)))
        block = tl.advance(block, (0, 8))
    into = tl.make_block_ptr(i, (90,), (1,), (tl.program_id(0) * 16,), (16,), (0,))
    tl.store(into, tl.arange(0, 16), boundary_check=(0,))


@triton.jit
def descriptors(x, i, out, seed):
    table = tl.make_tensor_descriptor(x, [6, 13], [16, 1], [2, 8])
    put(out, 0, tl.reshape(table.load([tl.program_id(0), 8]), (16,)))


_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
CASES = [(random_numbers, seed) for seed in (5, -3, 2**31 + 9, 2**50 + 1, 2**63 + 7)]
CASES += [(kernel, 0) for kernel in (integers, floats, shapes, branches, atomics, lock)]
CASES += [(block_pointers, 0)] * (_VERSION < (3, 9)) + [(descriptors, 0)] * (_VERSION >= (3, 5))


def run(kernel, seed):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(PROGRAMS, WIDTH, generator=generator)
    i = torch.randint(-(2**31), 2**31, x.shape, generator=generator, dtype=torch.int32)
    out = torch.zeros(PROGRAMS, LINES, WIDTH, dtype=torch.float64)
    kernel[(PROGRAMS,)](x, i, out, seed)
    return x, i, out


if __name__ == "__main__":
    torch.save([run(*case) for case in CASES], sys.argv[1])
