"""Audits of samplers that PyCUDA or CuPy launch. Each fault is one edit of a healthy file."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import workbench
from tests.auditing.kernels.support import audit_here, errors

KERNELS = Path(__file__).with_name("cuda_c_kernels")


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    code: str
    words: str
    line: str
    """Part of the line that is blamed, in the edited file."""


STATES, TABLE, RACE = "state_array.py", "constant_table.cu", "staged_race.py"
FAULTS = {
    "no bounds test": Fault(
        STATES, "if (row >= rows) return;", "", "kernel.out-of-bounds", "reads probs[", "total +="
    ),
    "state not stored": Fault(
        STATES, "states[row] = state;", "", "stream.frozen", "local copy", "curand_uniform"
    ),
    "seeded in every call": Fault(
        STATES,
        "    pointers =",
        "    np.random.seed(0), seed()\n    pointers =",
        "stream.frozen",
        "seeds the generator again",
        "curand_init",
    ),
    "never seeded": Fault(
        STATES, "\nseed()\n", "\n", "stream.duplicate", "never written", "curand_uniform"
    ),
    "subsequence of threadIdx": Fault(
        STATES,
        "seed, row, 0",
        "seed, threadIdx.x, 0",
        "stream.duplicate",
        "0 and 96",
        "curand_init",
    ),
    "one block's states": Fault(
        STATES,
        "curandState state = states[row];",
        "curandState state = (states -= row - threadIdx.x)[row];",
        "stream.duplicate",
        "share one generator",
        "curandState state =",
    ),
    "int64 actions": Fault(
        STATES, "torch.int32", "torch.int64", "kernel.argument", "int32*, and gets an", "draw(*p"
    ),
    "float64 probabilities": Fault(
        STATES, "cuda().contiguous()", "cuda().double()", "kernel.argument", "float64", "draw(*p"
    ),
    "a float for an int": Fault(
        STATES, "np.int32(width)", "np.float32(width)", "kernel.argument", "'width'", "draw(*p"
    ),
    "a Python int": Fault(
        STATES, "np.int32(width)", "width", "kernel.crash", "parameter #4", "draw(*p"
    ),
    "a uniform of one": Fault(
        TABLE,
        "if (own[a] > 0 && sum < u)",
        "if (sum <= u)",
        "sampler.impossible-action",
        "curand_uniform returns",
        "curand_uniform",
    ),
    "one block's generators": Fault(
        TABLE,
        "generators[row] = new curandStatePhilox4_32_10_t;",
        "if (blockIdx.x) return;\n    generators[row] = new curandStatePhilox4_32_10_t;",
        "kernel.crash",
        "Thread 256 of pick",
        "curand_uniform",
    ),
    "no barrier": Fault(
        RACE, "__syncthreads();", "", "kernel.race", "winners[", "winners[lane] = at"
    ),
    "a barrier in a branch": Fault(
        RACE,
        "__syncthreads();",
        "if (lane % 2) __syncthreads();",
        "kernel.barrier",
        "Only 16 of a block's 32",
        "__syncthreads",
    ),
    "an endless loop": Fault(
        RACE, "winners[lane] = 0;", "while (best < 0) {{}}", "kernel.hang", "Thread 0", "while (b"
    ),
    "float64 uniforms": Fault(
        RACE, ", dtype=cp.float32", "", "kernel.argument", "'uniforms' as float*", "race((blocks"
    ),
    "a missing argument": Fault(
        RACE, "actions.size, weights", "weights", "kernel.argument", "and gets 4", "race((blocks"
    ),
}


def edited(folder, file, right, wrong):
    shutil.copytree(KERNELS, folder, dirs_exist_ok=True)
    text = (folder / file).read_text()
    assert text.count(right) == 1
    (folder / file).write_text(text.replace(right, wrong))
    return f"{(folder / file).with_suffix('.py')}:sample"


def blamed_line(finding):
    return Path(finding.where.file).read_text().splitlines()[finding.where.line - 1]


@pytest.mark.parametrize("name", ["state_array", "constant_table", "staged_race"])
def test_a_healthy_sampler_passes(name):
    real = {key: value for key, value in sys.modules.items() if key.startswith(("pycuda", "cupy"))}
    children = set(psutil.Process().children())
    report = audit_here(own=f"{KERNELS / name}.py:sample", draws=400_000)
    assert report.verdict == "pass", report
    assert {f.code for f in report.findings} == {
        "audit.power",
        "kernel.emulated",
        "sampler.bad-input",
    }
    assert {"kernel.argument", "kernel.race", "sampler.chosen-uniforms"} <= set(report.checked)
    assert set(psutil.Process().children()) <= children
    assert real == {k: v for k, v in sys.modules.items() if k.startswith(("pycuda", "cupy"))}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_code_and_its_line(tmp_path, name):
    fault = FAULTS[name]
    report = audit_here(own=edited(tmp_path, *fault[:3]), timeout=1)
    assert errors(report) == [fault.code], report
    finding = report.findings[0]
    assert fault.words in finding.message
    assert finding.where.file == str(tmp_path / fault.file)
    assert fault.line in blamed_line(finding)
    assert "--" not in finding.fix or name == "a Python int"


@pytest.mark.parametrize(
    ("file", "right", "wrong", "what"),
    [
        (TABLE, "int column = 0;", "int column = clock() * 0;", "the GPU's clock"),
        (RACE, "float best = -1;", "float best = __dp4a(0, 0, -1);", "'__dp4a'"),
        (RACE, "weights.shape, dtype=cp.float32)", "weights.shape).mean() * cp.fft.fft", "fft.fft"),
    ],
)
def test_what_is_not_emulated_is_named_and_inconclusive(tmp_path, file, right, wrong, what):
    report = audit_here(own=edited(tmp_path, file, right, wrong))
    assert report.verdict == "inconclusive"
    (finding,) = [f for f in report.findings if f.code == "kernel.not-emulated"]
    assert what in finding.message
    assert wrong in blamed_line(finding)


def test_a_compile_error_is_the_users_and_has_their_line(tmp_path):
    report = audit_here(own=edited(tmp_path, RACE, "float best = -1;", "float best = worst;"))
    assert errors(report) == ["kernel.crash"]
    assert "'worst' was not declared" in report.findings[0].message
    assert "= worst" in blamed_line(report.findings[0])


def test_a_function_keeps_its_module_from_one_audit_to_the_next():
    loaded = {}

    def sample(probs):
        if not loaded:
            file = KERNELS / "constant_table.py"
            loaded["__file__"] = str(file)
            exec(compile(file.read_text(), file, "exec"), loaded)
        return loaded["sample"](probs)

    for _ in range(2):
        assert workbench.audit(sample, draws=400_000, device="cpu").verdict == "pass"
