"""NumPy's own arithmetic is not traced, but its warnings give the line that made a NaN."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from workbench.watching.context import Context
from workbench.watching.origins import Explanation, Kind, Origin
from workbench.watching.sites import here

_ARITHMETIC = re.compile(r"(invalid value|divide by zero|overflow) encountered in (.*)")
_FIXES = {
    "invalid value": "Guard the inputs: 0/0, ∞−∞, and a root or logarithm below 0 give NaN.",
    "divide by zero": "Keep the divisor, or the logarithm's argument, away from 0.",
    "overflow": "Bound the values that go in.",
}


class NumpyWarnings:
    """Remembers the latest warning about a NaN, and about an infinity, as a possible origin."""

    def __init__(self, context: Context) -> None:
        self._findings, self._clock = context.findings, context.clock
        self._heard: dict[Kind, Origin] = {}
        self.count = 0
        if hasattr(warnings, "_showwarnmsg"):  # The one hook that logging and pytest leave alone.
            context.patches.wrap(warnings, "_showwarnmsg", self._show)

    def recent(self, kind: Kind) -> Origin | None:
        """An infinity often turns into NaN later, unannounced."""
        heard = filter(None, (self._heard.get(kind), self._heard.get("inf")))
        return next((b for b in heard if b.step >= self._clock.oldest_recent_step), None)

    def _show(self, original: Callable[[Any], None], warning: Any) -> None:
        original(warning)
        with self._findings.guard("reading NumPy's warnings"):
            found = _ARITHMETIC.match(str(warning.message))
            if found and warning.category is RuntimeWarning:
                kind: Kind = "nan" if found[1] == "invalid value" else "inf"
                explanation = Explanation(f"NumPy warned: {found[0]}.", _FIXES[found[1]], {})
                op = f"NumPy's {found[2]}"
                step = self._clock.step
                self._heard[kind] = Origin("forward", kind, step, here(), op, lambda: explanation)
                self.count += 1
