"""The reads and uploads that `workbench profile` counts, against the waits that torch reports."""

import pytest
import torch

from tests.timing.slow_loops import LINES, ON_HOST, ROUGH_LINES, crossings, run_loop
from tests.watching.conftest import strict_watcher  # noqa: F401

pytestmark = pytest.mark.gpu

LISTENING = """
with warnings.catch_warnings(record=True) as heard:
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        {}
    finally:
        torch.cuda.set_sync_debug_mode("default")
waits = sum("called a synchronizing" in str(each.message) for each in heard)
"""


@pytest.mark.parametrize("line", LINES | ROUGH_LINES)
def test_the_counts_are_torchs_own_and_those_foreseen_on_a_cpu(tmp_path, line):
    step = LISTENING.format(line.replace("\n", "\n        "))
    report = run_loop(tmp_path, "cuda", steps=4, setup="import warnings", step=step)
    assert report.data["slowness"]["accelerator"] == "cuda"
    counts = tuple(sum(crossings(report, kind).values()) for kind in ("reads", "uploads"))
    assert counts == (LINES | ROUGH_LINES)[line]
    waits = report.data["script"]["waits"]
    assert waits == sum(counts) if line in LINES else waits >= sum(counts)


def test_a_healthy_loop_has_no_finding_and_a_read_has_its_measured_time(tmp_path):
    assert not run_loop(tmp_path, "cuda", stepping=ON_HOST, update="x = loss.item()").findings
    (finding,) = run_loop(tmp_path, "cuda", step="x = reward.sum().item()").findings
    assert "waits for the GPU" in finding.message
    assert "µs" in finding.message


@pytest.mark.parametrize(
    "wait", ["", "torch.cuda.synchronize()", "torch.cuda.current_stream().synchronize()"]
)
def test_a_timer_must_wait(tmp_path, wait):
    timer = f"a = time.perf_counter()\nx = net(obs)\n{wait}\nb = time.perf_counter() - a"
    report = run_loop(tmp_path, "cuda", after=timer)
    assert [finding.code for finding in report.findings] == ["slow.timer"] * (not wait)


def test_compiled_code_is_compiled_as_often_as_without_a_window(tmp_path):
    torch.compiler.reset()
    setup = "f = torch.compile(lambda x: x.sin() + 1, mode='reduce-overhead')"
    report = run_loop(tmp_path, "cuda", setup=setup, step="x = f(obs)")
    assert not report.findings
    assert not report.not_checked
