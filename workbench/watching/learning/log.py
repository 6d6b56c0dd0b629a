"""The log of what really happened in the environments, in which a training row can be found."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.envs.conventions import convention_of
from workbench.watching.arrays import leaves, on_gpu
from workbench.watching.deferred import MOST_WAITING
from workbench.watching.events import EnvStep, Share
from workbench.watching.learning.calls import Call, Stack
from workbench.watching.learning.keys import UNKNOWN, Keys, equal_pairs
from workbench.watching.learning.steps import (
    ACTION_NUMBERS,
    ANSWERS,
    SHOWN_NUMBERS,
    Chunk,
    End,
    Step,
    after_reset,
    answers_in,
    convert,
    copy_step,
    count_of,
)

Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

KEPT_TRANSITIONS = 400_000
"""Past this many, the oldest quarter goes."""
_MOST_SIGHTINGS = 4 * KEPT_TRANSITIONS
_PENDING_BYTES, _PENDING_GPU_BYTES = 16_000_000, 256_000_000
_PENDING_STEPS = 256
_MOST_PAIRS = 1_000_000
_MOST_STREAMS = 1024
_MOST_FORMS = 4096
# Observations repeat unless this share of the latest so many differ.
_DISTINCT, _COMPARED = 0.98, 20_000

_TRANSITION = np.dtype(
    [
        *((name, np.int32) for name in ("stream", "env", "time", "update")),
        # The same environment's steps before and after, as distances in the log; 0 if none.
        *(("back", np.int32), ("on", np.int32)),
        *(("reward", np.float32), ("end", np.int8)),
        ("continues", bool),  # It starts from what the step before returned, with no reset between.
        ("acted", bool),  # A network was given its observation, just as it was.
        ("has_final", bool),
        ("action", np.float32, ACTION_NUMBERS),
        ("shown", np.float32, SHOWN_NUMBERS),
        ("answers", np.float32, ANSWERS),
    ]
)


class _Role(IntEnum):
    STATE = 0
    RETURNED = 1
    FINAL = 2


@dataclass(eq=False)
class Stream:
    """One environment object, which may step many environments at once."""

    number: int
    count: int
    step_bytes: int
    declares_next_step: bool
    bounds: tuple[float, float] | None
    """Of the first number of its action space, if that is a box."""
    overwrites: bool = False
    """Whether it returns its observations in the same memory each time."""
    is_on_gpu: bool = False
    parts: int = 1
    time: int = 0
    pending: list[Step] = field(default_factory=list)
    is_readable: bool = True
    latest: Step | None = None
    last: Chunk | None = None
    last_at: int = -1
    """The position of its latest step's first transition, counted from the run's start."""
    after_end: int = 0
    paid_after_end: int = 0
    second_after_end: int = 0
    unpaid_second: int = 0

    @property
    def resets_in_next_step(self) -> bool:
        """Whether the step after an end only resets, as in Gymnasium 1.x's vectors.

        Such a step is never paid. Where rewards are sparse, no early step is, so unless the
        environment declares it, the step after that one must be paid as a rule.
        """
        unpaid = (self.unpaid_second + 1) / (self.second_after_end + 1)
        by_chance = unpaid**self.after_end if unpaid < 0.5 else 1.0
        return not self.paid_after_end and (self.declares_next_step or by_chance < 1e-4)


class _Table:
    """An array that grows at its end."""

    def __init__(self, dtype: Any) -> None:
        self._room = np.zeros(0, dtype)
        self.rows = self._room

    def extend(self, more: NDArray[Any]) -> None:
        size = len(self.rows) + len(more)
        if size > len(self._room):
            self._room = np.concatenate(
                [self.rows, np.zeros(len(more) + size // 4, self.rows.dtype)]
            )
        self._room[len(self.rows) : size] = more
        self.rows = self._room[:size]

    def keep(self, which: Any) -> None:
        self.rows = self._room = self.rows[which].copy()


class Log:
    """The latest transitions of all environments, and the keys of their observations.

    An observation is known by the key of each of its parts, and by the key of what a network was
    given in its place, after the script's own normalisers and frame stacks.
    """

    def __init__(self, on_chunk: Callable[[Stream, Chunk], None]) -> None:
        """`on_chunk` is called with each run of steps, while `Stream.last` is the one before."""
        self._on_chunk = on_chunk
        self._transitions = _Table(_TRANSITION)
        self._keys, self._places, self._roles = _Table(np.int64), _Table(np.int64), _Table(np.int8)
        self.dropped = 0
        """So many have gone. A position in `transitions` plus this is one in the whole run."""
        self.widths: set[int] = set()
        """Of the rows that it has keys of."""
        self.streams: list[Stream] = []
        self.unreadable = ""
        """Why some environment's steps are not in it."""
        self.inputs_differ = False
        """Whether a network was seen to be given something else than an observation."""
        self.has_gaps = False
        self.is_ambiguous = False
        """Whether a row of a step that was not logged may be mistaken for one that was."""
        self._forms = np.zeros((0, 2), np.int64)
        """Keys of what a network was given, each beside that of the observation it stood for."""
        self._by_env: dict[int, tuple[weakref.ref[Any], Stream]] = {}
        self.latest_step: Step | None = None
        self._latest: Stream | None = None
        self._round: dict[Stream, list[Call]] = {}
        self._round_calls: list[Call] = []
        self._waiting: dict[Stream, None] = {}
        self._pending_bytes = self._pending_steps = self._steps = 0

    @property
    def transitions(self) -> NDArray[np.void]:
        return self._transitions.rows

    @property
    def nbytes(self) -> int:
        tables = self._transitions, self._keys, self._places, self._roles
        return sum(table.rows.nbytes for table in tables)

    def add(self, event: EnvStep, calls: list[Call], stack: Stack, update: int) -> bool:
        """Returns whether it is time to `flush`."""
        if event.share is Share.ANY_ROWS:
            self.unreadable = "its pool returns too many environments in no fixed order"
            return False
        known = self._by_env.get(id(event.env))
        stream = known[1] if known and known[0]() is event.env else self._new_stream(event)
        if stream is None or not stream.is_readable:
            return False
        if count_of(event.reward) != stream.count:  # Only some of its environments were stepped.
            stream.latest = None
            return False
        step = copy_step(event, self._calls_for(stream, calls, event.share), stack, update)
        if stream.latest is None or step.observation is not stream.latest.returned:
            step = after_reset(step, stream.latest)
        self.latest_step = stream.latest = step
        stream.pending.append(self.latest_step)
        stream.overwrites |= event.overwrote
        self._latest, self._waiting[stream] = stream, None
        self._pending_bytes += stream.step_bytes
        self._pending_steps += 1
        if stream.is_on_gpu:  # They wait for the next update.
            return self._pending_bytes > _PENDING_GPU_BYTES or self._pending_steps > MOST_WAITING
        most = min(_PENDING_STEPS, max(16, self._steps))  # The first come sooner, to be judged.
        return self._pending_steps >= most or self._pending_bytes > _PENDING_BYTES

    @property
    def is_behind(self) -> bool:
        """Whether enough steps are waiting to be worth a `flush`."""
        return self._pending_steps >= _PENDING_STEPS or self._pending_bytes > _PENDING_BYTES

    def skip(self, steps: int) -> None:
        """Marks a gap: the environments have taken so many steps, in all, that were not added."""
        self.flush()
        alive = [stream for reference, stream in self._by_env.values() if reference()]
        for stream in alive:
            stream.latest, stream.last, stream.time = None, None, stream.time + steps // len(alive)
        self.latest_step, self._round_calls = None, []
        if not self.has_gaps:
            returned = min(int((self._roles.rows == _Role.RETURNED).sum()), _COMPARED)
            self.is_ambiguous = self.count_states(_COMPARED) <= _DISTINCT * returned
        self.has_gaps = True

    def _calls_for(self, stream: Stream, calls: list[Call], share: Share) -> list[Call]:
        """With several environment objects in turn, one call may have a row for each of them. That
        shows only at the last, so the lists of the earlier ones are filled in then.
        """
        if share is Share.ROWS:
            return []
        if calls:
            self._round, self._round_calls = {}, calls
        own = [call for call in calls if call.rows == stream.count]
        is_alone = self._latest is stream or (self._latest is None and share is not Share.AGENT)
        own = own if is_alone else []
        if self._round_calls and stream not in self._round:
            self._round[stream] = own
            rows = stream.count * len(self._round)
            for call in (
                self._round_calls if len(self._round) > 1 and share is not Share.AGENT else ()
            ):
                if call.rows == rows:
                    for place, its in enumerate(self._round.values()):
                        its.append(call.part(place * stream.count, stream.count))
        else:
            self._round_calls = []
        return own

    def _new_stream(self, event: EnvStep) -> Stream | None:
        env = event.env
        if not type(env).__weakrefoffset__ or isinstance(event.reward, dict):
            self.unreadable = "its rewards are a dictionary, or it cannot be referred to"
            return None
        if len(self._by_env) > _MOST_STREAMS:
            for reference, stream in self._by_env.values():
                stream.latest = stream.latest if reference() else None
            self._by_env = {key: known for key, known in self._by_env.items() if known[0]()}
        size = sum(count_of(part) for _, part in leaves(event.next_observation, ""))
        waits = convention_of(env).autoreset(env) == "next-step"
        count = count_of(event.reward)
        stream = Stream(len(self.streams), count, 4 * size, waits, _bounds(env))
        stream.is_on_gpu = on_gpu(event.reward)
        self.streams.append(stream)
        self._by_env[id(env)] = weakref.ref(env), stream
        return stream

    def flush(self) -> None:
        """Converts the steps that are waiting. On a GPU this waits for the device."""
        waiting, self._waiting = self._waiting, {}
        self._steps += self._pending_steps
        self._pending_bytes = self._pending_steps = 0
        for stream in waiting:
            steps, stream.pending = stream.pending, []
            try:
                chunk = convert(steps, stream.count)
            except (TypeError, ValueError, RuntimeError) as error:
                stream.is_readable = False
                self.unreadable = f"its steps are not arrays of fixed sizes ({error!s:.80})"
                continue
            self._append(stream, chunk)
            self._on_chunk(stream, chunk)
            stream.last = _last_step_of(chunk)
        if len(self.transitions) > KEPT_TRANSITIONS or len(self._keys.rows) > _MOST_SIGHTINGS:
            self._drop(len(self.transitions) // 4)

    def _append(self, stream: Stream, chunk: Chunk) -> None:
        (length, count), start = chunk.ends.shape, self.dropped + len(self.transitions)
        places = start + np.arange(length * count).reshape(length, count)
        rows = np.zeros((length, count), _TRANSITION)
        rows["stream"], rows["env"] = stream.number, np.arange(count)
        rows["time"] = stream.time + np.arange(length)[:, None]
        rows["update"] = np.array([step.update for step in chunk.steps])[:, None]
        rows["back"][1:], rows["on"][:-1] = count, count
        rows["reward"], rows["end"] = chunk.rewards, chunk.ends
        rows["action"], rows["shown"], rows["answers"] = (
            chunk.actions,
            chunk.shown,
            answers_in(chunk),
        )
        rows["has_final"] = chunk.finals[..., 0] != UNKNOWN
        rows["continues"][1:] = (chunk.states[1:] == chunk.returned[:-1]).all(-1)
        ended_before = np.vstack([np.zeros((1, count), bool), chunk.ends[:-1] != End.NONE])
        if (last := stream.last) and (at := stream.last_at - self.dropped) >= 0:
            rows["back"][0] = self.transitions["on"][at : at + count] = start - stream.last_at
            rows["continues"][0] = (chunk.states[0] == last.returned[-1]).all(-1)
            ended_before[0] = last.ends[-1] != End.NONE
        after_end = ended_before & rows["continues"]
        stream.after_end += int(after_end.sum())
        stream.paid_after_end += int(
            (chunk.rewards[after_end] != 0).sum() + rows["has_final"].sum()
        )
        stream.second_after_end += int(after_end[:-1].sum())
        stream.unpaid_second += int((chunk.rewards[1:][after_end[:-1]] == 0).sum())
        stream.time, stream.last_at = stream.time + length, int(places[-1, 0])
        stream.parts = len(chunk.widths)
        self.widths.update(chunk.widths)
        for role, keys in zip(_Role, (chunk.states, chunk.returned, chunk.finals), strict=True):
            self._sight(keys, np.broadcast_to(places[..., None], keys.shape), role)
        rows["acted"] = self._sight_inputs(chunk, places)
        self._transitions.extend(rows.ravel())

    def _sight_inputs(self, chunk: Chunk, places: Indices) -> Flags:
        """Notes what networks were given in place of the observations; returns where
        it was them.
        """
        acted = np.zeros(places.shape, bool)
        # The last call of each width is the one that chose the action.
        last = {(t, call.width): call for t, step in enumerate(chunk.steps) for call in step.calls}
        for width in {width for _, width in last}:
            times = [t for t, its_width in last if its_width == width]
            keys = np.stack([last[t, width].keys for t in times])  # type: ignore[misc]
            same = (keys[..., None] == chunk.states[times]).any(-1)
            acted[times] |= same
            # An old observation must not be taken for a form of the present one.
            other = ~same
            if width in chunk.widths and other.any():
                old, _ = equal_pairs(keys[other], self._observed(), _MOST_PAIRS)
                other[tuple(axis[old] for axis in np.nonzero(other))] = False
            if other.any():
                self.widths.add(width)
                self.inputs_differ |= 2 * other.sum() > other.size
                self._sight(keys[other], places[times][other], _Role.STATE)
                if len(self._forms) < _MOST_FORMS and len(chunk.widths) == 1:
                    new = np.c_[keys[other], chunk.states[times][other]][:_MOST_FORMS]
                    self._forms = np.unique(np.vstack([self._forms, new]), axis=0)
        return acted

    def _observed(self) -> Keys:
        """Of recent observations, as the environments returned them, and of episodes' first."""
        keys, roles = self._keys.rows[-KEPT_TRANSITIONS:], self._roles.rows[-KEPT_TRANSITIONS:]
        return keys if not self.inputs_differ else keys[roles != _Role.STATE]

    def _sight(self, keys: Keys, places: Indices, role: _Role) -> None:
        known = keys != UNKNOWN
        self._keys.extend(keys[known])
        self._places.extend(places[known])
        self._roles.extend(np.full(known.sum(), role, np.int8))

    def _drop(self, count: int) -> None:
        self.dropped += count
        self._transitions.keep(slice(count, None))
        kept = self._places.rows >= self.dropped
        for table in (self._keys, self._places, self._roles):
            table.keep(kept)

    def find(self, keys: Keys) -> Found:
        """A form also stands for its observation at steps where no network was asked."""
        named, forms = equal_pairs(keys, self._forms[:, 0], _MOST_PAIRS)
        asked = np.concatenate([keys, self._forms[forms, 1]])
        rows, at = equal_pairs(asked, self._keys.rows, _MOST_PAIRS)
        kept = (rows < len(keys)) | (self._roles.rows[at] == _Role.STATE)
        rows, at = np.concatenate([np.arange(len(keys)), named])[rows[kept]], at[kept]
        return Found(
            self, len(keys), rows, self._places.rows[at] - self.dropped, self._roles.rows[at]
        )

    def knows(self, keys: Keys) -> Flags:
        return np.isin(
            keys, self._keys.rows[np.isin(self._keys.rows >> 46, keys >> 46, kind="table")]
        )

    def count_states(self, latest: int) -> int:
        """How many different observations were returned lately."""
        return len(np.unique(self._keys.rows[self._roles.rows == _Role.RETURNED][-latest:]))

    def step_from(self, at: Indices, by: int) -> Indices:
        """The same environment's transitions `by` steps later; −1 where the log has none."""
        for _ in range(abs(by)):
            distance = self.transitions["on" if by > 0 else "back"][at]
            moved = at + distance if by > 0 else at - distance
            at = np.where((at >= 0) & (distance > 0) & (moved >= 0), moved, -1)
        return at

    def ends(self, at: Indices) -> NDArray[np.int8]:
        """What became of the episode at each, as an `End`."""
        rows, before = self.transitions, self.step_from(at, -1)
        after_end = (before >= 0) & (rows["end"][before] != End.NONE) & rows["continues"][at]
        idle = self._of_streams(at, lambda stream: stream.resets_in_next_step)
        return np.where(after_end & idle, End.RESET, rows["end"][at]).astype(np.int8)

    def returned_a_start(self, at: Indices) -> Flags:
        """Where a step is known to have returned the next episode's first observation."""
        rows, after = self.transitions, self.step_from(at, 1)
        same_step = self._of_streams(at, lambda s: s.count > 1 and s.paid_after_end > 0)
        used = (after >= 0) & rows["continues"][after] & rows["acted"][after]
        return np.asarray(
            (rows["end"][at] != End.NONE) & (rows["has_final"][at] | same_step & used)
        )

    def _of_streams(self, at: Indices, ask: Callable[[Stream], bool]) -> Flags:
        numbers, which = np.unique(self.transitions["stream"][at], return_inverse=True)
        answers = np.array([ask(self.streams[number]) for number in numbers], bool)
        return answers[which].reshape(np.shape(at))


@dataclass(frozen=True)
class Pairs:
    """For each row of a batch, the transitions that it may be. A grid world has many."""

    count: int
    rows: Indices
    at: Indices

    def __and__(self, other: Pairs) -> Pairs:
        return self.where(np.isin(self._codes, other._codes))

    def __or__(self, other: Pairs) -> Pairs:
        codes = np.union1d(self._codes, other._codes)
        return Pairs(self.count, codes >> 32, codes & 0xFFFFFFFF)

    @property
    def _codes(self) -> Indices:
        return self.rows.astype(np.int64) << 32 | self.at

    def where(self, kept: Flags) -> Pairs:
        return Pairs(self.count, self.rows[kept], self.at[kept])

    def moved(self, log: Log, by: int) -> Pairs:
        at = log.step_from(self.at, by)
        return Pairs(self.count, self.rows, at).where(at >= 0)

    @cached_property
    def found(self) -> Flags:
        """Which rows have a transition at all."""
        return np.bincount(self.rows, minlength=self.count) > 0

    def agreed(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """From a value for each pair: one for each row, or NaN unless all its pairs agree."""
        low, high = np.full(self.count, np.inf), np.full(self.count, -np.inf)
        with np.errstate(invalid="ignore"):
            np.minimum.at(low, self.rows, values.astype(float))
            np.maximum.at(high, self.rows, values.astype(float))
        return np.where(low == high, low, np.nan)

    def one(self) -> Indices:
        """A transition for each row, or −1."""
        at = np.full(self.count, -1)
        at[self.rows] = self.at
        return at


@dataclass(frozen=True)
class Found:
    """Where the log has seen each of a batch's observations."""

    log: Log
    count: int
    rows: Indices
    at: Indices
    roles: NDArray[np.int8]

    def _as(self, role: _Role) -> Pairs:
        return Pairs(self.count, self.rows, self.at).where(self.roles == role)

    @cached_property
    def anywhere(self) -> Flags:
        return np.bincount(self.rows, minlength=self.count) > 0

    @cached_property
    def as_returned(self) -> Flags:
        """The rows that are just as an environment returned them, and not only a
        network's input.
        """
        return self._as(_Role.RETURNED).found

    @cached_property
    def states(self) -> Pairs:
        """The transitions that start from it."""
        states = self._as(_Role.STATE)
        return states | states

    @cached_property
    def returned(self) -> Pairs:
        """The transitions after which it came next, be it in the same episode or not."""
        before = self.states.where(self.log.transitions["continues"][self.states.at])
        return self._as(_Role.RETURNED) | before.moved(self.log, -1)

    @cached_property
    def nexts(self) -> Pairs:
        """The transitions that led to it."""
        returned = self.returned
        return self._as(_Role.FINAL) | returned.where(~self.log.returned_a_start(returned.at))

    @cached_property
    def restarts(self) -> Pairs:
        """The transitions that ended an episode, after which it began the next."""
        log, returned = self.log, self.returned
        reset = self.states.where(~log.transitions["continues"][self.states.at]).moved(log, -1)
        reset = reset.where(log.transitions["end"][reset.at] != End.NONE)
        return reset | returned.where(log.returned_a_start(returned.at))


def _last_step_of(chunk: Chunk) -> Chunk:
    """Keeps only small arrays, and none of the script's."""
    arrays = {name: value for name, value in vars(chunk).items() if isinstance(value, np.ndarray)}
    last: dict[str, Any] = {name: array[-1:].copy() for name, array in arrays.items()}
    return replace(chunk, steps=[], **last)


def _bounds(env: Any) -> tuple[float, float] | None:
    space = convention_of(env).action_space(env)
    low, high = getattr(space, "low", None), getattr(space, "high", None)
    if not (isinstance(low, np.ndarray) and isinstance(high, np.ndarray) and low.size):
        return None
    bounds = float(low.flat[0]), float(high.flat[0])
    return bounds if np.isfinite(bounds).all() else None
