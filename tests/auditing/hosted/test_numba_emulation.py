"""Numba's emulation does what a GPU does, and says so where it cannot."""

import collections
import math
import random
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda
from numba.cuda import libdevice
from numba.cuda import random as generators
from numba.extending import overload

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import Host, NotEmulatedError
from workbench.auditing.subjects.hosted.numba.xoroshiro import seeded_states
from workbench.auditing.subjects.numbers import Chosen

FULL = 0xFFFFFFFF
TABLE = np.array([3, 1, 4])


@pytest.fixture
def host():
    made = Host(timeout=0.2)
    made.adopt(cuda)
    return made


def launch(host, function, grid, block, *args):
    with host.running():
        (cuda.jit(function) if not hasattr(function, "py_func") else function)[grid, block](*args)


def stopped(host, *launched):
    with pytest.raises(MisbehavedError) as caught:
        launch(host, *launched)
    return caught.value


def line_of(finding):
    return Path(finding.where.file).read_text().splitlines()[finding.where.line - 1]


def numbas_states(count, seed, start=0):
    states = np.empty(count, generators.xoroshiro128p_dtype)
    generators.init_xoroshiro128p_states_cpu(states, np.uint64(seed), start)
    return states


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 70), st.integers(0, 2**64 - 1), st.integers(0, 300))
def test_states_are_numbas_own(count, seed, start):
    assert (
        seeded_states(count, seed, start).tobytes() == numbas_states(count, seed, start).tobytes()
    )


def test_the_generator_gives_numbas_own_numbers(host):
    def draw(states, out):
        for i in range(len(states)):
            out[i, 0] = generators.xoroshiro128p_uniform_float32(states, i)
            out[i, 1] = generators.xoroshiro128p_uniform_float64(states, i)
            out[i, 2] = generators.xoroshiro128p_normal_float32(states, i)
            out[i, 3] = generators.xoroshiro128p_normal_float64(states, i)
            generators.init_xoroshiro128p_state(states, i, i)
            generators.xoroshiro128p_jump(states, i)
            out[i, 4] = generators.xoroshiro128p_next(states, i) >> np.uint64(12)

    got, expected = np.zeros((2, 50, 5))
    launch(host, draw, 1, 1, numbas_states(50, 9), got)
    numba.njit(draw)(numbas_states(50, 9), expected)
    np.testing.assert_array_equal(got, expected)


def test_one_number_of_a_call_can_be_chosen(host):
    @cuda.jit
    def draw(states, out):
        i = cuda.grid(1)
        out[i] = generators.xoroshiro128p_uniform_float32(states, i)

    for word, value in [(2**32 - 1, 1.0), (0, 0.0), (2**31, 0.5)]:
        host.numbers.drawn, host.numbers.chosen, out = 0, Chosen(6, word), np.zeros((2, 4))
        for row in out:
            launch(host, draw, 1, 4, numbas_states(4, 1), row)
        assert np.argwhere(out[0] != out[1]).tolist() == [[2]]
        assert out[1, 2] == host.numbers.replaced.value == value
        assert host.numbers.drawn == 8


def test_indices_in_three_dimensions(host):
    def fill(out):
        x, y, z = cuda.grid(3)
        thread, block = cuda.threadIdx, numba.cuda.blockIdx
        width, height, _ = cuda.gridsize(3)
        out[z, y, x, 0] = x + width * (y + height * z)
        out[z, y, x, 1] = thread.y + cuda.blockDim.y * block.y
        out[z, y, x, -1] = block.z + cuda.gridDim.z

    out = np.zeros((6, 6, 4, 3), int)
    launch(host, fill, (2, 3, 2), (2, 2, 3), out)
    z, y, _ = np.indices(out.shape[:3])
    np.testing.assert_array_equal(out[..., 0].ravel(), np.arange(144))
    np.testing.assert_array_equal(out[..., 1], y)
    np.testing.assert_array_equal(out[..., 2], z // 3 + 2)


def test_arithmetic_is_a_gpus(host):
    def compute(zero, out):
        out[0] = 1 / zero
        out[1] = math.floor(1 / zero)
        out[2] = numba.uint32(zero + 2.0**40)
        out[3] = max(zero / zero, 2.0)
        out[4] = math.fmod(zero - 7, 4.0) + math.modf(zero + 2.5)[0]
        out[5] = libdevice.fast_expf(zero) + libdevice.rsqrt(4) + libdevice.saturatef(7)
        out[6] = cuda.popc(np.uint32(7)) + 10 * cuda.ffs(8) + 100 * cuda.clz(np.int32(1))
        out[7] = cuda.selp(zero, 1, 2) + cuda.fma(2.0, 3.0, 4.0) + cuda.cbrt(8.0)
        out[8] = cuda.const.array_like(TABLE)[-1]
        out[9] = cuda.local.array((2, 2), numba.float32)[1, 1]
        print("nothing", zero)

    out = np.zeros(10)
    launch(host, compute, 1, 1, 0.0, out)
    expected = [np.inf, np.inf, 2**32 - 1, 2, -2.5, 2.5, 3143, 14, 4, np.nan]
    np.testing.assert_array_equal(out, expected)


def test_atomics(host):
    def update(whole, real, old):
        i = cuda.grid(1)
        old[i] = cuda.atomic.add(whole, 0, 2)
        cuda.atomic.inc(whole, 1, 4)
        cuda.atomic.or_(whole, -1, 1 << i)
        cuda.atomic.cas(whole, 2, i, i + 1)
        cuda.atomic.max(real, (0, 1), i % 5)
        cuda.atomic.sub(real, (1, 0), 0.5)

    whole, real, old = np.zeros(4, np.uint32), np.zeros((2, 2), np.float32), np.zeros(8)
    launch(host, update, 2, 4, whole, real, old)
    assert (whole.tolist(), real.tolist()) == ([16, 3, 8, 255], [[0, 4], [-4, 0]])
    assert sorted(old) == list(range(0, 16, 2))
    assert not host.warnings


def test_votes_and_shuffles(host):
    def exchange(out):
        i = cuda.threadIdx.x
        row = out[cuda.grid(1)]
        row[0] = cuda.syncthreads_count(i % 4 == 0)
        row[1] = cuda.syncthreads_and(i < 63) + 2 * cuda.syncthreads_or(i == 63)
        row[2] = cuda.shfl_down_sync(FULL, np.float32(i), 3)
        row[3] = cuda.shfl_xor_sync(FULL, -i, 1)
        row[4] = cuda.ballot_sync(FULL, i % 32 < 3)
        row[5] = cuda.all_sync(FULL, i < 40) + 2 * cuda.any_sync(FULL, i == 40)
        row[6] = np.uint32(cuda.match_any_sync(FULL, i // 16))
        cuda.syncwarp()
        if cuda.laneid < 2:
            row[7] = cuda.activemask() + 10 * cuda.shfl_sync(3, i, 1)

    out, i = np.zeros((128, 8), int), np.arange(128) % 64
    launch(host, exchange, 2, 64, out)
    expected = [
        *(16, 2, np.where(i % 32 < 29, i + 3, i), -(i ^ 1), 7, np.where(i < 32, 1, 2)),
        *(0xFFFF << (i & 16), (i % 32 < 2) * (3 + 10 * (i // 32 * 32 + 1))),
    ]
    np.testing.assert_array_equal(out.T, np.broadcast_arrays(*expected))
    assert not host.warnings


def test_arguments_of_every_kind(host):
    def read(out, pair, flag, small, number, record, tensor, kept):
        out[0] = pair.table[1] + pair.scale + flag + small + number.imag + record.weight
        tensor[1, 0] = kept[0] = 9

    pair = collections.namedtuple("Pair", "table scale")(TABLE, np.float32(0.5))
    record = np.array([(1, 100.0)], np.dtype([("id", "i4"), ("weight", "f8")], align=True))[0]
    out, tensor, kept = np.zeros(1), torch.zeros(2, 3), np.zeros(1)
    launch(host, read, 1, 1, out, pair, True, np.int8(-3), 10j, record, tensor.T, cuda.In(kept))
    assert (out[0], tensor[0, 1], kept[0]) == (109.5, 9, 0)


def test_a_signature_converts_numbers_but_not_arrays(host):
    with host.running():

        @cuda.jit(["void(float32[::1], int32)", "void(float64[::1], int32)"])
        def store(out, value):
            out[0] = value

    for dtype in (np.float32, np.float64):
        launch(host, store, 1, 1, out := np.zeros(1, dtype), 2**32 + 5)
        assert out[0] == 5
    for wrong in [(np.zeros(1, int), 1), (np.zeros((1, 1)), 1), (out, 1.5), (out,), ([0.0], 1)]:
        assert stopped(host, store, 1, 1, *wrong).finding.code == "kernel.argument"


def test_device_arrays_are_copies_with_views(host):
    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    source = np.arange(6.0).reshape(2, 3)
    with host.running():
        assert cuda.is_available()
        with cuda.gpus[cuda.select_device(0).id], cuda.stream().auto_synchronize() as stream:
            array, start = cuda.to_device(source, stream), cuda.event()
            double[1, 3, stream](array[1])
            double[1, 2](array.reshape(-1)[::5])
            array[0, 1] = 7
        assert start.elapsed_time(cuda.event().record(stream)) >= 0
        assert cuda.current_context().device.MAX_THREADS_PER_BLOCK == 1024
        assert array.copy_to_host().tolist() == [[0, 7, 2], [6, 8, 20]]
        torch.as_tensor(array, device="cuda")[0, 0] = 1
        assert cuda.from_cuda_array_interface(array.__cuda_array_interface__)[0, 0] == 1
        assert cuda.devicearray.is_cuda_ndarray(array)
        for shared in (cuda.managed_array(2), cuda.mapped_array(2), cuda.pinned_array(2)):
            shared[:] = 4
            double.forall(2, 2)(shared)
            assert shared.tolist() == [8, 8]
        with pytest.raises(TypeError, match="float32"):
            array.copy_to_device(source.astype(np.float32))
        with pytest.raises(ValueError, match="contiguous"):
            double[1, 1](source[:, 0])
        assert cuda.reduce(lambda a, b: a + b)(cuda.to_device(np.arange(300.0))) == 44850
    assert source[1, 2] == 5


def test_an_index_may_count_from_the_end_but_not_beyond(host):
    @cuda.jit
    def touch(table, where, index):
        local, shared = cuda.local.array(3, np.int32), cuda.shared.array((2, 3), np.int32)
        if where == 0:
            table[0, index] = 1
        elif where == 1:
            local[index] = 1
        elif where == 2:
            shared[1, index] = 1
        elif where == 3:
            table[:, index] = 1
        else:
            cuda.atomic.add(table, (1, index), 1)

    table = np.zeros((2, 3))
    for where, kind in enumerate(["outside", "index", "outside-shared", "outside", "outside"]):
        for index in (-4, 3):
            error = stopped(host, touch, 1, 1, table, where, index)
            evidence = error.finding.evidence
            assert (error.kind, evidence["index"], evidence["length"]) == (kind, index, 3)
            assert evidence.get("argument") == ("table" if kind == "outside" else None)
        for index in (-3, 2):
            launch(host, touch, 1, 1, table, where, index)


def test_doubtful_kernels_get_warnings(host):
    def doubtful(out):
        i, shared = cuda.threadIdx.x, cuda.shared.array(4, np.int32)
        if i == 3:
            return
        out[i] = shared[i]
        out[3] = cuda.shfl_down_sync(FULL, i, 1)
        cuda.syncthreads()

    launch(host, doubtful, 1, 4, np.zeros(4))
    lines = {kind: line_of(found).strip() for kind, found in host.warnings.items()}
    assert lines == {
        "unset-shared": "out[i] = shared[i]",
        "absent-lane": "out[3] = cuda.shfl_down_sync(FULL, i, 1)",
        "race": "out[3] = cuda.shfl_down_sync(FULL, i, 1)",
        "spare-threads": "cuda.syncthreads()",
    }
    assert {found.severity for found in host.warnings.values()} == {"warning"}


def test_a_barrier_orders_a_block_and_syncwarp_a_warp(host):
    @cuda.jit
    def read_other(values, out, distance, whole_block):
        i = cuda.grid(1)
        values[i : i + 1] = i + 1
        if whole_block:
            cuda.syncthreads()
        else:
            cuda.syncwarp(FULL)
        out[i] = values[i ^ distance]

    for distance, whole_block in [(1, False), (32, True)]:
        launch(host, read_other, 2, 64, *np.zeros((2, 128)), distance, whole_block)
    for distance, whole_block in [(32, False), (64, True)]:
        error = stopped(host, read_other, 2, 64, *np.zeros((2, 128)), distance, whole_block)
        assert error.kind == "race"


def test_a_lock_is_no_race_and_spinning_is_no_hang(host):
    @cuda.jit
    def add(lock, total):
        while cuda.atomic.compare_and_swap(lock, 0, 1):
            pass
        total[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    launch(host, add, 2, 3, np.zeros(1, np.int32), total := np.zeros(1))
    assert total[0] == 6
    assert [check.code for check in host.coverage()[1]] == ["kernel.race"]
    assert isinstance(stopped(host, add, 1, 1, np.ones(1, np.int32), total), NotEmulatedError)


def test_a_hang_names_the_endless_loop_and_the_next_launch_works(host):
    @cuda.jit
    def spin(out, endless):
        while cuda.grid(1) == endless:
            for k in range(100):
                out[0] += k
        out[0] = 1

    found = stopped(host, spin, 2, 4, out := np.zeros(1), 5).finding
    assert (found.code, found.evidence["thread"]) == ("kernel.hang", 5)
    assert "while" in line_of(found)
    launch(host, spin, 1, 1, out, -1)
    assert out[0] == 1


def test_only_debug_makes_a_division_raise(host):
    def divide(out):
        out[0] = 1 // out[1]

    launch(host, divide, 1, 1, np.zeros(2, int))
    debugged = cuda.jit(divide, debug=True, opt=False)
    assert "//" in line_of(stopped(host, debugged, 1, 1, np.zeros(2, int)).finding)


def plain(x):
    return x


def extended(x):
    raise NotImplementedError


@overload(extended, target="cuda")
def _extended_on_a_gpu(x):
    return lambda x: x


@cuda.jit(device=True)
def mistyped(out):
    return out[0, 0]


@cuda.jit(device=True)
def recursive(n):
    return recursive(n - 1) if n else 0


MISTAKES = {
    "Untyped global name 'plain'": lambda out: plain(out[0]),
    "cannot call np.random.rand": lambda out: np.random.rand(),
    "cannot call random.random": lambda out: random.random(),
    "cannot allocate an array": lambda out: out.fill(np.zeros(3)[0]),
    "There is no cuda.threadidx": lambda out: cuda.threadidx.x,
    "must be a constant": lambda out: cuda.local.array(len(out), np.int32),
    "must not return a value": lambda out: 1,
    "with 2 indices": lambda out: mistyped(out),
}
LIMITS = {
    "cuda.fp16": lambda out: cuda.fp16.hadd(out[0], out[0]),
    "np.float16": lambda out: np.float16(out[0]),
    "cuda.float32x2": lambda out: cuda.float32x2(1, 2),
    "libdevice.j0": lambda out: libdevice.j0(out[0]),
    "the recursion of recursive": lambda out: recursive(3),
    "extended": lambda out: extended(out[0]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_what_no_gpu_would_compile_is_the_users_fault(host, words):
    found = stopped(host, MISTAKES[words], 1, 1, np.zeros(1)).finding
    assert (found.code, found.severity) == ("kernel.crash", "error")
    assert words in found.message
    assert ("out[0, 0]" if words == "with 2 indices" else words) in line_of(found)


@pytest.mark.parametrize("name", LIMITS)
def test_what_only_a_gpu_would_compile_is_refused_by_name(host, name):
    error = stopped(host, LIMITS[name], 1, 1, np.zeros(1))
    assert isinstance(error, NotEmulatedError)
    assert name in error.finding.message
    assert error.finding.where.file == __file__


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("get_ipc_handle", lambda: cuda.device_array(1).get_ipc_handle()),
        ("CLOCK_RATE", lambda: cuda.get_current_device().CLOCK_RATE),
        ("vectorize", lambda: numba.vectorize(["f4(f4)"], target="cuda")(plain)),
        ("float16", lambda: cuda.jit(plain)[1, 1](np.zeros(1, np.float16))),
    ],
)
def test_host_calls_that_need_the_driver_are_refused_by_name(host, name, call):
    with pytest.raises(NotEmulatedError, match=name), host.running():
        call()
