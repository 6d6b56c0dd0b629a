"""What the learning rules share: a finding is made at once, and its line is then made exact."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.comments import accepts
from workbench.watching.context import Context
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import Floats
from workbench.watching.learning.log import Indices, Log
from workbench.watching.learning.reader import Suspicion
from workbench.watching.learning.steps import End
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

SHOWN_ROWS, DRAWN_POINTS = 8, 200


@dataclass
class Fault:
    """A known slip that fits what was seen."""

    check: Check
    slip: str
    message: str
    fix: str
    used_at: Site
    """Where the wrong value is first used. It is blamed unless `locate` finds a better line."""
    locate: Callable[[Blame], Site | None] | None = None
    severity: Severity = "error"
    evidence: dict[str, Any] = field(default_factory=dict)
    explains: Collection[Check] = ()
    key: Any = None
    """Faults of one check and key are one finding."""


class LearningRule(Rule):
    """A rule whose faults may lie in any of the script's statements."""

    def __init__(self, context: Context) -> None:
        self._first_steps: dict[Any, int] = {}
        self._settled: set[Any] = set()
        self._accepted: set[Any] = set()
        """The faults that a comment accepts. Another of the same key is then still news."""
        super().__init__(context)

    @property
    def is_suspicious(self) -> bool:
        """Whether a fault is yet to be seen again, with the trail."""
        return len(self._settled) < len(self._first_steps)

    def accuse(self, fault: Fault, blame: Blame) -> None:
        key = fault.check.code, fault.key
        known, same = (
            self.findings.get(fault.check, fault.key),
            (key, fault.slip, fault.used_at.key),
        )
        if same in self._accepted:
            return
        if key in self._settled or (known and known.severity == "error" != fault.severity):
            return
        site = fault.locate and fault.locate(blame)
        site = site if site and (site.own or site.library) else fault.used_at
        evidence = {"slip": fault.slip} | fault.evidence
        if site.key != fault.used_at.key:
            evidence["used_at"] = fault.used_at.describe()
        step = self._first_steps.setdefault(key, self.clock.step)
        words = fault.severity, fault.message, fault.fix
        self.report(fault.check, *words, site, evidence, fault.key, step, fault.explains)
        self.mark_checked(fault.check)
        is_settled = blame.has_trail or fault.locate is None
        if is_settled and accepts(fault.check.code, site.where()):
            self._accepted.add(same)
            del self._first_steps[key]
        elif is_settled:
            self._settled.add(key)
        self.emit(Suspicion((type(self), key), is_settled))

    def withdraw(self, check: Check, key: Any = None) -> None:
        if self._first_steps.pop((check.code, key), None) is not None:
            self.findings.withdraw(check, key)
            self._settled.discard((check.code, key))
            self.emit(Suspicion((type(self), (check.code, key)), is_settled=True))


def beside_the_log(log: Log, at: Indices, what: str, theirs: Any, logged: Any) -> dict[str, Any]:
    """Evidence: the first few offending rows, each beside its logged transition."""
    _, first = np.unique(at, return_index=True)
    shown = []
    for i in first[at[first] >= 0][:SHOWN_ROWS]:
        row = log.transitions[at[i]]
        shown.append(
            {
                "step": int(row["time"]) + 1,
                "environment": int(row["env"]),
                "observation": plain(row["shown"]),
                "action": plain(row["action"]),
                "reward": plain(row["reward"]),
                "end": end_word(log.ends(at[i : i + 1])[0]),
                "script": plain(theirs[i]),
                "logged": plain(logged[i]),
            }
        )
    return {"compared": what, "rows": shown}


def end_word(end: Any) -> str:
    return ("", "terminated", "truncated", "ended", "reset")[End(int(end))]


def plain(value: Any) -> Any:
    """A number or a vector for a report: five digits, with None for NaN and no padding."""
    if np.ndim(value):
        return [plain(each) for each in value if not np.isnan(each)]
    return float(f"{value:.5g}") if np.isfinite(value) else None


def points(ends: Any, **columns: Floats) -> dict[str, list[Any]]:
    """A few rows for a picture. Those at which an episode ended are rare, so they go first."""
    known = np.flatnonzero(np.isfinite(list(columns.values())).all(0))
    ended = known[ends[known] != End.NONE][: DRAWN_POINTS // 4]
    spread = known[:: max(1, len(known) // DRAWN_POINTS + 1)]
    chosen = np.union1d(ended, spread)
    drawn = {name: [plain(value) for value in column[chosen]] for name, column in columns.items()}
    return drawn | {"end": [end_word(end) for end in ends[chosen]]}


def correlation(one: Floats, other: Floats) -> float:
    """Over the rows where both are known; 0 if either is constant."""
    known = np.isfinite(one) & np.isfinite(other)
    if known.sum() < 3:
        return 0.0
    one, other = one[known], other[known]
    if any(side.std() <= 1e-6 * np.abs(side).max() for side in (one, other)):
        return 0.0
    return float(np.corrcoef(one, other)[0, 1])
