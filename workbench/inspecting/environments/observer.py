"""The checks made on everything that an environment returns, as it returns it."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.findings import Finding, Where
from workbench.formats.contents import words_of
from workbench.formats.stored import Array
from workbench.inspecting.environments.fields import MalformedError, fields, numbers, space_problem
from workbench.inspecting.environments.ranges import Ranges
from workbench.inspecting.environments.trace import Flags, Floats

_KEPT_CALLS = 3  # A pair of buffers that take turns is found too.


class Observer:
    def __init__(
        self, space: Any, leading: tuple[int, ...], declares_reuse: bool, has_agents: bool
    ) -> None:
        self._has_agents = has_agents
        self._space, self._leading, self._declares_reuse = space, leading, declares_reuse
        self._copies = leading[0] if leading else 1
        self._returned: deque[list[tuple[str, Any, bytes]]] = deque([[]], _KEPT_CALLS)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ranges: dict[str, Ranges | None] = {}
        self.findings: dict[tuple[str, str], Finding] = {}
        self.step = 0

    def component(self, number: int) -> str:
        for name, shape in self._shapes.items():
            if number < (size := int(np.prod(shape))):
                return name + (
                    str(list(map(int, np.unravel_index(number, shape)))) if shape else ""
                )
            number -= size
        return "obs"

    def observation(self, obs: Any, step: int | None, goes_on: Flags) -> Floats:
        """`step` is None for a reset. `goes_on` marks the copies that are in mid-episode."""
        rows = []
        for name, value, space in fields(obs, self._space):
            array = numbers(name, value)
            self._hold(name, value, array)
            self._judge(name, value, array, space, self._leading, step, goes_on)
            if array.size % self._copies:
                raise MalformedError(
                    f"{name} has shape {list(array.shape)}, for {self._copies} copies."
                )
            rows.append(array.reshape(self._copies, -1))
            first = self._shapes.setdefault(name, array.shape[len(self._leading) :])
            if rows[-1].shape[1] != np.prod(first):
                raise MalformedError(
                    f"{name} was {list(first)} for each copy, and is now {list(array.shape)}."
                )
        return np.concatenate([np.empty((self._copies, 0)), *rows], axis=1, dtype=np.float64)

    def final(self, obs: Any, ended: Flags | None) -> Floats:
        """Of one copy, or of the copies that ended, which may come with all the others."""
        rows, count = [], 1 if ended is None else int(ended.sum())
        for name, value, space in fields(obs, self._space):
            array, label = numbers(name, value), f"the final {name}"
            self._hold(label, value, array)
            if ended is not None and array.shape[:1] == ended.shape:
                array = array[ended]
            self._judge(label, value, array, space, () if ended is None else (count,), self.step)
            if array.size != count * np.prod(self._shapes[name]):
                raise MalformedError(f"{label} has shape {list(array.shape)}, unlike the others.")
            rows.append(array.reshape(count, -1))
        return np.concatenate([np.empty((count, 0)), *rows], axis=1, dtype=np.float64)

    def per_copy(self, name: str, value: Any) -> Floats:
        if isinstance(value, Mapping) and value and self._has_agents:
            return np.asarray(sum(self.per_copy(name, part) for part in value.values()))
        array = numbers(name, value)
        self._hold(name, value, array)
        if array.shape[: 1 if self._has_agents else None] != self._leading:
            message = f"{name} has shape {list(array.shape)}; expected {list(self._leading)}."
            if array.size % self._copies or not array.size:
                raise MalformedError(message)
            fix = "Return one number for each copy: another shape broadcasts silently in a loss."
            self._add(name, Finding("env.space", "warning", message, fix))
        self._nonfinite(name, array.reshape(self._copies, -1), self.step)
        # With a number for each agent, a copy has ended once all of them have.
        rows = array.reshape(self._copies, -1).astype(np.float64)
        return np.asarray(rows.sum(1) if name == "reward" else rows.min(1))

    def look_back(self, call: str) -> None:
        """Whether the call that has just returned changed what earlier ones gave out."""
        for name, value, content in (held for earlier in self._returned for held in earlier):
            kind = "obs" if "obs" in name else "other"
            if ("env.aliased", kind) in self.findings or numbers(name, value).tobytes() == content:
                continue
            serious = kind == "obs" and not self._declares_reuse
            declared = " It declares this, with copy=False." * self._declares_reuse
            finding = Finding(
                "env.aliased",
                "error" if serious else "warning",
                f"A later {call} overwrites {name} after it was returned, so a caller that keeps "
                f"it holds the wrong step.{declared}",
                "Copy it before you keep it."
                if declared
                else "Return a copy: .copy() or .clone().",
                Where(step=self.step),
                {"field": name},
            )
            self._add(kind, finding)
        self._returned.append([])

    def _hold(self, name: str, value: Any, array: Array) -> None:
        if not isinstance(value, int | float | np.generic):
            self._returned[-1].append((name, value, array.tobytes()))

    def _judge(
        self,
        name: str,
        value: Any,
        array: Array,
        space: Any,
        leading: Any,
        step: int | None,
        goes_on: Flags | None = None,
    ) -> None:
        subject = name.removeprefix("the final ")
        if ("env.space", subject) not in self.findings and (
            problem := space_problem(name, value, array, space, leading)
        ):
            message = f"{_when(step)}, {problem.message}"
            self._add(
                subject, replace(problem, message=message, where=replace(problem.where, step=step))
            )
        if array.size and not array.size % (copies := leading[0] if leading else 1):
            rows = array.reshape(copies, -1)
            if subject not in self._ranges:
                unbounded = isinstance(space, spaces.Box) and np.isposinf(space.high).any()
                self._ranges[subject] = Ranges(space.low, space.high) if unbounded else None
            ranges = self._ranges[subject]
            if ranges and rows.dtype.kind == "f" and rows.shape[1] == len(ranges.allowed):
                ranges.see(rows, step, goes_on)
                if ranges.first:  # These are judged once it is known what becomes of them.
                    rows = np.where((rows == np.inf) & ranges.allowed, 0, rows)
            self._nonfinite(name, rows, step)

    def all_findings(self) -> list[Finding]:
        """With a verdict on the infinities that the space allows, from what was seen so far."""
        found, notes = list(self.findings.values()), []
        blown_up = []
        for name, ranges in self._ranges.items():
            if not ranges or not ranges.first:
                continue
            sensors = ranges.sensors()
            if faults := [column for column in ranges.first if not sensors[column]]:
                step, copy = first = ranges.first[faults[0]]
                columns = [column for column in faults if ranges.first[column] == first][:20]
                blown_up.append(_nonfinite_finding(name, np.inf, step, copy, columns, len(sensors)))
            if readings := [column for column in ranges.first if sensors[column]]:
                notes.append(_sensor_note(name, readings, *ranges.first[readings[0]]))
        # What is not finite spreads, so only the first is told.
        values = [*blown_up, *(finding for finding in found if finding.code.startswith("value."))]
        earliest = sorted(values, key=lambda f: -1 if f.where.step is None else f.where.step)[:1]
        return [*(finding for finding in found if finding not in values), *earliest, *notes]

    def sensor_components(self) -> set[str]:
        """The components in which +∞ is a range sensor's reading."""
        names, offset = set(), 0
        for name, shape in self._shapes.items():
            if (ranges := self._ranges.get(name)) and ranges.first:
                sensors = ranges.sensors()
                names |= {self.component(offset + n) for n in ranges.first if sensors[n]}
            offset += int(np.prod(shape))
        return names

    def _nonfinite(self, name: str, rows: Array, step: int | None) -> None:
        if rows.dtype.kind != "f" or np.isfinite(rows).all():
            return
        bad = ~np.isfinite(rows)
        if "mask" in words_of(name):
            bad &= rows != -np.inf
        if not bad.any() or any(code.startswith("value.") for code, _ in self.findings):
            return
        copy = int(bad.any(1).argmax())
        columns = np.flatnonzero(bad[copy])[:20].tolist()
        value = rows[copy, columns[0]]
        self._add("", _nonfinite_finding(name, value, step, copy, columns, rows.shape[1]))

    def _add(self, subject: str, finding: Finding) -> None:
        self.findings.setdefault((finding.code, subject), finding)


def _nonfinite_finding(
    name: str, value: float, step: int | None, copy: int, columns: list[int], width: int
) -> Finding:
    place = f", in {_listed(columns)}" if width > 1 else ""
    return Finding(
        "value.nan" if np.isnan(value) else "value.inf",
        "error",
        f"{_when(step)}, {name} of copy {copy} is {value}{place}.",
        "Look for a division by 0, a root or logarithm of a negative number, or physics that "
        "blows up. The actions were valid.",
        Where(step=step, index=(copy, columns[0])),
        {"stage": "env", "field": name, "copy": copy, "columns": columns},
    )


def _sensor_note(name: str, columns: list[int], step: int | None, copy: int) -> Finding:
    shown = sorted(columns)[:20]
    return Finding(
        "value.inf",
        "note",
        f"{name} reads inf at times, in {_listed(shown)}. Its space allows that, and it behaves "
        "like a range sensor that hits nothing, though a division by 0 can look the same.",
        "Clip it before it reaches a network or a normaliser.",
        Where(step=step, index=(copy, columns[0])),
        {"stage": "env", "field": name, "copy": copy, "columns": shown},
    )


def _listed(columns: list[int]) -> str:
    return f"column{'s' * (len(columns) > 1)} {', '.join(map(str, columns))}"


def _when(step: int | None) -> str:
    return "After reset()" if step is None else f"At step {step:,}"
