"""Decides from the state of a script's run whether its report may say `pass`.

The watcher asks while it writes, and readers ask again: a killed run cannot correct its own report.
"""

from typing import Any, NamedTuple

from workbench.core.checks import Check
from workbench.core.findings import Report
from workbench.runs.folder import SCRIPT_COMMANDS

UNFINISHED = Check(
    code="watch.unfinished",
    severities=(),
    commands=("watch", "profile"),
    summary="The run has not reached its final checks.",
    explanation="""
        It still goes on; or it was killed; or a child process was still training; or it was cut
        short by a finding that is ignored. Such a run is inconclusive. Ctrl-C is an orderly end.
    """,
    language="sh",
    bad="timeout --signal KILL 60 workbench watch train.py",
    good="timeout --signal INT 60 workbench watch train.py",
)
UNSEEN = Check(
    code="watch.unseen",
    severities=(),
    commands=("watch", "profile"),
    summary="The training itself was not seen, or not all of it.",
    explanation="""
        Such a run is inconclusive, and the report's `reason` says which case it is:

        - No `torch.optim` step changed a weight. There were only environment steps, only backward
          passes, a learning rate of 0 throughout, updates written by hand, or JAX.
        - A child process that has loaded torch could not be watched, even if other steps were seen.
        - A rank did not join, or neither trained nor stepped an environment for ranks that did.
    """,
    bad="weight.data -= 0.01 * weight.grad",
    good="optimiser.step()",
)
_CTRL_C = 130


class Doubt(NamedTuple):
    """Why a run is inconclusive, and the code under which `not_checked` lists that."""

    code: str
    reason: str


RUNNING = Doubt(
    UNFINISHED.code,
    "The run had not ended when this was written, so its final checks were still to come. "
    "Wait for it to end or, if it was killed, run it again.",
)
KILLED = Doubt(
    UNFINISHED.code,
    "The run was killed before it ended, so its last steps and its final checks are missing. "
    "Run it again, and let it finish or end it with Ctrl-C.",
)
_CUT_SHORT = Doubt(
    UNFINISHED.code,
    "The script did not reach its end, because of a finding that is ignored or only a warning. "
    "Mend that, or use --keep-going if the watcher stopped it.",
)
_NO_STEP = Doubt(UNSEEN.code, "No optimiser step was seen. Watch the process that trains.")


def mark_inconclusive(report: Report, doubt: Doubt) -> None:
    """Makes the doubt the report's reason and its first unchecked entry, in place of any other."""
    others = {code: why for code, why in report.not_checked.items() if why != report.reason}
    others.pop(doubt.code, None)
    report.reason, report.not_checked = doubt.reason, {doubt.code: doubt.reason} | others


def why_unfinished(report: Report) -> Doubt | None:
    """Says why the run lacks its final checks, if it does. They are made after Ctrl-C too."""
    state = report.data.get("state")
    if state == "running":
        return RUNNING
    if state == "interrupted" and report.data.get("exit_status") != _CTRL_C:
        return KILLED
    return _CUT_SHORT if state in ("stopped", "failed") and report.verdict != "fail" else None


def rejudged(stored: dict[str, Any]) -> dict[str, Any]:
    """Gives a stored report with the verdict that its state allows. A damaged one is unchanged."""
    try:
        report = Report.from_dict(stored)
        if report.command not in SCRIPT_COMMANDS or "state" not in report.data:
            return stored
        doubt = why_unfinished(report)
        if not doubt and report.verdict == "pass" and report.command == "watch":
            ranks = report.data.get("ranks") or [report.data]
            doubt = None if any(rank.get("steps") != 0 for rank in ranks) else _NO_STEP
    except (KeyError, TypeError, ValueError, AttributeError):
        return stored
    if doubt is None:
        return stored
    mark_inconclusive(report, doubt)
    judged = report.to_dict()
    return stored | {key: judged[key] for key in ("verdict", "reason", "not_checked")}
