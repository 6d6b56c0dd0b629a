"""What Triton's kernels compute without a GPU, against its interpreter and its compiler."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.auditing.hosted import triton_operations as operations
from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.triton import programs
from workbench.auditing.subjects.numbers import Chosen


@pytest.fixture(scope="module")
def host():
    host = Host(5)
    host.adopt(operations.run)
    return host


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """The interpreter leaves Triton patched, so it gets a process of its own."""
    path = tmp_path_factory.mktemp("triton") / "results.pt"
    command = [sys.executable, operations.__file__, path]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return torch.load(path)


def launch(host, kernel, grid, *arguments):
    with host.running():
        kernel[(grid,)](*arguments)


def fault(host, *arguments):
    with pytest.raises(MisbehavedError) as caught:
        launch(host, *arguments)
    return caught.value.finding


@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
@pytest.mark.parametrize(
    "number", range(len(operations.CASES)), ids=[k.__name__ for k, _ in operations.CASES]
)
def test_results_are_those_of_tritons_interpreter(host, interpreted, monkeypatch, number):
    results = []
    for elements in (programs.ELEMENTS_AT_ONCE, 64, 1):
        monkeypatch.setattr(programs, "ELEMENTS_AT_ONCE", elements)
        with host.running():
            results.append(operations.run(*operations.CASES[number]))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0, equal_nan=True)
    # Only sums, which are added in another order, may differ.
    sums = operations.CASES[number][0] in (operations.floats, operations.shapes)
    tolerance = {"rtol": 2e-5 * sums, "atol": 2e-5 * sums}
    torch.testing.assert_close(results[0], interpreted[number], equal_nan=True, **tolerance)


@triton.jit
def apply(x, y, out, function: tl.constexpr, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(out + at, function(tl.load(x + at), tl.load(y + at)))


def applied(host, function, x, y, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    launch(host, apply, 1, x, y, out, function, len(x))
    return out


@triton.jit
def product_and_sum(x, y):
    return x * y + x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_each_operation_rounds_to_its_type(host, dtype):
    x, y = torch.randn(2, 4096, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[:3] = torch.tensor([torch.nan, torch.inf, torch.finfo(dtype).max], dtype=dtype)
    got = applied(host, product_and_sum, x, y)
    torch.testing.assert_close(got, x * y + x, rtol=0, atol=0, equal_nan=True)


@triton.jit
def larger(x, y):
    return tl.maximum(x, y)


@triton.jit
def both(x, y):
    return x > 0 and y > 0


@triton.jit
def from_libdevice(x, y):
    powers = libdevice.pow(x, y) + libdevice.fast_expf(x) + libdevice.log1p(x)
    return powers + libdevice.erfinv(x) + libdevice.round(5 * y) + libdevice.isnan(x)


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_it_follows_the_compiler_where_the_interpreter_does_not(host):
    x, y = torch.tensor([torch.nan, -1, 3e9, -3e9]), torch.tensor([0.0, 1, 1, -4e9])
    assert applied(host, larger, x, y).tolist() == [0, 1, 3e9, -3e9]
    assert applied(host, larger, x, x, torch.int32).tolist() == [0, -1, 2**31 - 1, -(2**31)]
    assert applied(host, both, x, y, torch.bool).tolist() == [False, False, True, False]
    x, y = torch.tensor([0.25, 0.5]), torch.tensor([0.5, -0.5])
    expected = x**y + x.exp() + x.log1p() + x.erfinv() + torch.tensor([3, -3])
    torch.testing.assert_close(applied(host, from_libdevice, x, y), expected)


@triton.jit
def copy_from(source, out, index):
    tl.store(out + tl.program_id(0), tl.load(source + index * tl.program_id(0)))


@pytest.mark.parametrize("index", [4, -1, 2**31 - 1, 2**40])
def test_a_pointer_is_checked_against_its_own_tensor(host, index):
    source, out = torch.arange(12.0).view(3, 4)[1], torch.zeros(2)
    finding = fault(host, copy_from, 2, source, out, index)
    assert finding.code == "kernel.out-of-bounds"
    assert (
        finding.message
        == f"Program 1 of copy_from reads source[{index}], but source has 4 elements."
    )
    launch(host, copy_from, 2, source, out, 3)
    assert out.tolist() == [4, 7]


@triton.jit
def through_table(table, out):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.load(row + 1))


def test_an_address_from_memory_must_lead_to_a_tensor(host):
    rows, out = [torch.tensor([1.0, 2]), torch.tensor([3.0, 4])], torch.zeros(2)
    host.send(rows)
    table = torch.tensor([row.data_ptr() for row in rows])
    launch(host, through_table, 2, table, out)
    assert out.tolist() == [2, 4]
    table[1] = np.zeros(2).ctypes.data
    assert "which is in no tensor" in fault(host, through_table, 2, table, out).message


@triton.jit
def share(cells, mode: tl.constexpr):
    program = tl.program_id(0)
    if mode == "own":
        tl.store(cells + program, tl.load(cells + program) + 1)
    elif mode == "same value":
        tl.store(cells, 1)
    elif mode == "atomic":
        tl.atomic_add(cells, 1)
    elif mode == "writes":
        tl.store(cells, program)
    elif mode == "counts":
        tl.store(cells, tl.load(cells) + 1)
    else:
        tl.store(cells + program, tl.load(cells + program + 1))


def test_races_between_programs(host):
    cells = torch.zeros(5, dtype=torch.int32)
    for mode in ("own", "same value", "atomic"):
        launch(host, share, 4, cells, mode)
    for mode in ("writes", "counts", "reads the next"):
        assert fault(host, share, 4, cells, mode).code == "kernel.race"


@triton.jit
def draw_twice(out, seed):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(out + at, tl.rand(seed, at))
    tl.store(out + 8 + at, tl.rand(seed, at))


@pytest.mark.parametrize(("word", "uniform"), [(0, 0), (2**31, 0.5), (2**32 - 1, 1)])
def test_a_chosen_number_is_the_same_wherever_it_is_computed(word, uniform):
    host, usual, out = Host(5), torch.zeros(2, 8), torch.zeros(2, 8)
    host.adopt(operations.run)
    launch(host, draw_twice, 2, usual, 3)
    assert host.numbers.drawn == 16
    for number in (13, 5):
        host.numbers.drawn, host.numbers.chosen = 0, Chosen(number, word)
        launch(host, draw_twice, 2, out, 3)
        assert (out != usual).nonzero().tolist() == [[0, 5], [1, 5]] * (number == 5)
    assert host.numbers.replaced[:2] == ("tl.rand", out[0, 5])
    assert 1 > out[0, 5] == pytest.approx(uniform, abs=2e-7)


@triton.jit
def count_up(out, end):
    for _ in range(end):
        tl.store(out, tl.load(out) + 1)


@pytest.mark.parametrize(("end", "code"), [(10**6, "kernel.not-emulated"), (2**30, "kernel.hang")])
def test_a_long_loop_is_no_hang_unless_its_bound_is_wild(end, code):
    host = Host(0.05)
    host.adopt(operations.run)
    assert fault(host, count_up, 1, torch.zeros(1), end).code == code
