"""Where a recurrent state was carried from one step to the next, and where episodes began."""

import dis
from collections import Counter, deque
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from workbench.watching.learning.calls import Stack
from workbench.watching.learning.log import Flags, Indices
from workbench.watching.learning.recurrence import ROWS, Move, Pass, Turn
from workbench.watching.sites import Site

_KEPT_ROWS = 32_768
_KEPT_INITIALS = 4096
_LOOKED_BEYOND = 8


class Given(IntEnum):
    """What a module was given as one environment's state."""

    UNKNOWN = 0
    CARRIED = 1
    """What it returned for that environment at the step before."""
    INITIAL = 2
    """Zeros, or something else that it has been given before and did not just return."""
    OTHER = 3


class _Seen(NamedTuple):
    given: Any
    ended: Flags
    terminated: Flags
    was_reset: Flags
    ends_again: Flags
    follows_update: bool
    cleared_at: Site | None


@dataclass
class History:
    """Arrays [turns, environments], about the moment at which the module was called."""

    given: Any
    """A `Given`, with a last axis for the state's parts."""
    ended: Flags
    """The step before ended an episode. It has all environments, and the others only `ROWS`."""
    first: Flags
    """An episode begins."""
    after_termination: Flags
    idle: Flags
    """The step only resets, and the next one is `first`."""
    middle: Flags
    """An episode is known to go on."""
    all_reset: Flags
    follows_update: Flags
    cleared_at: list[Site | None]


class Track:
    """One recurrent module's turns in one group of environments."""

    def __init__(self, turn: Turn, latest: Pass) -> None:
        self.turn, self.latest = turn, latest
        self.seen: list[_Seen] = []
        self.rollout: deque[tuple[Pass, Flags]] = deque(maxlen=_KEPT_ROWS // len(latest.given))
        """The calls since the last optimiser step, each with the rows whose episodes had ended."""
        self._initials: set[bytes] = set()
        self._is_paid_after_ends = False

    def add(self, turn: Turn, now: Pass) -> None:
        moves, before = list(turn.moves.values()), self.latest
        serials = zip(moves, self.turn.moves.values(), strict=True)
        given = np.full(now.given.shape[:2], Given.UNKNOWN, np.int8)
        if all(move.serial == last.serial + 1 for move, last in serials):
            given = self._compare(now.given, before.returned)
        ended, terminated, was_reset, ends_again, is_paid = np.hstack(list(map(_flags_of, moves)))
        self._is_paid_after_ends |= bool((ended & ~was_reset & is_paid).any())
        if follows_update := turn.update != self.turn.update:
            self.rollout.clear()
        self.rollout.append((now, ended[:ROWS]))
        flags = terminated[:ROWS], was_reset[:ROWS], ends_again[:ROWS]
        self.seen.append(_Seen(given, ended, *flags, follows_update, now.cleared_at))
        self.turn, self.latest = turn, now

    def _compare(self, given: Any, returned: Any) -> Any:
        is_carried = (given[:, :, None] == returned[:, None]).all(-1).any(-1)
        is_initial = ~given.any(-1)
        if (other := ~is_carried & ~is_initial).any():
            just_returned = {part.tobytes() for part in returned.reshape(-1, returned.shape[-1])}
            counts = Counter(parts := [part.tobytes() for part in given[other]])
            repeats = {part for part, n in counts.items() if n > 1 or part in self._initials}
            is_initial[other] = [part in repeats and part not in just_returned for part in parts]
            if len(self._initials) < _KEPT_INITIALS:
                self._initials.update(parts)
        kinds = [Given.UNKNOWN, Given.CARRIED, Given.INITIAL]
        told = np.select([is_carried & is_initial, is_carried, is_initial], kinds, Given.OTHER)
        return told.astype(np.int8)

    @property
    def resets_in_next_step(self) -> bool:
        """In doubt it is taken to, since clearing is then right at either of two steps."""
        modes = " ".join(move.autoreset for move in self.turn.moves.values())
        return "next" in modes or not ("same" in modes or self._is_paid_after_ends)

    @property
    def is_called_before_the_step(self) -> bool:
        """Whether its call stands above the step in the loop. One below, as for a critic, may be
        about the observation from before that step.
        """
        stepping = dict(reversed(self.turn.stack))
        shared = (line < stepping[code] for code, line in self.latest.stack if code in stepping)
        return next(shared, False)

    def history(self) -> History:
        *arrays, cleared_at = zip(*self.seen, strict=True)
        given, ended, terminated, was_reset, ends_again, follows_update = map(np.array, arrays)
        idle = ended[:, :ROWS] & ~was_reset & self.resets_in_next_step
        first = ended[:, :ROWS] & ~idle | later(idle)
        # An environment that goes on saying that it has ended is waiting for the others.
        waits = ends_again & ~was_reset
        middle = ~(first | idle | was_reset)
        after_termination = terminated & ~idle | later(terminated & idle)
        known = first & ~waits, after_termination, idle, middle, np.asarray(was_reset.all(1))
        return History(given, ended, *known, follows_update, list(cleared_at))


def later(flags: Flags) -> Flags:
    """The same flags, one turn later."""
    return np.concatenate([np.zeros_like(flags[:1]), flags[:-1]])


def is_readable(move: Move) -> bool:
    """Whether its flags are numbers, one for each environment."""
    parts = (part for step in move.flags for part in step)
    return all(part.dtype.kind in "biuf" and len(part) in (1, move.count) for part in parts)


def _flags_of(move: Move) -> Flags:
    """Rows for: ended, terminated, was reset, ends at this step, and is paid at it."""
    flags = np.zeros((5, move.count), bool)
    *earlier, now = ([part != 0 for part in step] for step in move.flags)
    for terminated, truncated, _ in earlier:
        flags[0] |= terminated | truncated
        flags[1] |= terminated & ~truncated
    flags[0] |= move.was_reset and move.count == 1  # Of a vector, only some may have been reset.
    flags[2], flags[3], flags[4] = move.was_reset, now[0] | now[1], now[2]
    return flags


def calling_line(call: Pass, other: Stack) -> Site:
    """The network's call in the innermost function that is also on the `other` stack."""
    codes = {code for code, _ in other}
    shared = (line for code, line in call.stack if code in codes)
    return call.site._replace(own=next(shared, call.site.own))


def carrying_line(call: Pass, other: Stack) -> Site:
    """As `calling_line`, unless the network has its own loop over time, and no clearing in it."""
    codes = {code for code, _ in other}
    for code, line in () if call.cleared_at else call.stack:
        if code in codes:
            break
        if _is_in_loop(code, line.line):
            return call.site._replace(own=line)
    return calling_line(call, other)


def _is_in_loop(code: CodeType, line: int) -> bool:
    starts = [start for start, _, number in code.co_lines() if number == line]
    jumps = (step for step in dis.get_instructions(code) if "JUMP" in step.opname)
    return any(jump.argval <= start <= jump.offset for jump in jumps for start in starts)


# Replays


class Replay:
    """Compares the calls in an update with those of the rollout that had the same inputs."""

    def __init__(self, tracks: list[Track]) -> None:
        calls = [call for track in tracks for call, _ in track.rollout]
        inputs = np.concatenate([call.inputs[0] for call in calls])
        self._known = np.unique(inputs, axis=0)
        self._repeats = len(self._known) < 0.9 * len(inputs)
        self._slack = 1e-4 * np.abs(inputs).mean()
        self._ids = self._identify(inputs)
        self._given = np.concatenate([call.given for call in calls])
        self._returned = np.concatenate([call.returned for call in calls])
        self._final = np.concatenate([track.latest.returned for track in tracks])
        self._envs = {track.latest.rows for track in tracks}
        self._joins: dict[tuple[int, ...], set[str]] = {}
        """By three inputs in a row: whether the state was `cleared` before the second, `carried`
        into a new episode, or `kept` within one. Padding never looks like three."""
        for track in tracks:
            self._note_joins(track)
        self.counts: Counter[str] = Counter()
        self.first_at: dict[str, Pass] = {}
        """For each thing that is counted, a call in which it happened."""

    def _identify(self, inputs: Any) -> Indices:
        """The place of each among the rollout's inputs, or −1."""
        start = np.searchsorted(self._known[:, 0], inputs[..., 0] - self._slack)
        places = (start[..., None] + np.arange(_LOOKED_BEYOND)).clip(max=len(self._known) - 1)
        near = (np.abs(self._known[places] - inputs[..., None, :]) <= self._slack).all(-1)
        return np.where(near.any(-1), start + near.argmax(-1), -1)

    def _note_joins(self, track: Track) -> None:
        calls = [call for call, _ in track.rollout]
        ids = self._identify(np.concatenate([call.inputs for call in calls]))
        ended = np.array([ended for _, ended in track.rollout])
        ended |= later(ended) & track.resets_in_next_step
        for t, (before, now) in enumerate(pairwise(calls[:-1]), 1):
            words = np.where(
                _goes_on(before, now), np.where(ended[t], "carried", "kept"), "cleared"
            )
            for three, word in zip(ids[t - 1 : t + 2].T.tolist(), words.tolist(), strict=True):
                self._joins.setdefault(tuple(three), set()).add(word)

    def compare(self, calls: list[Pass]) -> None:
        chains: list[list[Pass]] = []
        for call in calls:
            last = chains[-1][-1] if chains else None
            if last and last.rows == call.rows and _goes_on(last, call).any():
                chains[-1].append(call)
            else:
                chains.append([call])
        for chain in chains:
            ids = self._identify(np.concatenate([call.inputs for call in chain]))
            if len(ids) > 1 or chain[0].rows not in self._envs:  # else for a bootstrap value
                self._compare_start(chain[0], ids[0])
                self._compare_joins(chain, ids)

    def _count(self, what: str, call: Pass) -> None:
        self.counts[what] += 1
        self.first_at.setdefault(what, call)

    def _compare_start(self, call: Pass, ids: Indices) -> None:
        for given, found in zip(call.given[ids >= 0], ids[ids >= 0], strict=True):
            same = self._ids == found
            if _is_among(given, self._given[same]):
                self._count("right start" if given.any() else "both empty", call)
            elif not given.any():
                self._count("empty", call)
            elif _is_among(given, self._returned[same], 1e-5):
                self._count("next", call)
            else:
                self._count("last" if _is_among(given, self._final, 1e-5) else "other", call)

    def _compare_joins(self, chain: list[Pass], ids: Indices) -> None:
        threes = np.stack([ids[:-2], ids[1:-1], ids[2:]], -1).reshape(-1, 3).tolist()
        if self._repeats and not all(tuple(three) in self._joins for three in threes):
            return  # Some rows are not the rollout's, and in a grid world they may look like them.
        steps = [(call, t) for call in chain for t in range(len(call.inputs))]
        for place in range(1, len(steps) - 1):
            (before, _), (call, t) = steps[place - 1 : place + 1]
            goes_on = _goes_on(before, call) | (t > 0)
            for three, is_kept in zip(ids[place - 1 : place + 2].T.tolist(), goes_on, strict=True):
                words = self._joins.get(tuple(three), set())
                if words == {"cleared"}:
                    self._count("not cleared" if is_kept else "cleared", call)
                elif words == {"carried"} and not is_kept:
                    self._count("only cleared here", call)


def _goes_on(before: Pass, now: Pass) -> Flags:
    """For each row, whether all of its state is what the call before returned."""
    return np.asarray((now.given[:, :, None] == before.returned[:, None]).all(-1).any(-1).all(-1))


def _is_among(state: Any, states: Any, share: float = 0.01) -> bool:
    """The default allows for a state that was stored in half precision."""
    if state.shape != states.shape[1:]:
        return False
    return bool((np.abs(states - state) <= share * np.abs(state).max()).all((1, 2)).any())
