"""What the watcher has found and checked so far, and its own failures."""

import os
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding
from workbench.runs.verdict import Doubt
from workbench.watching.comments import ACCEPTED, with_comments
from workbench.watching.sites import context_of

SCRIPT_ERROR = Check(
    code="script.error",
    severities=("error",),
    commands=("watch", "profile"),
    summary="The script failed.",
    explanation="""
        The script, or a thread that trains, raised an exception; or it exited with another status
        than 0, or was killed. `evidence` has `traceback` and `exit_status`. A failure that follows
        from a NaN is reported under that `value.nan`, and one about shapes as `shape.mismatch`.
    """,
    bad="obs, reward, done, info = env.step(action)",
    good="obs, reward, terminated, truncated, info = env.step(action)",
)
FAULT = Check(
    code="watch.fault",
    severities=("warning",),
    commands=("watch", "profile"),
    summary="The watcher itself failed in one check.",
    explanation="""
        Training went on, and so did the other checks, but that one may have missed something. The
        finding has the traceback. It is also given when the final report could not be written.
    """,
    language="sh",
    bad="workbench watch --runs /a/full/disk train.py",
    good="workbench watch train.py",
)

MAX_PER_CODE = 10
RAISE_VARIABLE = "WORKBENCH_WATCH_RAISE"

_SEVERITIES = ("error", "warning", "note")
# Among findings of one severity, the likeliest root cause comes first.
_ROOT_CAUSES = (NAN.code, INF.code, "shape.", "optimizer.", "rollout.", "ppo.", "grad.")


def in_order(found: list[Finding], ignored: Collection[str]) -> list[Finding]:
    def place(finding: Finding) -> tuple[int, int]:
        kinds = (i for i, start in enumerate(_ROOT_CAUSES) if finding.code.startswith(start))
        return _SEVERITIES.index(finding.severity), next(kinds, len(_ROOT_CAUSES))

    return sorted(
        (replace(f, severity="note") if f.code in ignored else f for f in found), key=place
    )


def _may_hide(cause: Finding, other: Finding) -> bool:
    """A warning must not swallow an error, or the run would pass."""
    return _SEVERITIES.index(cause.severity) <= _SEVERITIES.index(other.severity)


def exit_finding(status: int, words: str) -> Finding:
    return SCRIPT_ERROR.error(words, evidence={"exit_status": status})


class Findings:
    """The findings of a watched run, each under a key, so that later steps can revise it."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self.trained = False
        """Whether the gradients and weights of a real update have been checked."""
        self.doubts: dict[str, Doubt] = {}
        """Parts of the training that went unseen, so that the run cannot pass."""
        self.checked: set[str] = set()
        self.not_checked: dict[str, str] = {}
        """By code: a reason that is more exact than the rule's usual one."""
        self.has_new = False
        """Whether one has been added since the report was last written."""
        self._premature: set[tuple[str, Any]] = set()
        self._findings: dict[tuple[str, Any], Finding] = {}
        self._explains: dict[tuple[str, Any], set[str]] = {}
        self._accepted: dict[tuple[str, Any], tuple[Any, Finding]] = {}
        """Those that a comment accepts, with their keys, by code and line. They are kept apart, so
        that a rule goes on looking for the same fault elsewhere.
        """
        self._foreseen: Findings | None = None
        self._foreseer: int | None = None

    @contextmanager
    def foreseeing(self) -> Iterator[None]:
        """A context in which this thread's findings are kept apart, in place of the last such."""
        self._foreseen, self._foreseer = Findings(self._ignored), threading.get_ident()
        try:
            yield
        finally:
            self._foreseer = None

    def in_order(self, foreseen: bool = False) -> list[Finding]:
        """One cause gives one finding, so those that follow from another are listed inside it."""
        shown: dict[tuple[str, Any], Finding] = {}
        explains: dict[tuple[str, Any], set[str]] = {}
        for each in (self, self._foreseen) if foreseen and self._foreseen else (self,):
            shown |= each._findings | {at: f for at, (_, f) in list(each._accepted.items())}
            explains |= each._explains
        for key, codes in explains.items():
            if key in shown and key[0] not in self._ignored:
                cause = shown[key]
                follow = [k for k, f in shown.items() if k[0] in codes and _may_hide(cause, f)]
                if also := [shown.pop(other) for other in follow if other != key]:
                    listed = [{"code": f.code, "message": f.message} for f in also]
                    shown[key] = replace(cause, evidence=cause.evidence | {"consequences": listed})
        return in_order(list(shown.values()), self._ignored)

    def hold_back(self, check: Check, key: Any, is_premature: bool) -> None:
        """One that a healthy script often has for a while is in the report, but not yet printed."""
        (self._premature.add if is_premature else self._premature.discard)((check.code, key))

    def ripe(self) -> list[Finding]:
        """As `in_order`, without those that are held back."""
        early = [self._findings.get(key) for key in list(self._premature)]
        places = [(found.code, found.where) for found in early if found]
        return [found for found in self.in_order() if (found.code, found.where) not in places]

    def explained(self) -> set[str]:
        """Gives the codes of the checks whose subjects the present findings have spoiled."""
        standing = (key for key in list(self._findings) if key[0] not in self._ignored)
        return {code for key in standing for code in self._explains.get(key, ())}

    def get(self, check: Check, key: Any = None) -> Finding | None:
        return self._findings.get((check.code, key))

    def put(self, key: Any, finding: Finding, explains: Collection[Check] = ()) -> None:
        """Adds the finding, in place of any that has the same code and key."""
        if self._foreseen and self._foreseer == threading.get_ident():
            self._foreseen.put(key, finding, explains)
            return
        if self._foreseen:
            self._foreseen._findings.pop((finding.code, key), None)
        finding = with_comments(finding)
        if ACCEPTED in finding.evidence:
            self._accept(key, finding)
            return
        is_new = (finding.code, key) not in self._findings
        if is_new and sum(c == finding.code for c, _ in list(self._findings)) >= MAX_PER_CODE:
            return
        finding.evidence.update(context_of(finding.where))
        self._findings[finding.code, key] = finding
        self._explains[finding.code, key] = {check.code for check in explains}
        self.has_new |= is_new

    def _accept(self, key: Any, finding: Finding) -> None:
        at = finding.code, (ACCEPTED, finding.where.file, finding.where.line)
        if at in self._accepted:
            finding = replace(finding, where=self._accepted[at][1].where)
        else:  # It may have moved here from a line that was blamed at first.
            self._findings.pop((finding.code, key), None)
        finding.evidence.update(context_of(finding.where))
        self._accepted[at] = key, finding

    def withdraw(self, check: Check, key: Any = None) -> None:
        if self._foreseen:
            self._foreseen.withdraw(check, key)
        self._findings.pop((check.code, key), None)
        for at, (its_key, _) in list(self._accepted.items()):
            if (at[0], its_key) == (check.code, key):
                del self._accepted[at]

    def guard(self, part: str) -> "Guard":
        """`part` says what the watcher is doing, as in "checking a loss"."""
        return Guard(self, part)


class Guard:
    """A context in which an exception of the watcher's becomes a warning, and training goes on."""

    def __init__(self, findings: Findings, part: str) -> None:
        self._findings, self._part = findings, part

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or os.environ.get(RAISE_VARIABLE):
            return False
        if self._findings.get(FAULT, self._part) is None:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            message = f"The watcher failed while {self._part} ({cause}). Training went on."
            fix = "The script is not at fault, but that check may have missed something."
            evidence = {"traceback": "".join(traceback.format_exception(error))[-4000:]}
            self._findings.put(self._part, FAULT.warning(message, fix, evidence=evidence))
        return True
