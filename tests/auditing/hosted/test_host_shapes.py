"""The shapes that host code takes, and what is a fault at any shape."""

import pytest
import torch

from tests.auditing.hosted.test_numba import ROW, edited
from tests.auditing.kernels.support import audit_here, errors, settings_for
from workbench.auditing.evidence import Evidence
from workbench.auditing.subjects.hosted.on_gpu import GpuHostSubject
from workbench.cuda.devices import cpu_backend

LAUNCH = "draw[(len(rows) + BLOCK - 1) // BLOCK, BLOCK](states, rows, actions)"
FIRST_CALL = """\
if not hasattr(sample, "own"):
        sample.own = create_xoroshiro128p_states(len(rows), seed=7)
    states = sample.own
    """


@pytest.mark.parametrize(
    ("old", "new", "limits"),
    [
        ("1 << 15", "1000", {"warning"}),
        (LAUNCH, f"assert rows.shape[1] <= 32\n    {LAUNCH}", {"note"}),
        (LAUNCH, "draw[probs.shape[0], probs.shape[1]](states, rows, actions)", {"note"}),
        (LAUNCH, FIRST_CALL + LAUNCH, set()),
    ],
    ids=["few states", "an assertion", "a block for each environment", "states of the first call"],
)
def test_a_limit_is_no_fault(tmp_path, old, new, limits):
    report = audit_here(own=f"{edited(tmp_path, ROW, old, new)}:sample")
    assert errors(report) == []
    assert {found.severity for found in report.findings if found.code == "kernel.limit"} == limits


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("(len(rows) + BLOCK - 1) // BLOCK", "max(1, len(rows) // BLOCK)", "kernel.unwritten"),
        (
            "if i < len(actions):",
            "if i < len(actions) or len(actions) > 4096:",
            "kernel.out-of-bounds",
        ),
    ],
    ids=["too few blocks", "an overrun in large launches alone"],
)
def test_a_fault_is_no_limit(tmp_path, old, new, code):
    assert errors(audit_here(own=f"{edited(tmp_path, ROW, old, new)}:sample")) == [code]


def test_on_a_gpu_a_refused_launch_is_a_limit_and_the_kernel_is_not_said_to_be_checked():
    def sample(probs):
        if probs.shape[1] > 1024:
            raise RuntimeError("invalid configuration argument")
        return torch.distributions.Categorical(probs).sample()

    subject, evidence = GpuHostSubject(sample, settings_for(own="a"), cpu_backend()), Evidence()
    assert subject.fit((3, 1500, 5), exact=False) == (3, 1024, 5)
    assert [(found.code, found.severity) for found in subject.remarks()] == [
        ("kernel.limit", "note")
    ]
    subject.list_coverage(evidence, stopped=False)
    assert "--device cpu" in evidence.not_checked["kernel.out-of-bounds"]
