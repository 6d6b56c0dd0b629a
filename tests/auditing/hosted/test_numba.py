"""Audits of samplers in Numba. Each fault is one edit of a healthy file."""

import runpy
from pathlib import Path

import pytest
from numba import cuda

import workbench
from tests.auditing.kernels.support import audit_here, errors

KERNELS = Path(__file__).with_name("numba_kernels")
UNSEEDED = "cuda.device_array(1 << 15, cuda.random.xoroshiro128p_dtype)"
ROW, BLOCK, WARP = "row_per_thread", "block_per_row", "warp_per_row"


def edited(folder, file, old="", new=""):
    source = (KERNELS / f"{file}.py").read_text()
    assert not old or source.count(old) == 1
    path = folder / f"{file}.py"
    path.write_text(source.replace(old, new))
    return path


def line_of(finding):
    return Path(finding.where.file).read_text().splitlines()[finding.where.line - 1]


@pytest.mark.parametrize("file", [ROW, BLOCK])
def test_a_healthy_sampler_passes(file):
    report = audit_here(own=f"{KERNELS / file}.py:sample", draws=1_400_000)
    assert report.verdict == "pass", report
    assert {"kernel.out-of-bounds", "kernel.race", "kernel.barrier"} <= set(report.checked)
    assert {f.code for f in report.findings if f.code.startswith("kernel.")} == {"kernel.emulated"}


FAULTS = {
    "no test of the index": (
        (ROW, "if i < len(actions):", "if i >= 0:"),
        ("kernel.out-of-bounds", "search(probs[i], u)", "but it has the shape"),
    ),
    "past a row's end": (
        (ROW, "range(len(row))", "range(len(row), -1, -1)"),
        ("kernel.out-of-bounds", "if row[k] > 0", "reads row[4] (in probs), but it has 4 elements"),
    ),
    "too few states": (
        (ROW, "1 << 15", "100"),
        ("kernel.out-of-bounds", "(states, i)", "Thread 100 of draw (blockIdx 2, threadIdx 4)"),
    ),
    "dynamic memory in elements": (
        (BLOCK, "8 * LANES]", "LANES]"),
        ("kernel.out-of-bounds", "-math.inf", "writes scores[1] (in shared memory)"),
    ),
    "a shared state": (
        (ROW, "(states, i)", "(states, cuda.threadIdx.x)"),
        ("stream.duplicate", "cuda.threadIdx.x", "states[0], which thread 0 writes"),
    ),
    "states made in each call": (
        (WARP, "next(seeds)", "5"),
        ("stream.frozen", "seed=5", "Each call seeds the states again here, with seed 5."),
    ),
    "states that are copied in each call": (
        (ROW, "(states, rows,", "(states.copy_to_host(), rows,"),
        ("stream.frozen", "copy_to_host", "starts from the same states"),
    ),
    "states that nothing has seeded": (
        (ROW, "create_xoroshiro128p_states(1 << 15, seed=7)", UNSEEDED),
        ("stream.duplicate", "draw[", "states, which nothing has seeded"),
    ),
    "states that overlap between calls": (
        (WARP, "seed=next(seeds)", "seed=1, subsequence_start=next(seeds)"),
        ("stream.shifted", "subsequence_start", "Each call seeds the states here."),
    ),
    "no barrier": (
        (BLOCK, "cuda.syncthreads()  # each round", "pass"),
        ("kernel.race", "scores[lane] = scores", "with nothing to put the two in order"),
    ),
    "a barrier in a branch": (
        (BLOCK, "cuda.syncthreads()  # each round", "    cuda.syncthreads()"),
        ("kernel.barrier", "cuda.syncthreads()", "that reach this cuda.syncthreads()"),
    ),
    "an endless loop": (
        (BLOCK, "stride //= 2", "stride = max(stride // 2, 1)"),
        ("kernel.hang", "while stride > 0", "is still running after 1 s"),
    ),
    "an assertion": (
        (ROW, "    return last", "    assert last < 2\n    return last"),
        ("kernel.crash", "assert last", "fails an assertion"),
    ),
    "another type than the signature's": (
        (BLOCK, "np.int32, stream", "np.int64, stream"),
        ("kernel.argument", "draw[(agents", "array(int64, 2d, C) for actions"),
    ),
    "too large a block": (
        (ROW, "BLOCK = 48", "BLOCK = 2048"),
        ("kernel.crash", "draw[", "A GPU cannot launch draw"),
    ),
    "a uniform of 1": (
        (ROW, "return last", "return last if u < 1 else len(row)"),
        ("sampler.out-of-range", "(states, i)", "xoroshiro128p_uniform_float32 returns 1.0"),
    ),
}


@pytest.mark.parametrize(("edit", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found_on_its_line(tmp_path, edit, expected):
    code, line, words = expected
    timeout = {"timeout": 1} if code == "kernel.hang" else {}
    report = audit_here(own=f"{edited(tmp_path, *edit)}:sample", **timeout)
    assert errors(report) == [code], report
    found = next(finding for finding in report.findings if finding.code == code)
    assert line in line_of(found), found
    assert words in found.message


def test_what_is_not_emulated_is_named_and_no_failure(tmp_path):
    path = edited(tmp_path, ROW, "i = cuda.grid(1)", "i = cuda.grid(1); cuda.cg.this_grid().sync()")
    report = audit_here(own=f"{path}:sample")
    (found,) = [finding for finding in report.findings if finding.code == "kernel.not-emulated"]
    assert report.verdict == "inconclusive"
    assert "cuda.cg.this_grid" in found.message
    assert "this_grid" in line_of(found)


def test_kernels_and_names_from_before_the_audit_are_emulated_only_during_it():
    names = runpy.run_path(str(KERNELS / f"{WARP}.py"))
    before = dict(vars(cuda))
    report = workbench.audit(names["sample"], draws=300_000, device="cpu")
    assert not errors(report), report
    assert "kernel.race" in report.checked
    assert {f.code for f in report.findings if f.code.startswith("kernel.")} == {"kernel.emulated"}
    assert dict(vars(cuda)) == before
    assert names["sample"].__globals__["to_device"] is cuda.to_device
