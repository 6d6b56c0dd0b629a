"""Steps through the user's environment code, to see on which line a value stops being finite."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from workbench.core.frames import AUTHORS, Author
from workbench.watching.arrays import nonfinite
from workbench.watching.births import Kind
from workbench.watching.ledger import Ledger
from workbench.watching.sites import Line, Site

OPENING_EVENTS = 60_000
# After so many calls in a row in libraries, there is evidently none of the user's code to follow.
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
    def __init__(self, ledger: Ledger) -> None:
        self.events_left: float = OPENING_EVENTS
        self._library_calls = 0
        self.spoiled: list[Spoiled] = []
        """In this step, in order; only what outlived the function that spoiled it."""
        self._guard = ledger.guard("following an environment's lines")
        self._attributes: dict[tuple[int, str], Spoiled] = {}

    def start(self) -> bool:
        """Gives way to a debugger or to coverage, since a thread has only one tracer."""
        self.spoiled = []
        if sys.gettrace() is not None:
            return False
        sys.settrace(self._call)
        return True

    def stop(self) -> None:
        if sys.gettrace() == self._call:
            sys.settrace(None)

    def culprit(self, kind: Kind) -> Spoiled | None:
        """State that an earlier step spoiled comes first: it may only now have shown."""
        candidates = [*self._attributes.values(), *self.spoiled]
        earlier = [found for found in candidates if found not in self.spoiled]
        if kind == "inf":  # Bounds and sentinels are often infinite on purpose, and come first.
            return next(reversed([found for found in candidates if found.kind == "inf"]), None)
        return next((found for found in (*earlier, *self.spoiled) if found.kind == "nan"), None)

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if AUTHORS[frame.f_code.co_filename] is not Author.USER:
            self._library_calls += 1
            self.events_left = (
                self.events_left - _LIBRARY_CALL if self._library_calls < LIBRARY_CALLS else 0
            )
            return None
        self._library_calls = 0
        line, mine = frame.f_lineno, list[Spoiled]()
        with self._guard:
            before = _nonfinite_variables(frame)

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
