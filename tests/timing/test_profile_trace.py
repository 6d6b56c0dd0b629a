"""A GPU's share of each phase, from a trace in the form that torch's profiler gives it."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from workbench.timing.profile.records import (
    ACTING,
    BACKWARD,
    CLOCK_RANGE,
    LEARNING,
    STEPPING,
    Span,
)
from workbench.timing.profile.trace import Trace


def test_a_kernel_goes_to_the_phase_that_launched_it_however_late_it_runs(tmp_path):
    def event(cat, ts, dur, correlation=None, name=""):
        times = {"ts": ts, "dur": dur}
        return {"cat": cat, "name": name, "pid": 7, **times, "args": {"correlation": correlation}}

    events = [
        event("user_annotation", 4990, 10, name=CLOCK_RANGE),
        *(event("cuda_runtime", 5050, 1, 1), event("kernel", 5060, 20, 1)),
        *(event("cuda_driver", 5250, 1, 2), event("kernel", 9000, 400, 2)),
        event("kernel", 4000, 999, 3),  # launched before the window
    ]
    (file := tmp_path / "torch.json").write_text(json.dumps({"traceEvents": events}))
    states = STEPPING, ACTING, BACKWARD, LEARNING
    moves = [(1 + 1e-4 * at, state) for at, state in enumerate(states)]
    names = {STEPPING: "environment", ACTING: "other", BACKWARD: "update"}
    steady = SimpleNamespace(
        thread=SimpleNamespace(trace={"file": file, "clock": 1, "moves": moves, "lines": []}),
        phases=SimpleNamespace(of=lambda span, stack: names[span.state]),
        spans=Counter({Span(STEPPING, ACTING): 1000, Span(BACKWARD, LEARNING): 10}),
    )
    expected = {"environment": 0.02, "policy": 0, "update": 0.004, "other": 0}
    assert Trace(steady).device_phases() == pytest.approx(expected)
