"""The stand-ins for PyCUDA and CuPy do what those libraries do on a card."""

import gc
import string
import struct
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.cuda_c.arguments import (
    Argument,
    MismatchError,
    Parameter,
    received,
)
from workbench.auditing.subjects.hosted.cuda_c.lines import with_users_lines
from workbench.auditing.subjects.hosted.host import Host, NotEmulatedError
from workbench.auditing.subjects.numbers import Chosen
from workbench.core.findings import Where
from workbench.cuda.machine import CType

ONE = {"block": (1, 1, 1)}
SOURCE = r"""
#include <cub/cub.cuh>
#include <cuda_bf16.h>
typedef cub::BlockScan<int, 32> Scan;
struct Pair { int offset; float* values; double scale; };
__constant__ float weights[4];
__device__ int counter = 5;
__device__ float* kept;
__device__ int* made;
__shared__ int outside_any_function[2000];
template <int N, class T> __global__ void times(T* x) { x[threadIdx.x] *= N; }
__global__ void mangled(int* x) { *x = 3; }
extern "C" {
__global__ void scans() { __shared__ Scan::TempStorage room; Scan(room); }
__global__ void add(float* x, float y, int n) { if (threadIdx.x < n) x[threadIdx.x] += y; }
__global__ void poke(int* x, long long at) { outside_any_function[1999] = x[at] = ++counter; }
__global__ void weigh(float* x) { x[threadIdx.x] = weights[threadIdx.x]; }
__global__ void by_value(Pair p) { p.values[p.offset] *= p.scale; }
__global__ void by_pointer(Pair* p) { p->values[p->offset++] *= p->scale; }
__global__ void gather(float** rows, float* out) { out[threadIdx.x] = *rows[threadIdx.x]; }
__global__ void keep(float* x) { kept = x, made = new int(41); }
__global__ void use_kept() { *kept = ++*made; }
__global__ void export_made(int** out) { *out = made; }
__global__ void count(const unsigned char* mask, int* out) { *out = mask[0] + mask[1]; }
__global__ void cast(char* raw) { ++*(float*)raw; }
__global__ void narrow(__nv_bfloat16* x) { *x = __float2bfloat16(2 * __bfloat162float(*x)); }
__global__ void early(int* x, int n) { if (threadIdx.x >= n) return; __syncthreads(); *x = 1; }
__global__ void halve() { for (int n = 16; n; n /= 2) if (threadIdx.x < n) __syncthreads(); }
}
"""
OTHER = 'extern "C" __global__ void follow(int** made, int* out) { *out = **made; }'
PAIR = np.dtype([("offset", "i4"), ("values", "u8"), ("scale", "f8")], align=True)


@pytest.fixture(scope="module")
def host():
    host = Host(timeout=5)
    yield host
    host.close()


def pycuda():
    import pycuda.driver as drv
    from pycuda import gpuarray
    from pycuda.compiler import SourceModule

    return drv, gpuarray, SourceModule(SOURCE, no_extern_c=True)


def stopped(host, work):
    with pytest.raises(MisbehavedError) as stop, host.running():
        work()
    return stop.value.finding


def test_pycuda_copies_and_launches_in_all_its_ways(host):
    with host.running():
        drv, gpuarray, module = pycuda()
        add, x = module.get_function("add"), np.arange(4, dtype=np.float32)
        add(drv.InOut(x), np.float32(1), np.int32(4), block=(4, 1, 1), stream=drv.Stream())
        raw = drv.to_device(x)
        add.prepare("Pfi").prepared_call((1, 1), (4, 1, 1), int(raw) + 8, 10, 2)
        drv.memset_d32(raw, 0, 1)
        array = gpuarray.GPUArray(4, np.float32, gpudata=raw)
        add(array[1:], np.float32(0.5), np.uint32(1), **ONE)
        pinned = drv.pagelocked_empty(4, np.float32)
        drv.memcpy_dtoh_async(pinned, (2 * array + (array > 13)).gpudata, drv.Stream())
        managed = drv.managed_zeros(1, np.float32, mem_flags=drv.mem_attach_flags.GLOBAL)
        add(managed, np.float32(7), np.int32(1), **ONE)
        assert drv.Device(0).get_attribute(drv.device_attribute.WARP_SIZE) == 32
    assert (pinned.tolist(), managed.tolist()) == ([0, 5, 26, 29], [7])


def test_pointers_work_in_structures_and_tables(host):
    with host.running():
        drv, gpuarray, module = pycuda()
        values = torch.ones(3, device="cuda")
        pair = np.array((1, values.data_ptr(), 3.0), PAIR)
        module.get_function("by_value")(pair, **ONE)
        on_card = drv.to_device(struct.pack("iPd", 1, values.data_ptr(), 2.0))
        for _ in range(2):
            module.get_function("by_pointer")(on_card, **ONE)
        assert drv.from_device(on_card, 1, PAIR).tolist() == [(3, values.data_ptr(), 2.0)]
        rows = [values[2:], *(torch.full((1,), float(n), device="cuda") for n in range(99))]
        table = gpuarray.to_gpu(np.array([row.data_ptr() for row in rows], np.uintp))
        out = gpuarray.empty(100, np.float32)
        module.get_function("gather")(table, out, block=(100, 1, 1))
    assert (values.tolist(), out.get().tolist()) == ([1, 6, 2], [2, *range(99)])


def test_a_modules_state_outlasts_a_fault_and_its_process(host):
    with host.running():
        drv, gpuarray, module = pycuda()
        drv.memcpy_htod(module.get_global("weights")[0], np.float32([1, 2, 3, 4]))
        target, ints = gpuarray.zeros(1, np.float32), gpuarray.zeros(2, np.int32)
        module.get_function("keep")(target, **ONE)
        poke = module.get_function("poke")
        poke(ints, np.int64(0), **ONE)
    finding = stopped(host, lambda: poke(ints[1:], np.int64(1), **ONE))
    assert {"argument": "x", "index": 1, "length": 1}.items() <= finding.evidence.items()
    host.close()
    with host.running():
        module.get_function("use_kept")(**ONE)
        module.get_function("weigh")(drv.Out(weights := np.empty(4, np.float32)), block=(4, 1, 1))
        counter = drv.from_device(module.get_global("counter")[0], 1, np.int32)
    assert (target.get()[0], weights.tolist(), ints.get().tolist()) == (42, [1, 2, 3, 4], [6, 0])
    assert counter[0] >= 6
    del target
    gc.collect()
    assert "freed" in stopped(host, lambda: module.get_function("use_kept")(**ONE)).message


def test_the_host_can_store_a_pointer_in_a_variable(host):
    with host.running():
        drv, gpuarray, module = pycuda()
        module.get_function("keep")(np.intp(0), **ONE)
        for expected in (42, 43, 44):
            target = gpuarray.zeros(1, np.float32)
            drv.memcpy_htod(module.get_global("kept")[0], np.uintp(target.ptr))
            module.get_function("use_kept")(**ONE)
            assert target.get()[0] == expected


def test_modules_have_their_own_variables_and_one_heap_and_process(host):
    with host.running():
        from pycuda.compiler import SourceModule

        drv, gpuarray, first = pycuda()
        out, table = gpuarray.zeros(1, np.int32), drv.mem_alloc(8)
        first.get_function("keep")(np.intp(0), **ONE)
        children = set(psutil.Process().children())
        for _ in range(5):
            pycuda()[2].get_function("poke")(out, np.int64(0), **ONE)
            assert out.get()[0] == 6
        assert set(psutil.Process().children()) == children
        first.get_function("export_made")(table, **ONE)
        SourceModule(OTHER).get_function("follow")(table, out, **ONE)
    assert out.get()[0] == 41


@pytest.mark.parametrize("at", [-(10**6), -1, 70_000, 10**6 - 1])
def test_any_part_of_a_large_array_can_be_reached(host, at):
    with host.running():
        values = torch.zeros(2 * 10**6, dtype=torch.int32, device="cuda")
        pycuda()[2].get_function("poke")(values[10**6 :], np.int64(at), **ONE)
    assert values.nonzero().tolist() == [[10**6 + at]]


def test_an_arrays_type_is_followed_through_raw_memory(host):
    with host.running():
        drv, _, module = pycuda()
        add, numbers = module.get_function("add"), (np.float32(1), np.int32(1))
        doubles, blank = drv.to_device(np.ones(4)), drv.to_device(np.zeros(4))
        add(blank, *numbers, **ONE)
        module.get_function("cast")(drv.to_device(np.ones(1, np.float32)), **ONE)
        narrow = torch.ones(1, dtype=torch.bfloat16, device="cuda")
        module.get_function("narrow")(narrow, **ONE)
    assert narrow.item() == 2
    count, out = (lambda *args: module.get_function("count")(*args, **ONE)), np.zeros(1, np.int32)
    for work, given_type in [
        (lambda: add(doubles, *numbers, **ONE), "float64"),
        (lambda: drv.memcpy_dtoh(np.empty(4), blank), "float64"),
        (lambda: add(np.ones(4, np.float32), *numbers, **ONE), "float32"),
        (lambda: drv.memcpy_htod(module.get_global("weights")[0], np.ones(2)), "float64"),
        (lambda: count(drv.In(np.ones(2, np.int32)), drv.Out(out)), "int32"),
        (lambda: module.get_function("narrow")(narrow.half(), **ONE), "float16"),
    ]:
        finding = stopped(host, work)
        assert (finding.code, finding.evidence["given"]) == ("kernel.argument", given_type)
        assert finding.where.file == __file__


def test_what_a_card_refuses_is_refused(host):
    with host.running():
        drv, gpuarray, module = pycuda()
        add, args = module.get_function("add"), (np.intp(0), np.float32(0), np.int32(0))
        with pytest.raises(drv.LogicError, match='extern "C"'):
            module.get_function("mangled")
        module.get_function("_Z7mangledPi")(out := gpuarray.zeros(1, np.int32), **ONE)
        assert out.get()[0] == 3
        add.set_attribute(drv.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 60_000)
        add(*args, shared=60_000, **ONE)
    for launch in ({"block": (64, 32, 1)}, {"grid": (0, 1), **ONE}, {"shared": 60_001, **ONE}):
        assert "cannot launch" in stopped(host, lambda: add(*args, **launch)).message  # noqa: B023
    too_long = stopped(host, lambda: drv.memcpy_htod(drv.mem_alloc(4), np.ones(4)))
    assert too_long.code == "kernel.out-of-bounds"


def test_threads_without_work_may_leave_before_a_barrier(host):
    with host.running():
        _, gpuarray, module = pycuda()
        module.get_function("early")(gpuarray.zeros(1, np.int32), np.int32(1), block=(4, 1, 1))
    assert host.warnings["spare-threads"].severity == "warning"
    assert (
        stopped(host, lambda: module.get_function("halve")(block=(32, 1, 1))).code
        == "kernel.barrier"
    )


def test_what_is_lacking_is_refused_only_when_it_is_used(host):
    with host.running():
        import cupy as cp
        from pycuda.elementwise import ElementwiseKernel

        drv, _, module = pycuda()
        scans, square = module.get_function("scans"), cp.ElementwiseKernel("T x", "T y", "y = x*x")
        twice = ElementwiseKernel("float* x", "x[i] *= 2")
    for work, what in [
        (lambda: scans(**ONE), "CUB"),
        (lambda: square(cp.ones(2)), "cupy.ElementwiseKernel"),
        (lambda: twice(None), "pycuda.elementwise.ElementwiseKernel"),
        (lambda: drv.Memcpy3D(), "pycuda.driver.Memcpy3D"),
        (lambda: module.get_texref("t"), "SourceModule.get_texref"),
    ]:
        with pytest.raises(NotEmulatedError, match=what), host.running():
            work()


def test_a_library_that_was_imported_earlier_gives_way_while_host_code_runs(monkeypatch):
    users = types.ModuleType("users")
    users.__file__, users.cp = __file__, (real := types.ModuleType("cupy"))
    monkeypatch.setitem(sys.modules, "users", users)
    monkeypatch.setitem(sys.modules, "cupy", real)
    (host := Host(timeout=5)).adopt(users)
    assert host.run(lambda: users.cp.ones(2).sum().item()) == 2
    assert users.cp is sys.modules["cupy"] is real


def test_cupy_modules_have_templates_and_variables(host):
    with host.running():
        import cupy as cp

        def load():
            return cp.RawModule(code=SOURCE, name_expressions=["times<3, float>"])

        pointer = load().get_global("weights")
        cp.ndarray((4,), cp.float32, pointer)[...] = cp.arange(4)
        tensor = torch.empty(4, device="cuda")
        with cp.cuda.Stream(non_blocking=True), cp.cuda.Device(0):
            load().get_function("weigh")((1,), (4,), (cp.asarray(tensor),))
            load().get_function("times<3, float>")((1,), (4,), (tensor.data_ptr(),))
            load().get_function("add")((1,), (4,), (cp.asarray(tensor).data, cp.float32(1), 2))
        add = load().get_function("add")
        with pytest.raises(TypeError, match="cannot be passed"):
            add((1,), (1,), (np.ones(4, np.float32), cp.float32(1), 1))
    assert tensor.tolist() == [1, 4, 6, 9]
    finding = stopped(host, lambda: add((1,), (1,), (cp.asarray(tensor), 1.0, 1)))
    assert (finding.evidence["expected"], finding.evidence["given"]) == ("float", "float64")


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, x: xp.exp(x - x.max(-1, keepdims=True)).cumsum(axis=1) / 2,
        lambda xp, x: xp.where(x > 2, x, -xp.inf).argmax(-1).astype(xp.int32),
        lambda xp, x: xp.take_along_axis(x, xp.argsort(-x), 1)[:, None, ::2].T,
        lambda xp, x: xp.concatenate([x, xp.full((1, 3), 7, xp.float32)]) @ xp.ones(3),
        lambda xp, x: x[xp.arange(2), xp.asarray([2, 0])] + xp.add.reduce(x, None),
        lambda xp, x: np.float32(2) * np.log1p(x[x > 1]) + float(xp.linalg.norm(x)),
    ],
)
def test_cupy_computes_as_numpy_does(host, compute):
    x = np.float32([[0, 1, 2], [5, 4, 3]])
    with host.running():
        import cupy as cp

        result = compute(cp, cp.asarray(x))
        assert isinstance(result, cp.ndarray)
        np.testing.assert_array_equal(cp.asnumpy(result), compute(np, x), strict=True)


def test_cupy_arrays_stay_on_the_card(host):
    with host.running():
        import cupy as cp

        array = cp.zeros((2, 3), cp.float32)
        view = array[1]
        view += 1
        for tensor in (torch.as_tensor(array[:, 1], device="cuda"), torch.from_dlpack(array[:, 2])):
            assert tensor.is_cuda
            tensor += 1
        assert array.get().tolist() == [[0, 1, 1], [1, 2, 2]]
        assert array[cp.asarray([3])].tolist() == [[1, 2, 2]]  # CuPy's indices wrap around.
        for mixes in (np.asarray, lambda a: a + np.ones(3), lambda a: cp.exp(a.get())):
            with pytest.raises(TypeError):
                mixes(array)


@pytest.mark.parametrize(("word", "of_cupy", "of_curand"), [(0, 2**-33, 2**-33), (2**32 - 1, 0, 1)])
def test_the_hosts_uniforms_have_their_librarys_ends(host, word, of_cupy, of_curand):
    with host.running():
        import cupy as cp
        from pycuda.curandom import XORWOWRandomNumberGenerator

        generator = XORWOWRandomNumberGenerator()
        for draw, expected in (
            (lambda: cp.random.rand(3, dtype=cp.float32), of_cupy),
            (lambda: generator.gen_uniform(3, np.float32), of_curand),
        ):
            host.numbers.chosen = Chosen(host.numbers.drawn + 1, word)
            assert draw().get()[1] == host.numbers.replaced.value == expected
        host.numbers.chosen = None


def test_pycudas_generator_has_seeded_states(host):
    with host.running():
        import pycuda.driver as drv
        from pycuda.curandom import XORWOWRandomNumberGenerator

        states = drv.from_device(XORWOWRandomNumberGenerator().state, (100, 48), np.uint8)
    assert len(np.unique(states, axis=0)) == 100


INT, LONG = (Parameter("n", CType("i", size, -1), size) for size in (4, 8))
FLOAT, FLOATS = Parameter("x", CType("f", 4, -1), 4), Parameter("p", CType("f", 4, 4), 8)
INTS, STATES = Parameter("p", CType("i", 4, 4), 8), Parameter("p", CType("V", 48, 48), 8)


@pytest.mark.parametrize(
    ("parameters", "values", "in_pycuda", "in_cupy"),
    [
        ([INT], [np.uint32(5)], True, True),
        ([INT, INT], [np.int64(5), np.int32(5)], False, True),
        ([INT, FLOATS], [np.int64(5), "float32"], True, True),
        ([LONG, FLOATS], [np.int32(5), "float32"], True, False),
        ([LONG, FLOATS], [np.int32(-5), "float32"], False, False),
        ([FLOAT], [np.int32(1)], False, False),
        ([FLOAT], [np.int32(0)], True, True),
        ([FLOAT], [np.float64(0.5)], False, False),
        ([INT], ["int32"], False, False),
        ([FLOATS], [np.int64(4096)], False, False),
        ([INTS, STATES, FLOATS], ["uint32", "float64", "uint8"], True, True),
        ([INTS], ["bool"], False, False),
        ([INTS], ["float32"], False, False),
    ],
)
def test_an_argument_is_wrong_only_if_a_card_would_misread_it(
    parameters, values, in_pycuda, in_cupy
):
    def works(are_packed):
        arguments = [
            Argument.pointer(2**40, value) if isinstance(value, str) else Argument.by_value(value)
            for value in values
        ]
        try:
            return bool(received(parameters, arguments, are_packed))
        except MismatchError:
            return False

    assert (works(True), works(False)) == (in_pycuda, in_cupy)


@given(
    st.lists(st.tuples(st.sampled_from("bhiq"), st.sampled_from("bhiq")), min_size=1, max_size=5)
)
def test_packed_integers_are_accepted_only_if_they_arrive(pairs):
    declared, passed = ("".join(codes) for codes in zip(*pairs, strict=True))
    numbers = tuple(range(1, len(pairs) + 1))
    sizes = [struct.calcsize(code) for code in declared]
    parameters = [Parameter("n", CType("i", size, -1), size) for size in sizes]
    arguments = [Argument.by_value(np.array(n, c)) for n, c in zip(numbers, passed, strict=True)]
    try:
        received(parameters, arguments, are_packed=True)
    except MismatchError:
        assert declared != passed
    else:
        assert struct.unpack(declared, struct.pack(passed, *numbers)) == numbers


HELPER = """
__device__ int clamped(int value) {
    return value < 0 ? 0 : value;  // in the helper
}
"""
WAYS_TO_WRITE = {
    "percent": """
        __global__ void percent(int* out) {
            out[0] = %(size)d %% 3;
            out[1] = 1;  // after a percent sign
        }"""  # noqa: UP031
    % {"size": 4},
    "template": string.Template("""
        __global__ void dollars(int* out) {
            $body
            out[${size}] = 2;  // after a block
        }""").substitute(size=4, body="int a = 1;\nint b = 2;\nint c = a + b;"),
    "joined": textwrap.dedent("""\
        #define TWICE(x) \
            (2 * (x))
        __global__ void joined(int* out) {{
            out[{size}] = TWICE(3);  // after a continued line
        }}""").format(size=4)
    + HELPER,
    "pieces": "__global__ void pieces(int* out) {\n    out[0] = 0;\n"
    "    out[1] = 4;  // in the second piece\n"
    "}\n",
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_a_sources_lines_are_found_in_the_python_that_made_it(way):
    own = Path(__file__).read_text().splitlines()
    marked = with_users_lines(WAYS_TO_WRITE[way], lambda f: f.f_globals is globals(), Where())
    number, comments = 0, 0
    for line in marked.splitlines():
        number = int(line.split()[1]) - 1 if line.startswith("#line") else number + 1
        if "//" in line and not line.startswith("#line"):
            assert line.partition("//")[2] in own[number - 1]
            comments += 1
    assert comments
