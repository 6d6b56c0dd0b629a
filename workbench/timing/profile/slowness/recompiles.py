"""Notes each time that torch.compile compiles a function again, and torch's reason."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter
from types import CodeType, ModuleType
from typing import Any

from workbench.core.credentials import mask
from workbench.watching.backends.torch import private
from workbench.watching.patches import Patches
from workbench.watching.sites import Site, site_at, site_of

# Acting and learning need a form each, whatever the script does.
_GRADIENTS = re.compile(r"grad_mode|requires_grad mismatch|dispatch key set mismatch")
_SIZE_OR_NUMBER = re.compile(r"(size|stride) mismatch|== -?\d[\d.e+-]*$")
# One function may serve several networks.
_OTHER_NETWORK = re.compile(r"___check_(obj|type)_id\((L\[')?(self|fn)\b|_parameters|_modules")


@dataclass(eq=False)
class Recompile:
    """One compilation after a function's first."""

    caller: Site
    reason: str
    may_go_dynamic: bool
    is_refused: bool
    """Whether the function had reached dynamo's limit, and runs eagerly from now on."""
    seconds: float = 0.0

    @property
    def guard(self) -> str:
        """The reason without the values that it names."""
        return re.split(r"\. expected| == |, \d{6,}", self.reason)[0]


class Recompiles:
    """Hooks the function in which dynamo works out why its guards failed."""

    def __init__(
        self, patches: Patches, guard: Callable[[str], AbstractContextManager[object]]
    ) -> None:
        self._patches, self._guard = patches, guard
        self._by_code: defaultdict[CodeType, list[Recompile]] = defaultdict(list)
        self._latest: Recompile | None = None
        self._lack = ""
        patches.when_imported(private.DYNAMO_COMPILES, self._on_dynamo)

    def _on_dynamo(self, module: ModuleType) -> None:
        names = [name for name in private.RECOMPILE_REASONS if name in vars(module)]
        if names and private.COMPILE_FRAME in vars(module):
            self._patches.wrap(module, names[0], self._see_reasons)
            self._patches.wrap(module, private.COMPILE_FRAME, self._time)
        else:
            self._lack = "this torch does not tell why it compiles a function again"

    def _see_reasons(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        with self._guard("following recompilation"):
            limit, is_automatic = private.recompile_settings()
            # There is one for each earlier form.
            told = [_brief(each) for each in reasons] or ["torch gave none"]
            reason = next((each for each in told if not _GRADIENTS.search(each)), told[0])
            may_go_dynamic = is_automatic and bool(_SIZE_OR_NUMBER.search(reason))
            caller = site_of(sys._getframe())
            self._latest = Recompile(caller, reason, may_go_dynamic, len(reasons) >= limit)
            self._by_code[args[1].f_code].append(self._latest)
        return reasons

    def _time(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start, self._latest = perf_counter(), None
        try:
            return original(*args, **kwargs)
        finally:
            if self._latest:
                self._latest.seconds, self._latest = perf_counter() - start, None

    def result(self) -> dict[str, Any]:
        rows = (_row(code, each) for code, each in list(self._by_code.items()))
        return {"recompiles": [row for row in rows if row], "misses_recompiles": self._lack}


def _brief(reason: str) -> str:
    """Drops the number of the compilation, torch's comment and its stack trace."""
    return mask(re.sub(r"^\S+/\d+: |\s+# .*", "", reason.strip().partition("\n")[0]))[:300]


def _row(code: CodeType, recompiles: list[Recompile]) -> dict[str, Any] | None:
    """A size or a number is made dynamic once, and gets a form of its own for the value 1."""
    failures = Counter(each.guard for each in recompiles)
    switches = {r.guard: r for r in recompiles if r.may_go_dynamic and failures[r.guard] <= 2}
    needless = [
        each
        for each in recompiles
        if each.is_refused or not (_GRADIENTS.search(each.reason) or each in switches.values())
    ]
    if not needless:
        return None
    worst = max(reversed(needless), key=lambda each: failures[each.guard])
    function, caller = site_at(code.co_filename, code.co_firstlineno), Site(worst.caller.own)
    return (function if function.own or not caller.own else caller).describe() | {
        "function": code.co_name,
        "called_at": caller.describe(),
        "count": sum(not each.is_refused for each in needless),
        "reason": worst.reason,
        "repeats": 1 if _OTHER_NETWORK.search(worst.reason) else failures[worst.guard],
        "gave_up": any(each.is_refused for each in needless),
        "seconds": sum(each.seconds for each in needless),
    }
