"""The findings of `workbench profile` in whole scripts, with the windows that it opens itself."""

import pytest

from tests.timing.profiling import profiled
from tests.timing.slow_scripts import BATCHED_PPO, FAULTS, GYM_DQN


@pytest.mark.parametrize("script", [BATCHED_PPO, GYM_DQN], ids=["batched", "gym"])
def test_a_healthy_script_is_checked_and_has_no_finding(script, tmp_path):
    report = profiled(script, tmp_path)
    assert list(map(str, report.findings)) == []
    assert not report.not_checked
    assert "reads, if it ran on a GPU" in str(report)


def test_steps_before_training_do_not_use_up_the_windows(tmp_path):
    script, healthy, broken, *_ = FAULTS["item"]
    start = """
early, ends = Points(), time.time() + 0.5
early.reset()
while time.time() < ends:
    early.step(torch.ones(N, device=device))
net = """
    report = profiled(script.replace(healthy, broken).replace("\nnet = ", start), tmp_path)
    assert [finding.code for finding in report.findings] == ["slow.host-read"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_its_line(fault, tmp_path):
    script, healthy, broken, code, line = FAULTS[fault]
    report = profiled(script.replace(healthy, broken), tmp_path)
    (finding,) = [f for f in report.findings if f.severity != "note"]
    assert finding.code == code
    assert line in finding.evidence["source"]
