"""Finds where in an environment a value stopped being finite: the layer, line, row and column."""

import sys
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.envs.conventions import attribute
from workbench.watching.arrays import as_numpy, nonfinite, offending
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Clock
from workbench.watching.findings import Findings
from workbench.watching.origins import MAX_INDICES, Explanation, Kind, Origin, Taint
from workbench.watching.sites import Line, Site, site_at

OPENING_EVENTS = 60_000
# After so many calls, all in libraries, there is evidently none of the user's code to follow.
LIBRARY_CALLS = 3000
_LIBRARY_CALL = 0.05  # its cost, against that of one of the user's lines
_MAX_ELEMENTS = 100_000
_MAX_REMEMBERED = 1000


class Spoiled(NamedTuple):
    """A variable, and the line that left it non-finite."""

    site: Site
    name: str
    kind: Kind


class LineTracer:
    """Steps through the user's environment code, to see which line spoils a variable."""

    def __init__(self, findings: Findings) -> None:
        self.events_left: float = OPENING_EVENTS
        self._library_calls, self._has_met_user = 0, False
        self.spoiled: list[Spoiled] = []
        """In this step, in order; only what outlived the function that spoiled it."""
        self.inherits = False
        """Whether this step met an attribute that an unseen line had left NaN."""
        self._guard = findings.guard("following an environment's lines")
        self._attributes: dict[tuple[int, str], Spoiled] = {}

    def start(self) -> bool:
        """Gives way to a debugger or to coverage, since a thread has only one tracer."""
        self.spoiled, self.inherits = [], False
        if sys.gettrace() is not None:
            return False
        sys.settrace(self._call)
        return True

    def stop(self) -> None:
        if sys.gettrace() == self._call:
            sys.settrace(None)
        if self._library_calls >= LIBRARY_CALLS and not self._has_met_user:
            self.events_left = 0

    def culprit(self, kind: Kind) -> Spoiled | None:
        """State that an earlier step spoiled comes first: it may only now have shown."""
        candidates = [*self._attributes.values(), *self.spoiled]
        earlier = [found for found in candidates if found not in self.spoiled]
        if kind == "inf":  # Bounds and placeholders are often infinite on purpose, and come first.
            return next(reversed([found for found in candidates if found.kind == "inf"]), None)
        return next((found for found in (*earlier, *self.spoiled) if found.kind == "nan"), None)

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if FRAME_KINDS[frame.f_code.co_filename] is not FrameKind.USER:
            self._library_calls += 1
            self.events_left -= _LIBRARY_CALL
            return None
        self._has_met_user = True
        line, mine = frame.f_lineno, list[Spoiled]()
        with self._guard:
            before = _nonfinite_variables(frame)
            owner = id(frame.f_locals.get("self"))
            held = [name for name in before if name.startswith("self.") and before[name] == "nan"]
            self.inherits |= any((owner, name) not in self._attributes for name in held)

        def on_line(frame: FrameType, event: str, result: Any) -> Any:
            nonlocal line, before
            self.events_left -= 1
            with self._guard:
                now = _nonfinite_variables(frame)
                returned = _small_nonfinite(result) if event == "return" else None
                if returned and returned not in now.values():
                    now["the result"] = returned
                if now or before:
                    site = Site(Line(frame.f_code.co_filename, line))
                    self._note(frame, site, before, now, mine)
                line, before = frame.f_lineno, now
            return on_line

        return on_line

    def _note(
        self,
        frame: FrameType,
        site: Site,
        before: dict[str, Kind],
        now: dict[str, Kind],
        mine: list[Spoiled],
    ) -> None:
        owner = id(frame.f_locals.get("self"))
        for name, kind in now.items():
            known = self._attributes.get((owner, name))
            if before.get(name) != kind and not (known and known.kind == kind):
                mine.append(Spoiled(site, name, kind))
                self.spoiled.append(mine[-1])
                if name.startswith("self.") and len(self._attributes) < _MAX_REMEMBERED:
                    self._attributes[owner, name] = mine[-1]
        for name in before.keys() - now.keys():
            self._attributes.pop((owner, name), None)
        if not now:  # Whatever this function spoiled, it has mended.
            self.spoiled = [found for found in self.spoiled if found not in mine]


def _nonfinite_variables(frame: FrameType) -> dict[str, Kind]:
    variables = frame.f_locals
    found = {name: kind for name, value in variables.items() if (kind := _small_nonfinite(value))}
    for name, value in getattr(variables.get("self"), "__dict__", {}).items():
        if kind := _small_nonfinite(value):
            found[f"self.{name}"] = kind
    return found


def _small_nonfinite(value: Any, depth: int = 2) -> Kind | None:
    """Tensors are left to the tape, which needs no wait for a GPU."""
    kind = type(value)
    if kind in (tuple, list, dict) and depth and len(value) <= 64:
        items = value.values() if kind is dict else value
        kinds = {_small_nonfinite(item, depth - 1) for item in items}
        return "nan" if "nan" in kinds else "inf" if "inf" in kinds else None
    from_numpy = kind.__module__ == "numpy" and isinstance(getattr(value, "size", None), int)
    if kind is float or (from_numpy and value.size <= _MAX_ELEMENTS):
        return nonfinite(value)
    return None


_AXES = {"copies": "environments", "columns": "columns"}
"""Keys of the evidence, and the words for them."""
_FIX = (
    "Mend the computation, or end and reset the environments whose state is no longer finite. "
    "Clipping does not remove a NaN."
)


class SpoiledLayer(NamedTuple):
    """The innermost environment or wrapper that returned a non-finite value."""

    layer: str
    origin: Origin


class EnvOrigins:
    """Makes the origin of a non-finite action, observation or reward, from the best evidence."""

    def __init__(self, clock: Clock, lines: LineTracer, warnings: NumpyWarnings) -> None:
        self._clock, self._lines, self._warnings = clock, lines, warnings
        self._has_missed_one = False

    def action(self, kind: Kind, site: Site) -> Origin:
        why = "An action passed to the environment is not finite."
        explanation = Explanation(why, "", {})
        return self._warnings.recent(kind) or Origin(
            "forward", kind, self._clock.step, site, None, lambda: explanation, located=False
        )

    def layer(
        self, env: Any, method: Any, kind: Kind, traced: bool, warned: bool, called_at: Site
    ) -> SpoiledLayer:
        name, step = type(env).__name__, self._clock.step
        self._has_missed_one |= not traced
        # Once a NaN has got into the state unseen, the lines of later steps only pass it on.
        is_passed_on = self._has_missed_one and self._lines.inherits
        spoiled = self._lines.culprit(kind) if traced and not is_passed_on else None
        warning = self._warnings.recent(kind) if warned else None
        if warning and (warning.site.own or not spoiled) and not warning.site.library:
            return SpoiledLayer(name, warning)
        if spoiled:
            explanation = Explanation(f"This line leaves {spoiled.name} non-finite.", "", {})
            return SpoiledLayer(
                name, Origin("env", kind, step, spoiled.site, None, lambda: explanation)
            )
        if warning:
            return SpoiledLayer(name, warning)
        elsewhere = any(
            attribute(env, part) for part in ("processes", "remotes", "parent_channels")
        )
        why = "Its environments run in other processes."
        explanation = Explanation(why if elsewhere else "", "", {})
        site = own_method(env, method) or called_at
        return SpoiledLayer(
            name, Origin("env", kind, step, site, None, lambda: explanation, elsewhere)
        )

    def taint(
        self,
        spoiled_layer: SpoiledLayer,
        traced: Taint | None,
        name: str,
        array: Any,
        batched: bool,
        rows: Any,
        env_step: int,
        steps: bool,
    ) -> Taint:
        """`traced` is what the tape knows. Unless it `steps`, a reset after `env_step` returned it.

        `rows` has the number of each row's environment, if a pool returned only some.
        """
        if traced and spoiled_layer.origin.located and traced.origin.op == "tensor":
            traced = None  # The tape saw only where NumPy's data became a tensor.
        taint = traced if traced and traced.origin.located else Taint(spoiled_layer.origin)
        origin = taint.origin
        values, numbers = as_numpy(array).copy(), None if rows is None else as_numpy(rows).tolist()

        def explain() -> Explanation:
            inner, found = origin.explain(), offending(values)
            places = _rows_and_columns(values, batched)
            places["copies"] = [numbers[row] if numbers else row for row in places["copies"]]
            listed = [f"{_AXES[key]} {_listed(places[key])}" for key in places if places[key]]
            when = f"At step {env_step:,}" if steps else f"On the reset after step {env_step:,}"
            why = f"{when}, {spoiled_layer.layer} returned it in the {name}"
            why += f" ({'; '.join(listed)})." if listed else "."
            evidence = inner.evidence | found | places
            evidence |= {"env_step": env_step, "environment": spoiled_layer.layer, "field": name}
            return Explanation(f"{inner.why} {why}".strip(), inner.fix or _FIX, evidence)

        return Taint(replace(origin, stage="env", explain=explain, intended=False), taint.hops)


def _rows_and_columns(values: Any, batched: bool) -> dict[str, list[int]]:
    import numpy as np

    bad = ~np.isfinite(values)
    batched = batched and bad.ndim > 0
    rows: Any = np.flatnonzero(bad.reshape(len(bad), -1).any(1)) if batched else []
    columns: Any = (
        np.flatnonzero(bad.reshape(-1, bad.shape[-1]).any(0)) if bad.ndim > batched else []
    )
    return {
        "copies": [int(row) for row in rows[:MAX_INDICES]],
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
        if code and FRAME_KINDS[code.co_filename] is FrameKind.USER:
            return site_at(code.co_filename, code.co_firstlineno)
    return None
