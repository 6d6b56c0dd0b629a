"""A tensor's address goes to native code, which is told its layout or is not."""

import ctypes
import importlib.util
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import torch
from safetensors.torch import save

from tests.watching.parts import blamed, fit, mlp
from workbench.watching.backends.torch import addresses

SOURCE = """
#include <Python.h>
float total(const float *x, long n) { float s = 0; while (n--) s += x[n]; return s; }
float stepped(const float *x, long n, long d) { float s = 0; while (n--) s += x[n * d]; return s; }
static PyObject *add_up(PyObject *self, PyObject *args) {
    long long address; long n;
    if (!PyArg_ParseTuple(args, "Ll", &address, &n)) return NULL;
    return PyFloat_FromDouble(total((const float *)address, n));
}
static PyMethodDef methods[] = {{"add_up", add_up, METH_VARARGS}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "sums", NULL, -1, methods};
PyMODINIT_FUNC PyInit_sums(void) { return PyModule_Create(&module); }
"""
FLOATS = ctypes.POINTER(ctypes.c_float)


class Native:
    """One library, reached in each of the ways that people use."""

    def __init__(self, path):
        self.c = ctypes.CDLL(str(path))
        self.c.total.argtypes = [ctypes.c_void_p, ctypes.c_long]
        self.c.stepped.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
        self.path = path
        self.module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("sums", path)
        )

    def bare(self, tensor):
        self.c.total(tensor.data_ptr(), tensor.numel())

    def void(self, tensor):
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (tensor,)]
        self.c.total(*pointers, tensor.numel())

    def copied(self, tensor):
        ctypes.string_at(tensor.data_ptr(), tensor.nbytes)

    def extension(self, tensor):
        self.module.add_up(tensor.data_ptr(), tensor.numel())

    def extension_later(self, tensor):
        address = tensor.data_ptr()
        self.module.add_up(address, tensor.numel())

    def cast(self, tensor):
        self.c.total(ctypes.cast(tensor.data_ptr(), FLOATS), tensor.numel())

    def mapped(self, tensor):
        address = tensor.data_ptr()
        np.frombuffer((ctypes.c_float * tensor.numel()).from_address(address), np.float32).sum()

    def as_array(self, tensor):
        np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), FLOATS), tuple(tensor.shape))

    def through_cffi(self, tensor):
        ffi = pytest.importorskip("cffi").FFI()
        ffi.cdef("float total(const float *, long);")
        library = ffi.dlopen(str(self.path))
        library.total(ffi.cast("const float *", tensor.data_ptr()), tensor.numel())

    def through_numpy(self, tensor):
        self.c.total(tensor.numpy().ctypes.data_as(FLOATS), tensor.numel())


TYPED = ["cast", "mapped", "as_array", "through_cffi", "through_numpy"]
WAYS = ["bare", "void", "copied", "extension", "extension_later", *TYPED]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "sums.so"
    build = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-", "-o", path]
    subprocess.run(build, input=SOURCE, text=True, check=True)
    return Native(path)


def faults(report):
    assert "native.layout" in report.checked
    return [finding for finding in report.findings if finding.code == "native.layout"]


@pytest.mark.parametrize("way", WAYS)
def test_a_strided_tensor_is_blamed_where_it_is_made(watched, native, way):
    send = getattr(native, way)

    def script():
        table = torch.rand(40, 6)
        send(table)
        send(table[3])
        send(table[:1].t())
        send(table[:, 2].contiguous())
        column = table[:, 0]  # blame
        send(column)
        send(table.t())  # blame
        send(table[0].expand(3, 6))  # blame

    found = faults(watched(script))
    assert [each.evidence["strides"] for each in found] == [[6], [1, 6], [0, 1]]
    assert all("# blame" in blamed(each) for each in found)


@pytest.mark.parametrize("way", TYPED)
def test_another_type_than_is_read(watched, native, way):
    send = getattr(native, way)

    def script():
        wide = torch.rand(8).double()  # blame
        send(wide)
        send(torch.arange(8))  # blame
        send(torch.zeros(16, dtype=torch.half)[:8])  # blame
        send(torch.zeros(8, dtype=torch.int32))  # blame
        send(wide.float())

    found = faults(watched(script))
    assert [each.evidence["dtype"] for each in found] == ["float64", "int64", "float16", "int32"]
    assert all("# blame" in blamed(each) and "as float32" in each.message for each in found)


def test_layouts_and_types_that_are_meant(watched, native):
    def script():
        column = torch.rand(40, 6)[:, 1]
        native.c.stepped(column.data_ptr(), 40, column.stride(0))
        table = torch.rand(40, 6)
        native.c.stepped(table[:, 1].data_ptr(), 40, table.shape[1])
        other = torch.rand(40, 6).t()
        assert other.stride() == (1, 6)
        native.cast(other)
        later = torch.rand(40, 6)[:, 1]
        pointer = ctypes.cast(later.data_ptr(), FLOATS)
        assert pointer[later.stride(0)] == later[1]
        (ctypes.c_float * 235).from_address(torch.rand(40, 6)[:, 1].data_ptr())
        native.cast(torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last))
        wide, half = torch.rand(8).double(), torch.rand(8).half()
        ctypes.cast(wide.data_ptr(), ctypes.POINTER(ctypes.c_uint8))
        ctypes.cast(half.data_ptr(), ctypes.POINTER(ctypes.c_uint16))
        (ctypes.c_float * 16).from_address(wide.data_ptr())
        native.bare(wide)

    assert faults(watched(script)) == []


def test_an_address_that_is_only_compared(watched, native):
    def script():
        table = torch.rand(40, 6)
        kept = table.data_ptr()
        assert table[:, 0].data_ptr() == kept
        assert len({table.t().data_ptr(), table[::2].data_ptr()}) == 1
        native.c.total(kept, 240)
        native.cast(table)
        save({"table": table, "wide": table.double()})

    assert faults(watched(script)) == []


def test_a_custom_function_in_a_training_loop(watched, native, monkeypatch):
    """Very many calls take the hooks out, and the next traced update puts them back."""
    monkeypatch.setattr(addresses, "FIRST_CALLS", 50)

    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            native.mapped(values)
            return values.sum()

        @staticmethod
        def backward(ctx, slope):
            return slope.expand(8)

    def script():
        net = mlp(3, 2)
        assert len({net[0].weight.data_ptr() for _ in range(60)}) == 1
        assert not hasattr(torch.Tensor.data_ptr, "__wrapped__")
        fit(lambda _: Total.apply(net(torch.randn(8, 3))[:, 1]), net)  # blame

    (finding,) = faults(watched(script))
    assert "# blame" in blamed(finding)
    assert not {"data_ptr", "stride"} & vars(torch.Tensor).keys()
    assert (sys.getprofile(), "__call__" in vars(type(native.c.total))) == (None, False)


def test_the_compiler_makes_the_same_graphs(watched):
    def script():
        torch.compiler.reset()
        graphs.append([])

        @torch.compile(backend=lambda graph, _: graphs[-1].append(graph.code) or graph)
        def function(x):
            y = x.t().sin() * x.stride(0)
            return y.cos() + (y.data_ptr() == x.data_ptr())

        function(torch.ones(3, 2))

    graphs = []
    script()
    assert watched(script).findings == []
    assert graphs[0] == graphs[1] != []
