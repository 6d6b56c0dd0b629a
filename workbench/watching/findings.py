"""What the watcher has found and checked so far, and its own failures."""

import os
import traceback
from collections.abc import Callable, Collection
from dataclasses import replace
from types import TracebackType
from typing import Any

from workbench.core.findings import Finding
from workbench.runs.verdict import Doubt
from workbench.watching.sites import context_of

MAX_PER_CODE = 10
RAISE_VARIABLE = "WORKBENCH_WATCH_RAISE"

_SEVERITIES = ("error", "warning", "note")
# Among findings of one severity, the likeliest root cause comes first.
_ROOT_CAUSES = ("value.nan", "value.inf", "shape.", "rollout.", "ppo.", "grad.")


def in_order(found: list[Finding], ignored: Collection[str]) -> list[Finding]:
    def place(finding: Finding) -> tuple[int, int]:
        kinds = (i for i, start in enumerate(_ROOT_CAUSES) if finding.code.startswith(start))
        return _SEVERITIES.index(finding.severity), next(kinds, len(_ROOT_CAUSES))

    return sorted(
        (replace(f, severity="note") if f.code in ignored else f for f in found), key=place
    )


def exit_finding(status: int, words: str) -> Finding:
    return Finding("script.error", "error", words, evidence={"exit_status": status})


class Findings:
    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self.step = 0
        """Optimiser steps that have been completed."""
        self.env_steps = 0
        """Calls of an environment's `step`, whatever its number of copies."""
        self.trained = False
        """Whether the gradients and weights of a real update have been checked."""
        self.doubts: dict[str, Doubt] = {}
        """Parts of the training that went unseen, so that the run cannot pass."""
        self.checked: set[str] = set()
        self.not_checked: dict[str, str] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._findings: dict[tuple[str, Any], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return in_order(list(self._findings.values()), self._ignored)

    def get(self, code: str, key: Any) -> Finding | None:
        return self._findings.get((code, key))

    def put(self, key: Any, finding: Finding) -> None:
        """Replaces the finding of that code and key: later steps can change a verdict."""
        known = self.get(finding.code, key)
        if known is None and sum(c == finding.code for c, _ in self._findings) >= MAX_PER_CODE:
            return
        finding.evidence.update(context_of(finding.where))
        self._findings[finding.code, key] = finding
        if known is None:
            self.on_change()

    def withdraw(self, code: str, key: Any) -> None:
        self._findings.pop((code, key), None)

    def guard(self, part: str) -> "Guard":
        return Guard(self, part)


class Guard:
    """A fault inside it becomes a warning, and training goes on."""

    def __init__(self, findings: Findings, part: str) -> None:
        self._findings, self._part = findings, part

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or os.environ.get(RAISE_VARIABLE):
            return False
        if self._findings.get("watch.fault", self._part) is None:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            message = f"The watcher failed while {self._part} ({cause}). Training went on."
            fix = "The script is not at fault, but that check may have missed something."
            evidence = {"traceback": "".join(traceback.format_exception(error))[-4000:]}
            self._findings.put(
                self._part, Finding("watch.fault", "warning", message, fix, evidence=evidence)
            )
        return True
