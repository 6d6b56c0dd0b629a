from pathlib import Path

import numpy as np
import pytest
import torch

from workbench.cuda.devices import cpu_backend
from workbench.cuda.launch import Launch
from workbench.cuda.signature import C_TYPES, Array, Kernel


def apply(formula, values):
    x = torch.from_numpy(values)
    y = torch.empty(len(x))
    kernel = Kernel(
        Path(__file__).with_name("maths.cu"),
        "apply",
        (Array("x", x.dtype), Array("y", torch.float32, writes=True)),
        (("REAL", C_TYPES[x.dtype]), ("FORMULA", formula)),
    )
    Launch(kernel, cpu_backend(), [len(x)])(x, y)
    return y.double().numpy()


def test_exp():
    x = np.linspace(-86.9, 88, 1_000_001, dtype=np.float32)
    assert np.abs(apply("wb::exp(x[i])", x) / np.exp(x.astype(float)) - 1).max() < 2e-7
    ends = np.array([0, -88, -np.inf], dtype=np.float32)
    assert apply("wb::exp(x[i])", ends).tolist() == [1, 0, 0]


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, (-44, 38)), (np.float64, (-323, 308))])
def test_log(dtype, reach):
    x = np.concatenate([np.logspace(*reach, 500_000), np.linspace(0.5, 2, 500_000)])
    x = x.astype(np.float32).astype(dtype) if dtype is np.float32 else x
    wanted = np.log(x.astype(float))
    rounding = 0 if dtype is np.float32 else 6e-8  # the mantissa is cut to float32
    assert (np.abs(apply("wb::log(x[i])", x) - wanted) <= 3e-7 * np.abs(wanted) + rounding).all()
    assert apply("wb::log(x[i])", np.array([0, 1], dtype=dtype)).tolist() == [-np.inf, 0]


@pytest.mark.parametrize(("part", "function"), [("sine", np.sin), ("cosine", np.cos)])
def test_sine_and_cosine(part, function):
    x = np.linspace(-1000, 1000, 1_000_001, dtype=np.float32)
    assert np.abs(apply(f"wb::sincos(x[i]).{part}", x) - function(x.astype(float))).max() < 2e-7


def test_the_open_unit_excludes_both_ends():
    low, high = apply("wb::open_unit(x[i])", np.array([0, -1], dtype=np.int32))
    assert (low, high) == (2**-24, 1 - 2**-24)
