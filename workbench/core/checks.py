"""How a check is declared, and the registry of all declarations.

A check is declared once, beside the code that makes it. Its findings, `workbench explain` and the
reference in docs/findings.md all come from that declaration.
"""

import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from textwrap import dedent
from typing import Any, Literal

from workbench.core.findings import Finding, Severity, Where

_PACKAGE = Path(__file__).parents[1]
_NOWHERE = Where()

Evidence = dict[str, Any] | None
Part = Literal[
    "optimiser",  # Any optimiser steps.
    "transitions",  # A loss of reinforcement learning has rows that are no tokens.
    "bootstrap",  # A critic's target is a reward and a next value.
    "returns",  # A critic or a policy learns from sums over a rollout.
    "q-function",  # A critic values actions, so a target network is usual.
    "policy",
    "ratio",
    "memory",
]
"""What a watched script may be seen to have."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """A kind of fault that the workbench looks for. Assign it to a name at a module's top level.

    The longer texts may be indented with the source, as docstrings are.
    """

    code: str
    """`area.what`. Users' scripts test for it, so it keeps its meaning in every later release."""
    severities: tuple[Severity, ...]
    """Empty if it is never a finding, and only names work that a report may have left out."""
    commands: tuple[str, ...]
    """The commands whose reports can hold it."""
    summary: str
    """What is wrong, in one short sentence."""
    explanation: str
    """Markdown: why it matters, how it is judged, and which severity applies when."""
    bad: str
    """A few lines that get this code."""
    good: str
    """The same lines, mended."""
    language: Literal["python", "cuda", "sh", "text"] = "python"
    """Of both examples."""
    unchecked: str = ""
    """When a report lists it as not checked."""
    matters_with: Part | None = None
    """A watched script that has this part should hear if it was not checked. No other need to."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]+\.[a-z]+(-[a-z]+)*", self.code):
            raise ValueError(f"A code is spelt like `area.what-else`, not {self.code!r}.")

    @property
    def area(self) -> str:
        return self.code.partition(".")[0]

    def entry(self) -> str:
        """Its entry in the reference, as Markdown that also reads well in a terminal."""
        kinds = ", ".join(self.severities) or "none; it only names what was not checked"
        commands = ", ".join(f"`{command}`" for command in self.commands)
        parts = [
            f"### `{self.code}`",
            self.summary,
            f"Severity: {kinds}. Commands: {commands}.",
            dedent(self.explanation).strip(),
            self.unchecked and f"Not checked: {dedent(self.unchecked).strip()}",
            f"Bad:\n\n```{self.language}\n{dedent(self.bad).strip()}\n```",
            f"Good:\n\n```{self.language}\n{dedent(self.good).strip()}\n```",
        ]
        return "\n\n".join(part.strip() for part in parts if part)

    def finding(
        self,
        severity: Severity,
        message: str,
        fix: str = "",
        where: Where = _NOWHERE,
        evidence: Evidence = None,
    ) -> Finding:
        return Finding(self.code, severity, message, fix, where, evidence or {})

    def error(
        self, message: str, fix: str = "", where: Where = _NOWHERE, evidence: Evidence = None
    ) -> Finding:
        return self.finding("error", message, fix, where, evidence)

    def warning(
        self, message: str, fix: str = "", where: Where = _NOWHERE, evidence: Evidence = None
    ) -> Finding:
        return self.finding("warning", message, fix, where, evidence)

    def note(
        self, message: str, fix: str = "", where: Where = _NOWHERE, evidence: Evidence = None
    ) -> Finding:
        return self.finding("note", message, fix, where, evidence)


@cache
def declared_checks() -> dict[str, Check]:
    """Every check, by code and in order of code. This loads torch, so it is not for the server.

    Only the modules that use this one are imported, since others need optional packages.
    """
    checks: dict[str, Check] = {}
    for path in sorted(_PACKAGE.rglob("*.py")):
        if f"from {__name__} import" not in path.read_text(encoding="utf-8"):
            continue
        module = import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))
        for value in vars(module).values():
            if isinstance(value, Check) and checks.setdefault(value.code, value) is not value:
                raise ValueError(f"{value.code} is declared twice, the second time in {path}.")
    return dict(sorted(checks.items()))
