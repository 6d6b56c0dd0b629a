"""What became of a script's findings from one run to the next, across an edit."""

from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

from workbench.core.findings import Finding, Report
from workbench.runs.comparison import Comparison
from workbench.runs.record import Record

_ALIKE = 0.75


class Changes(NamedTuple):
    came: list[Finding]
    went: list[Finding]
    stayed: list[Finding]
    unchecked: list[Finding]
    """Earlier findings that are absent, but that the later run could not have shown."""


def changes_between(before: Report, after: Report) -> Changes:
    """Sorts the findings as `workbench compare` does. One whose line was edited in vain stays."""
    sides = Comparison([Record("", before)], [Record("", after)])
    changes = Changes([], sides.went, sides.stayed, sides.unchecked)
    for found in sides.came:
        absent = ((group, old) for group in (changes.went, changes.unchecked) for old in group)
        if same := next((pair for pair in absent if _is_edited(pair[1], found)), None):
            same[0].remove(same[1])
        (changes.stayed if same else changes.came).append(found)
    return changes


def with_open_findings(before: Report, after: Report) -> Report:
    """Gives `after` with the findings that it left open, so that a crash in between loses none."""
    findings = [*after.findings, *changes_between(before, after).unchecked]
    return replace(after, findings=findings, checked=[*after.checked, *before.checked])


def _is_edited(old: Finding, new: Finding) -> bool:
    """Whether it is the same fault, on a line that is much the same or has the same neighbours."""

    def kind(found: Finding) -> tuple[object, ...]:
        return found.code, found.where.file, str(found.evidence.get("error")).partition(":")[0]

    def around(found: Finding) -> list[str]:
        context = found.evidence.get("context") or {"lines": [], "first": 0}
        numbered = enumerate(context["lines"], context["first"])
        return [
            text.strip() for line, text in numbered if line != found.where.line and text.strip()
        ]

    if kind(old) != kind(new) or not new.where.file:
        return False
    one, other = (str(found.evidence.get("source"))[:300] for found in (old, new))
    return SequenceMatcher(None, one, other).ratio() >= _ALIKE or around(old) == around(new) != []
