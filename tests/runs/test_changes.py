"""Which findings came and went across an edit."""

from dataclasses import replace

import pytest

from workbench.core.findings import Finding, Report, Where
from workbench.runs.changes import changes_between, with_open_findings

SOURCE = "loss = (returns - values).pow(2).mean()"


def broadcast(line=14, source=SOURCE, neighbour="values = critic(obs)"):
    evidence = {"source": source, "context": {"first": line - 1, "lines": [neighbour, source]}}
    return Finding("shape.broadcast", "error", "", "", Where("/a/train.py", line), evidence)


def report(*findings, state="finished"):
    data = {"state": state, "steps": 9}
    return Report("watch", "train.py", "cpu", [*findings], ["shape.broadcast"], data=data)


def counts(before, after):
    return {name: len(all) for name, all in changes_between(before, after)._asdict().items() if all}


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (report(), {"went": 1}),
        (report(broadcast(line=40)), {"stayed": 1}),
        (report(broadcast(40, SOURCE.replace("mean", "sum"), "other")), {"stayed": 1}),
        (report(broadcast(source="loss = mse(values, returns)")), {"stayed": 1}),
        (report(broadcast(30, "gain = weights * log_probs", "other")), {"came": 1, "went": 1}),
        *((report(state=s), {"unchecked": 1}) for s in ("running", "failed", "interrupted")),
        (replace(report(), checked=["value.nan"]), {"unchecked": 1}),
    ],
)
def test_a_finding_has_gone_only_if_the_next_run_could_have_shown_it(after, expected):
    assert counts(report(broadcast()), after) == expected


def test_a_crash_in_between_loses_no_finding():
    crashed = report(Finding("script.error", "error", "SyntaxError"), state="failed")
    still_open = with_open_findings(report(broadcast()), crashed)
    assert counts(still_open, report(broadcast())) == {"went": 1, "stayed": 1}
