"""Says where in an environment, and in which copies and columns, a value stopped being finite."""

from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from workbench.core.frames import AUTHORS, Author
from workbench.watching.arrays import as_numpy, offending
from workbench.watching.births import MAX_INDICES, Account, Birth, Kind, Trail
from workbench.watching.envs.lines import LineTracer
from workbench.watching.ledger import Ledger
from workbench.watching.numpy_warnings import NumpyWarnings
from workbench.watching.sites import Site, here, site_at

_FIX = (
    "Mend the computation, or end and reset the copies whose state is no longer finite. "
    "Clipping does not remove a NaN."
)


class Spoilt(NamedTuple):
    """The innermost environment or wrapper that returned a non-finite value."""

    layer: str
    birth: Birth


class EnvBlame:
    def __init__(self, ledger: Ledger, lines: LineTracer, warnings: NumpyWarnings) -> None:
        self._ledger, self._lines, self._warnings = ledger, lines, warnings

    def action(self, action: Any, kind: Kind) -> Birth:
        why = "An action passed to the environment is not finite."
        account = Account(why, "", {})
        return self._warnings.recent(kind) or Birth(
            "forward", kind, self._ledger.step, here(), None, lambda: account, located=False
        )

    def layer(self, env: Any, method: Any, kind: Kind, traced: bool, warned: bool) -> Spoilt:
        name, step = type(env).__name__, self._ledger.step
        spoiled = self._lines.culprit(kind) if traced else None
        warning = self._warnings.recent(kind) if warned else None
        if warning and (warning.site.own or not spoiled) and not warning.site.library:
            return Spoilt(name, warning)
        if spoiled:
            account = Account(f"This line leaves {spoiled.name} non-finite.", "", {})
            return Spoilt(name, Birth("env", kind, step, spoiled.site, None, lambda: account))
        if warning:
            return Spoilt(name, warning)
        elsewhere = any(hasattr(env, part) for part in ("processes", "remotes"))
        why = "Its copies run in other processes: step them in this one to see the line."
        account = Account(why if elsewhere else "", "", {})
        site = own_method(env, method) or here()
        return Spoilt(name, Birth("env", kind, step, site, None, lambda: account, elsewhere))

    def trail(
        self,
        spoilt: Spoilt,
        traced: Trail | None,
        name: str,
        array: Any,
        batched: bool,
        steps: bool,
        counted: bool,
    ) -> Trail:
        """`traced` is what the tape knows; `counted`, whether this step is in the ledger yet."""
        trail = traced if traced and traced.birth.located else Trail(spoilt.birth)
        birth = trail.birth
        env_step = self._ledger.env_steps + (steps and not counted)
        values = as_numpy(array).copy()

        def account() -> Account:
            inner, found = birth.account(), offending(values)
            places = _copies_and_columns(values, batched)
            listed = [f"{label} {_listed(places[label])}" for label in places if places[label]]
            when = f"At step {env_step:,}" if steps else f"On the reset after step {env_step:,}"
            why = f"{when}, {spoilt.layer} returned it in the {name}"
            why += f" ({'; '.join(listed)})." if listed else "."
            evidence = inner.evidence | found | places
            evidence |= {"env_step": env_step, "environment": spoilt.layer, "field": name}
            return Account(f"{inner.why} {why}".strip(), inner.fix or _FIX, evidence)

        return Trail(replace(birth, stage="env", account=account, intended=False), trail.hops)


def _copies_and_columns(values: Any, batched: bool) -> dict[str, list[int]]:
    import numpy as np

    bad = ~np.isfinite(values)
    batched = batched and bad.ndim > 0
    copies: Any = np.flatnonzero(bad.reshape(len(bad), -1).any(1)) if batched else []
    columns: Any = (
        np.flatnonzero(bad.reshape(-1, bad.shape[-1]).any(0)) if bad.ndim > batched else []
    )
    return {
        "copies": [int(copy) for copy in copies[:MAX_INDICES]],
        "columns": [int(column) for column in columns[:MAX_INDICES]],
    }


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) + (", …" if len(numbers) == MAX_INDICES else "")


def own_method(env: Any, method: Any) -> Site | None:
    """A library's wrapper calls the user's method, or a function that they gave it."""
    found = [method]
    for owner in type(env).__mro__:
        found += [value for name, value in vars(owner).items() if not name.startswith("_")]
    for function in (*found, *getattr(env, "__dict__", {}).values()):
        code = function.__code__ if isinstance(function, FunctionType) else None
        if code and AUTHORS[code.co_filename] is Author.USER:
            return site_at(code.co_filename, code.co_firstlineno)
    return None
