"""Writes docs/findings.md from the checks' declarations. `make reference` runs it."""

from itertools import groupby
from pathlib import Path

from workbench.core.checks import Check, declared_checks

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"

_INTRODUCTION = """\
<!-- Written by `make reference` from the Check declarations in the source. Edit those. -->

# Finding codes

A code is `area.what`, and keeps its meaning in every later release. `workbench explain CODE` prints
its entry. An **error** makes the verdict `fail` and the exit status 1; a **warning** and a **note**
do not. A code without a severity is never a finding: it names, in a report's `checked` or
`not_checked`, a part of the work that may have been left out.

The Python functions give the codes of their commands. `workbench.check_rollout` gives `rollout.*`,
and `workbench.SAC` those of [its inputs](training.md#what-is-checked).

| Code | Severity | Meaning | Commands |
|---|---|---|---|"""


def _row(check: Check) -> str:
    link = f"[`{check.code}`](#{check.code.replace('.', '')})"
    severities = ", ".join(check.severities).capitalize() or "Not checked"
    commands = ", ".join(f"`{command}`" for command in check.commands)
    return f"| {link} | {severities} | {check.summary} | {commands} |"


def reference() -> str:
    checks = declared_checks().values()
    parts = ["\n".join([_INTRODUCTION, *map(_row, checks)])]
    for area, its_checks in groupby(checks, lambda check: check.area):
        parts += [f"## {area}", *(check.entry() for check in its_checks)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
