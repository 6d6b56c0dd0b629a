"""The emulator computes what CUDA's documentation says, and refuses by name what it lacks."""

from contextlib import nullcontext

import numpy as np
import pytest

from tests.auditing.kernels.support import USES_THE_LAST_SHARED_WORDS, sampler_for
from tests.auditing.kernels.zoo import SOURCES
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.core.errors import SettingError

ROWS = {"probs": np.full((4, 64, 2), 0.5)}


def bits(test, t):
    return sum(1 << lane for lane in range(32) if test(t // 32 * 32 + lane))


# Of thread t in block b, in the order of features.cu.
EXPECTED = {
    "indices": lambda t, b: (
        t % 4 + 10 * (t // 4 % 8) + 100 * (t // 32) + 1000 * (b % 2) + 10_000 * (b // 2)
    ),
    "shared memory": lambda t, b: 63 - t + b,
    "atomics and a counting barrier": lambda t, b: 16 + 100 * 2016 + 1_000_000 * 63,
    "a device variable": lambda t, b: (64 * b + t) % 10,
    "shuffle": lambda t, b: t // 8 * 8 + 3,
    "shuffle up": lambda t, b: t - 2 if t % 16 >= 2 else t,
    "shuffle down": lambda t, b: 2 * (t + 5 if t % 32 < 27 else t) + 1,
    "shuffle xor": lambda t, b: t ^ 1,
    "ballot": lambda t, b: bits(lambda other: other % 3 == 0, t),
    "any and all": lambda t, b: 2 if t < 32 else 1,
    "active mask": lambda t, b: 0xAAAAAAAA * (t % 2),
    "reduce and match": lambda t, b: 496 + 1024 * (t // 32) + 4,
    "dynamic shared and constant memory": lambda t, b: [3, 2, 7, 5][t % 4],
    "the heap": lambda t, b: 4 + 0x100 + 1,
    "intrinsics": lambda t, b: 2 + 10 * (t > 0) + 700 + 3000 + 20_000 + 100_000 * (2**32 - 1),
    "tiles": lambda t, b: t // 8 * 8 + 7 + 300,
    # Philox4x32-10's published known answers: for zeros, for ones, and for the digits of pi.
    "Philox, zeros": lambda t, b: [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8][t % 4],
    "Philox, ones": lambda t, b: [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD][t % 4],
    "XORWOW skips ahead to where NVIDIA's own code does": lambda t, b: 1,
    "Philox, pi": lambda t, b: [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1][t % 4],
}


@pytest.fixture(scope="module")
def results():
    launch = {"args": "probs,actions,step", "block": "4,8,2", "grid": "1,2,2"}
    sampler = sampler_for(own=f"{SOURCES}/features.cu:features", **launch)
    # A launch at a time, each with new inputs, so that all are searched for races.
    drawn = {name: sampler.draw(dict(ROWS), 1).actions[0].tolist() for name in EXPECTED}
    assert [warning.code for warning in sampler.warnings] == ["kernel.limit"]  # the huge malloc
    return drawn


@pytest.mark.parametrize("name", EXPECTED)
def test_a_feature(results, name):
    assert results[name] == [[EXPECTED[name](t, b) for t in range(64)] for b in range(4)]


def run(body, before=""):
    source = f"""{before}
        __global__ void f(const float* probs, int* actions, int k) {{
            const int i = blockIdx.x * blockDim.x + threadIdx.x;
            actions[i] = 0;
            {body}
        }}"""
    sampler = sampler_for(source=source, timeout=1)
    sampler.draw(ROWS, 1)
    return sampler


@pytest.mark.parametrize(
    ("body", "before", "message"),
    [
        ('asm volatile("exit;");', "", "'asm' is not emulated on the CPU: inline PTX"),
        ("cub::WarpScan<int> scan;", "#include <cub/cub.cuh>", "not emulated on the CPU: CUB"),
        ("__nv_fp8_e4m3 x(probs[i]);", "#include <cuda_fp8.h>", "8-bit floats"),
        ("f<<<1, 1>>>(probs, actions, k);", "", "a kernel from a kernel"),
        ("actions[i] = rand() % k;", "", "'rand' is not emulated on the CPU: a host function"),
        ("actions[i] = __dp4a(1, 2, 3);", "", "If '__dp4a' is part of CUDA"),
        ("actions[i] = k +;", "", "editor.cu:5: error: expected primary-expression"),
        ("actions[i] = (k;", "", "editor.cu:5: error: this '(' is never closed"),
        ("actions[i] = helper(k);", '#include "mine.cuh"', "not found (see -I): mine.cuh"),
        ("atomicAdd(k, 1);", "", "editor.cu:5: error: no matching function"),
        ("actions[i] = width;", "__constant__ int width;", "would be filled by host code"),
        ("actions[i] = helper(k);", "__device__ int helper(int);", "does not define it"),
        ("huge[i] = k;", "__device__ float huge[1ull << 33];", "too large"),
    ],
)
def test_what_cannot_run_is_refused_by_name(body, before, message):
    with pytest.raises(SettingError) as refusal:
        run(body, before)
    assert message in refusal.value.problem


@pytest.mark.parametrize(
    ("body", "before", "code", "message"),
    [
        ("volatile float big[1 << 26]; big[i] = k;", "", "kernel.crash", "512 KB of local memory"),
        ("__shared__ float big[1 << 26]; big[i] = k;", "", "kernel.crash", "268,435,456 bytes"),
        ("while (true) {}", "", "kernel.hang", "still running after 1 s"),
        ("actions[i] = 7 / (k - 2);", "", "kernel.crash", "divides an integer by zero"),
        ("assert(i != 70);", "", "kernel.crash", "Thread 70 of f (blockIdx 1, threadIdx 6) fails"),
        ("actions[i] = probs[i - (1ll << 31)];", "", "kernel.out-of-bounds", "probs[-2147483648]"),
        ("int* p = a; p[i + 1] = k;", "__device__ int b[9], a[256]; __device__ int c[256], d[9];",
         "kernel.out-of-bounds", "Thread 255"),
        ("int* p = new int[3]; p[0] = 1; actions[i] = p[k + 1];", "",
         "kernel.out-of-bounds", "new"),
        ("actions[i] = ++count;", "__device__ int count;", "kernel.race", "a __device__ variable"),
    ],
)  # fmt: skip
def test_a_fault_has_its_line(body, before, code, message):
    with pytest.raises(KernelFaultError) as fault:
        run(body, before)
    finding = fault.value.finding
    assert finding.code == code
    assert message in finding.message
    assert finding.where.line in ((2, 5) if "volatile" in body else (5,))


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (232_448, ""),
        (232_452, "232,452 bytes of shared memory, .* can opt in to at most 232,448"),
        (232_444, "the launch gives it 58,111"),
        ("", "outside the 12,288 elements that a block has by default"),
    ],
)
def test_shared_memory_beyond_48_kb_needs_opting_in(shared, message):
    source = USES_THE_LAST_SHARED_WORDS.replace("BYTES", "232448")
    with pytest.raises(KernelFaultError, match=message) if message else nullcontext():
        assert sampler_for(source=source, shared=shared).draw(ROWS, 1).actions.max() == 1


def test_harmless_habits_are_no_errors():
    """All threads store one value; and what a GPU would compute otherwise gets a warning."""
    body = """volatile __shared__ int width, unset[64];
        width = k;
        actions[i] = width * unset[threadIdx.x] * (unsigned)(probs[i] * 1e10f);"""
    assert [warning.code for warning in run(body).warnings] == ["kernel.undefined"] * 2
