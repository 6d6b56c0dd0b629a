"""The checks on everything that an environment returns, made as it returns it.

They find `env.space`, `env.aliased`, `env.mask`, `value.nan` and `value.inf`.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Severity, Where
from workbench.envs.checks import ALIASED, EMPTY_MASK, SPACE
from workbench.envs.foreign import ForeignEnv, Returned, numbers_in
from workbench.envs.masks import Flags, empty_heads
from workbench.envs.roles import head_sizes, parts_of
from workbench.envs.translations import ApiError
from workbench.formats.contents import words_of
from workbench.formats.stored import Array
from workbench.inspecting.environments.traces import Floats

_NONFINITE = (NAN.code, INF.code)
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_KEPT_CALLS = 3  # A pair of buffers that take turns is found too.

_FEWEST_RAYS = 3
# A reading above this is on its way to an overflow.
_HUGE, _HUGE_IN_HALF_PRECISION = 1e15, 3e4
# An infinity that lasts until the episode ends must follow readings below this.
_FARTHEST = 1e6


class Observer:
    """Judges everything that one environment returns, and turns its observations into rows."""

    def __init__(self, foreign: ForeignEnv) -> None:
        self._space, self._action_space = foreign.observation_space, foreign.action_space
        self._leading, self._num_envs = foreign.leading, foreign.num_envs
        self._declares_reuse, self._has_agents = foreign.declares_reuse, foreign.has_agents
        self._foreign = foreign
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
        """`step` is None for a reset. `goes_on` marks the environments in mid-episode."""
        rows = []
        for name, value, space in fields(obs, self._space):
            array = numbers(name, value)
            self._hold(name, value, array)
            self._judge(name, value, array, space, self._leading, step, goes_on)
            if array.size % self._num_envs:
                raise ApiError(
                    f"{name} has shape {list(array.shape)}, for {self._num_envs} environments."
                )
            rows.append(array.reshape(self._num_envs, -1))
            first = self._shapes.setdefault(name, array.shape[len(self._leading) :])
            if rows[-1].shape[1] != np.prod(first):
                raise ApiError(
                    f"{name} was {list(first)} for each environment, "
                    f"and is now {list(array.shape)}."
                )
        return np.concatenate([np.empty((self._num_envs, 0)), *rows], axis=1, dtype=np.float64)

    def final(self, obs: Any, ended: Flags | None) -> Floats:
        """Reads one final observation, or a batch of them, which may have rows that did not end."""
        rows, count = [], 1 if ended is None else int(ended.sum())
        for name, value, space in fields(obs, self._space):
            array, label = numbers(name, value), f"the final {name}"
            self._hold(label, value, array)
            if ended is not None and array.shape[:1] == ended.shape:
                array = array[ended]
            self._judge(label, value, array, space, () if ended is None else (count,), self.step)
            if array.size != count * np.prod(self._shapes[name]):
                raise ApiError(f"{label} has shape {list(array.shape)}, unlike the others.")
            rows.append(array.reshape(count, -1))
        return np.concatenate([np.empty((count, 0)), *rows], axis=1, dtype=np.float64)

    def reward_or_flag(self, returned: Returned) -> None:
        name, value, array = returned
        self._hold(name, value, array)
        if array.shape[: len(self._leading) if self._has_agents else None] != self._leading:
            message = f"{name} has shape {list(array.shape)}; expected {list(self._leading)}."
            fix = "Return one number per environment: another shape broadcasts silently in a loss."
            self._add(name, SPACE.warning(message, fix))
        self._nonfinite(name, array.reshape(self._num_envs, -1), self.step)

    def masks(self, masks: Flags | None, ended: Flags, step: int | None) -> None:
        """Looks for a head that allows nothing. Only an episode's last state may have one."""
        if masks is None:
            return
        if (empty := empty_heads(self._action_space, masks) & ~ended[:, None]).any():
            env, head = np.argwhere(empty)[0].tolist()
            finding = EMPTY_MASK.error(
                f"{_when(step)}, the mask of environment {env} forbids every action"
                f"{_head_names(self._action_space)[head]}, though its episode goes on.",
                "Always allow one action, such as doing nothing, or end the episode there. "
                "True means allowed.",
                Where(step=step, index=(env, head)),
            )
            self._add("", finding)

    def look_back(self, call: str) -> None:
        """Checks that the call that has just returned changed nothing that earlier ones gave."""
        for name, value, content in (held for earlier in self._returned for held in earlier):
            kind = "obs" if "obs" in name else "other"
            if (ALIASED.code, kind) in self.findings or numbers(name, value).tobytes() == content:
                continue
            serious = kind == "obs" and not self._declares_reuse
            declared = " It declares this, with copy=False." * self._declares_reuse
            if is_usual := kind in (convention := self._foreign.convention).reuses:
                declared = f" That is {convention.library}'s way."
            finding = ALIASED.finding(
                "note" if is_usual else "error" if serious else "warning",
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
        if (SPACE.code, subject) not in self.findings and (
            problem := space_problem(name, value, array, space, leading)
        ):
            message = f"{_when(step)}, {problem.message}"
            self._add(
                subject, replace(problem, message=message, where=replace(problem.where, step=step))
            )
        if array.size and not array.size % (num_envs := leading[0] if leading else 1):
            rows = array.reshape(num_envs, -1)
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
        """Returns its findings, with a verdict so far on the infinities that the space allows."""
        found, notes = list(self.findings.values()), []
        blown_up = []
        for name, ranges in self._ranges.items():
            if not ranges or not ranges.first:
                continue
            sensors = ranges.sensors()
            if faults := [column for column in ranges.first if not sensors[column]]:
                step, env = first = ranges.first[faults[0]]
                columns = [column for column in faults if ranges.first[column] == first][:20]
                blown_up.append(_nonfinite_finding(name, np.inf, step, env, columns, len(sensors)))
            if readings := [column for column in ranges.first if sensors[column]]:
                notes.append(_sensor_note(name, readings, *ranges.first[readings[0]]))
        # What is not finite spreads, so only the first is told.
        values = [*blown_up, *(finding for finding in found if finding.code in _NONFINITE)]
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
        if not bad.any() or any(code in _NONFINITE for code, _ in self.findings):
            return
        env = int(bad.any(1).argmax())
        columns = np.flatnonzero(bad[env])[:20].tolist()
        value = rows[env, columns[0]]
        self._add("", _nonfinite_finding(name, value, step, env, columns, rows.shape[1]))

    def _add(self, subject: str, finding: Finding) -> None:
        self.findings.setdefault((finding.code, subject), finding)


def _nonfinite_finding(
    name: str, value: float, step: int | None, env: int, columns: list[int], width: int
) -> Finding:
    place = f", in {_listed(columns)}" if width > 1 else ""
    return (NAN if np.isnan(value) else INF).error(
        f"{_when(step)}, {name} of environment {env} is {value}{place}.",
        "Look for a division by 0, a root or logarithm of a negative number, or physics that "
        "blows up. The actions were valid.",
        Where(step=step, index=(env, columns[0])),
        {"stage": "env", "field": name, "copy": env, "columns": columns},
    )


def _sensor_note(name: str, columns: list[int], step: int | None, env: int) -> Finding:
    shown = sorted(columns)[:20]
    return INF.note(
        f"{name} reads inf at times, in {_listed(shown)}. Its space allows that, and it behaves "
        "like a range sensor that hits nothing, though a division by 0 can look the same.",
        "Clip it before it reaches a network or a normaliser.",
        Where(step=step, index=(env, columns[0])),
        {"stage": "env", "field": name, "copy": env, "columns": shown},
    )


def _head_names(space: Any, name: str = "") -> list[str]:
    """For each head of an action space, the words that tell it from the others."""
    if parts := parts_of(space):
        return [n for key, part in parts.items() for n in _head_names(part, f" of {key}{name}")]
    count = len(head_sizes(space))
    return [name + f" in head {head}" * (count > 1) for head in range(count)]


def _listed(columns: list[int]) -> str:
    return f"column{'s' * (len(columns) > 1)} {', '.join(map(str, columns))}"


def _when(step: int | None) -> str:
    return "After reset()" if step is None else f"At step {step:,}"


def fields(value: Any, space: Any, name: str = "obs") -> Iterator[tuple[str, Any, Any]]:
    """Yields each array's name, value and space. Without a space, it follows the value's form."""
    if isinstance(space, spaces.Dict) or (space is None and isinstance(value, Mapping)):
        if not hasattr(value, "keys") or (space is not None and set(value.keys()) != set(space)):
            has = (
                f"has the keys {list(value.keys())}"
                if hasattr(value, "keys")
                else "is no dictionary"
            )
            raise ApiError(f"{name} {has}, but its space has the keys {list(space or ())}.")
        for key in space or value:
            yield from fields(value[key], space and space[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise ApiError(f"{name} is not a tuple of {len(space)}, as its space is.")
        for number, part in enumerate(space):
            yield from fields(value[number], part, f"{name}[{number}]")
    elif space is None or isinstance(space, _ARRAY_SPACES):
        yield name, value, space


def numbers(name: str, value: Any) -> Array:
    if (array := numbers_in(value)) is None:
        raise ApiError(f"{name} is a {type(value).__name__}, not an array of numbers.")
    return array


def space_problem(
    name: str, value: Any, array: Array, space: Any, leading: tuple[int, ...]
) -> Finding | None:
    if space is None:
        return None

    def problem(words: str, fix: str, index: Any = None, severity: Severity = "error") -> Finding:
        return SPACE.finding(severity, f"{name} {words}.", fix, Where(index=index), {"field": name})

    if array.shape != (expected := leading + space.shape):
        fix = "Return that shape, or declare the one that is returned."
        return problem(f"has shape {list(array.shape)}, but its space says {list(expected)}", fix)
    is_box = isinstance(space, spaces.Box)
    if is_box and hasattr(value, "dtype"):
        fits = np.can_cast(array.dtype, space.dtype)
    else:
        fits = array.dtype.kind != "f" or space.dtype.kind == "f"
    if not fits:
        fix = f"Convert it to {space.dtype}, or declare the space with dtype={array.dtype}."
        return problem(f"is {array.dtype}, but its space says {space.dtype}", fix)
    if is_box:
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low = space.start
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    # An infinity has a finding of its own; a last digit out of bounds is rounding.
    outside = ((array < low) | (array > high)) & np.isfinite(array)
    if (
        outside.any()
        and (outside := outside & ~np.isclose(array, np.clip(array, low, high), 1e-6, 0)).any()
    ):
        index = tuple(np.argwhere(outside)[0].tolist())
        ends = [np.broadcast_to(bound, array.shape)[index] for bound in (low, high)]
        bounds = f"outside its space's {ends[0]:g} to {ends[1]:g}"
        words = f"is {array[index]:.6g} at {list(index)}, {bounds}"
        return problem(words, "Clip the observation, or widen the bounds.", index)
    return None


class Ranges:
    """Tells a range sensor, which reads +∞ when it hits nothing, from a value that has blown up.

    A sensor's infinity comes and goes: it gives way to a finite reading within an episode, or a
    sound state starts with it. Its finite readings are moderate, and not negative unless the space
    has a lower bound. In a fan of rays, one that was seldom infinite is judged by its neighbours.

    A sensor may also leave its range for the rest of each episode. That is weaker evidence, so it
    must have a lower bound, and readings that vary and stay far from an overflow.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.allowed: Flags = np.isposinf(high).ravel()
        self._bounded = np.isfinite(low).ravel()
        self._limit = _HUGE_IN_HALF_PRECISION if high.dtype == np.float16 else _HUGE
        self._lowest, self._highest = np.zeros((2, high.size))
        self._nearest = np.full(high.size, np.inf)
        self._comes_and_goes, self._ends_with_episode = np.zeros((2, high.size), bool)
        self._last: Flags | None = None
        self.first: dict[int, tuple[int | None, int]] = {}
        """By component: the step and the environment of its first infinity."""

    def see(self, rows: Floats, step: int | None, goes_on: Flags | None) -> None:
        """Takes the next rows of one array of the observation. `step` is None for a reset.

        `goes_on` marks the environments whose last observation was of the same episode. It is None
        for final observations, which are out of turn.
        """
        infinite = (rows == np.inf) & self.allowed
        finite = np.where(np.isfinite(rows), rows, 0) if not np.isfinite(rows).all() else rows
        np.minimum(self._lowest, finite.min(0), out=self._lowest)
        np.maximum(self._highest, finite.max(0), out=self._highest)
        np.fmin(self._nearest, rows.min(0), out=self._nearest)
        for column in np.flatnonzero(infinite.any(0)).tolist():
            if column not in self.first:
                self.first[column] = step, int(infinite[:, column].argmax())
        if goes_on is None:
            if self._last is not None:  # It holds the starts of the next episodes.
                self._ends_with_episode |= infinite.any(0) & ~self._last.all(0)
            return
        last = np.zeros_like(infinite) if self._last is None else self._last
        if self.first and last.shape == infinite.shape:
            recovered = last & np.isfinite(rows)
            starts = infinite & ~last if step is None else False
            self._comes_and_goes |= ((recovered & goes_on[:, None]) | starts).any(0)
            self._ends_with_episode |= recovered.any(0)
        self._last = infinite

    def sensors(self) -> Flags:
        """The components whose infinities are readings."""
        plausible = (self._bounded | (self._lowest >= 0)) & (self._highest < self._limit)
        plausible &= self.allowed
        measures = self._bounded & (self._nearest < self._highest) & (self._highest < _FARTHEST)
        proven = plausible & (self._comes_and_goes | (measures & self._ends_with_episode))
        beside = np.convolve(proven, np.ones(3))[1:-1] > 0
        return np.asarray(proven | (plausible & beside & (proven.sum() >= _FEWEST_RAYS)))
