"""What a rule is, and how the files in `rules` are found. Adding a rule is adding a file there."""

import functools
import re
from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.context import Context
from workbench.watching.sites import Site

_FOLDER = Path(__file__).with_name("rules")
_NEEDS_TORCH = re.compile(r"^(import|from) \S*\b(torch|numpy|watching\.learning)\b", re.MULTILINE)


class Rule:
    """Listens to a watched script's events, and reports one family of faults.

    Mark its methods with `events.on`. Call `mark_checked` once it has seen enough that it could
    have fired; until then, the report lists its checks as not checked.
    """

    checks: ClassVar[tuple[Check, ...]] = ()
    """Those that it can report."""
    unchecked: ClassVar[str] = ""
    """Why they were not checked, if the `unchecked` of their declarations does not say it."""

    def __init__(self, context: Context) -> None:
        self.clock, self.findings, self.emit = context.clock, context.findings, context.events.emit
        self.understanding = context.understanding
        self.attention, self.deferred = context.attention, context.deferred
        self.setup()

    def setup(self) -> None:
        """Makes the rule's own state, once for each run."""

    def mark_checked(self, *some: Check) -> None:
        """Marks all its checks, unless given some."""
        self.findings.checked.update(check.code for check in some or self.checks)

    def report(
        self,
        check: Check,
        severity: Severity,
        message: str,
        fix: str,
        site: Site,
        evidence: dict[str, Any] | None = None,
        key: Any = None,
        step: int | None = None,
        explains: Collection[Check] = (),
    ) -> None:
        """Reports a finding at that line, and at the present optimiser step unless given `step`.

        It replaces an earlier one of the same check and `key`. Findings of the checks that it
        `explains` are its consequences, and are listed inside it.
        """
        where = site.where(self.clock.step if step is None else step)
        evidence = (evidence or {}) | site.describe()
        self.findings.put(key, check.finding(severity, message, fix, where, evidence), explains)


@functools.cache
def _needs_torch(path: Path) -> bool:
    return bool(_NEEDS_TORCH.search(path.read_text(encoding="utf-8")))


def find_rules(need_torch: bool) -> Iterator[type[Rule]]:
    """Imports either the rules whose files need torch or NumPy at the top, or all the others.

    The watcher must load neither before the script does, which may first set variables that they
    read. So the former wait until the script has imported torch.
    """
    for path in sorted(_FOLDER.rglob("*.py")):
        if _needs_torch(path) == need_torch:
            parts = path.relative_to(_FOLDER.parent).with_suffix("").parts
            module = import_module(".".join([__package__, *parts]).removesuffix(".__init__"))
            for value in vars(module).values():
                own = isinstance(value, type) and value.__module__ == module.__name__
                if own and issubclass(value, Rule):
                    yield value
