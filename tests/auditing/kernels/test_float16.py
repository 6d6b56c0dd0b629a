"""The emulator's 16-bit floats agree with torch's, and samplers that use them can be audited."""

import math

import numpy as np
import pytest
import torch

from tests.auditing.kernels.support import audit_here, errors
from tests.auditing.kernels.zoo import SOURCES
from workbench.core.errors import SettingError
from workbench.cuda.emulation.build import build_program
from workbench.cuda.emulation.process import Emulator
from workbench.cuda.machine import NOT_CHOSEN, SHARED_BYTES, CType, Geometry, Launches
from workbench.cuda.source.compiler import Source, preprocess
from workbench.cuda.source.program import Outline, Program, find_kernel

TYPES = {"float16": ("__half", "half"), "bfloat16": ("__nv_bfloat16", "bfloat16")}


class Features:
    """Runs one case of float16_features.cu on each of many numbers."""

    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)
        self.values = torch.arange(2**16).to(torch.int16).view(self.dtype)
        source = Source("features.cu", (SOURCES / "float16_features.cu").read_text(), ())
        real, name = TYPES[dtype]
        expanded = preprocess(source, [f"REAL={real}", f"NAME={name}"], 80)
        outline = Outline(expanded.text)
        entry = find_kernel(outline, "features", source.name)
        self._program = build_program(Program(outline, expanded.libraries, [entry]))

    def __call__(self, which, *columns):
        given = np.zeros((3, len(columns[0])))
        given[: len(columns)] = [column.double().numpy() for column in columns]
        machine = Emulator(self._program, SHARED_BYTES)
        inputs = machine.allocate("in", "input", given.nbytes, 8)
        outputs = machine.allocate("out", "output", given[0].nbytes, 8)
        machine.upload(inputs, given)
        words = np.array([[NOT_CHOSEN, 0, inputs, outputs, given.shape[1], which]], np.uint64)
        outcome = machine.launch(Launches(0, Geometry((1, 1, 1), (32, 1, 1), 0, 0), words, 30))
        machine.close()
        assert not outcome.events
        return torch.tensor(outcome.outputs[0].view(np.float64))

    def steps(self):
        """Returns each finite value from 0 up, and the next, which ends at a power of two."""
        low = self.values[self.values.isfinite() & ~self.values.signbit()].double()
        return low, torch.cat([low[1:], 2 * low[-1:] - low[-2:-1]])


@pytest.fixture(scope="module", params=TYPES)
def run(request):
    return Features(request.param)


def assert_same(got, wanted):
    wanted = wanted.double()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert (got.signbit() == wanted.signbit())[~got.isnan()].all()


def test_every_value_widens_and_narrows_to_itself(run):
    assert_same(run(0, torch.arange(2**16)), run.values)
    for which in range(1, 6):
        assert_same(run(which, run.values), run.values)


def test_floats_at_and_beside_every_tie_round_as_each_mode_says(run):
    low, high = run.steps()
    ties = ((low + high) / 2).float()
    floats = torch.cat([ties, ties.nextafter(low.float()), ties.nextafter(high.float())])
    low, high = low.repeat(3), high.to(run.dtype).repeat(3)
    both = torch.cat([floats, -floats])
    assert_same(run(1, both), both.to(run.dtype))
    assert_same(run(2, both), torch.cat([low, -low]))
    assert_same(run(3, both), torch.cat([low, -high]))
    assert_same(run(4, both), torch.cat([high, -low]))


def test_wider_numbers_are_rounded_only_once(run):
    low, high = run.steps()
    ties = (low + high) / 2
    assert_same(run(5, ties.nextafter(high)), high.to(run.dtype))
    assert_same(run(5, ties.nextafter(low)), low)
    assert_same(run(5, torch.tensor([1e300, -1e-300], dtype=float)), torch.tensor([math.inf, -0.0]))
    whole = (high - low >= 4) & (high < 2.0**62)
    assert_same(run(6, ties[whole], torch.ones(int(whole.sum()))), high[whole].to(run.dtype))
    # This product is a tie, which only the tiny addend decides.
    info = torch.finfo(run.dtype)
    a, b, tiny = torch.tensor([[1 + info.eps] * 2, [1.5] * 2, [info.tiny, -info.tiny]])
    assert_same(run(12, a, b, tiny), 1.5 + info.eps * torch.tensor([2, 1]))


def test_operations_agree_with_torch(run):
    a = run.values
    b, c = (a[torch.randperm(2**16, generator=torch.Generator().manual_seed(n))] for n in (1, 2))
    unordered = a.isnan() | b.isnan()
    expected = {
        7: a.double().nan_to_num().round().clamp(-(2**15), 2**15 - 1).long(),
        8: a + b,
        9: a * b,
        10: a / b,
        11: b - c,
        13: (a + b).nan_to_num().clamp(0, 1).abs(),
        14: (1 * a).fmax(1 * b),
        15: a.minimum(b),
        16: (a < b) + 2 * ~(a < b) + 4 * ((a != b) & ~unordered) + 8 * (a != b),
        17: 0xFFFF * (a <= b) + 0xFFFF0000 * (b <= c),
        18: a.double().sqrt().to(run.dtype),
        20: a.isposinf().long() - a.isneginf().long() + 4 * a.isnan(),
        21: b.view(-1, 2).flip(1).flatten(),
        22: a[::32].repeat_interleave(32),
        23: a + 1,
        24: a.bfloat16().half(),
    }
    for which, wanted in expected.items():
        assert_same(run(which, a, b, c), wanted)
    info = torch.finfo(run.dtype)
    close = {"rtol": info.eps, "atol": info.tiny, "equal_nan": True}
    torch.testing.assert_close(run(19, a), a.exp().double(), **close)
    # An atomic sum of ones stops where a one no longer counts.
    assert run(25, a[:4096]).max() == 2 / info.eps


def test_numpy_holds_bfloat16_as_torch_rounds_it():
    floats = torch.randint(2**32, (50_000,), generator=torch.Generator().manual_seed(0))
    floats = torch.cat([floats, floats & ~0x7FFF]).to(torch.int32).view(torch.float32)
    type = CType("E", 2, 2)
    assert_same(torch.tensor(type.decode(type.encode(floats.numpy()))).double(), floats.bfloat16())


def audit_narrow(dtype, right="", wrong="", **options):
    source = (SOURCES / "narrow.cu").read_text()
    assert right in source
    options = {"define": f"REAL={TYPES[dtype][0]}", "block": 64} | options
    return audit_here(source=source.replace(right, wrong), **options)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_sampler_with_float_arithmetic_passes_and_its_type_is_guessed(dtype):
    report = audit_narrow(dtype, draws=5_000_000 if dtype == "bfloat16" else 2_000_000)
    assert report.verdict == "pass", report
    assert "sampler.log-prob" in report.checked
    assert f"--dtype {dtype}" in str(report)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("sum += float(p[j]);", "sum = REAL(sum) + p[j];"),
        ("uniform = curand_uniform(&state);", "uniform = REAL(curand_uniform(&state));"),
    ],
)
def test_a_sum_or_a_uniform_of_16_bits_loses_rare_actions(dtype, right, wrong):
    assert errors(audit_narrow(dtype, right, wrong, draws=2_000_000)) == ["sampler.tail"]


def test_a_gaussian_in_float16_is_not_taken_for_unwritten():
    source = "#include <cuda_fp16.h>\n" + (SOURCES / "gaussian.cu").read_text()
    source = source.replace("float*", "half*").replace("(mean[at]", "((float)mean[at]")
    report = audit_here(source=source, kind="tanh", dtype="float16", draws=2_000_000)
    assert errors(report) == [], report


def test_the_other_16_bit_type_is_refused():
    with pytest.raises(SettingError, match=r"'probs' is a half\*.* Use --dtype float16"):
        audit_here(own=f"{SOURCES}/narrow.cu:draw", define="REAL=half", dtype="bfloat16")
