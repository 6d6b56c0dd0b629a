"""Finds a recurrent state that is cleared for the wrong environments, too late, or never."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.events import on
from workbench.watching.learning.carrying import (
    Given,
    History,
    Replay,
    Track,
    calling_line,
    carrying_line,
    is_readable,
    later,
)
from workbench.watching.learning.handover import handover_line
from workbench.watching.learning.log import Flags
from workbench.watching.learning.recurrence import Pass, Turn, TurnsTaken
from workbench.watching.rule import Rule
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.sites import Site

MEMORY = Check(
    code="acting.memory",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A recurrent state is cleared for the wrong environments, at the wrong step, or never.",
    explanation="""
        The state that a recurrent module returns at one step is compared with the one that it is
        given at the next, and with the ends of episodes. That is done for torch's RNN, GRU and LSTM
        and their cells, and for any module that takes just an input and a state and returns the
        next state. `evidence.slip` names the mistake:

        - `integer-index`: flags of 0 and 1 are used as row numbers.
        - `wrong-rows`, `living`, `all`: it is cleared for other environments than those that ended,
          for those that go on, or for all when one ends.
        - `late`: it is cleared a step after the episode began.
        - `part`: only h and not c is cleared, or only some layers.
        - `never`, `time-limit` (warnings): it is carried into each new episode, or into those
          after a truncation. RL² means that. It is an error if the update does clear it there.
        - `replay-not-cleared`, `replay-start`: the first update after a rollout runs through a
          place where the rollout cleared the state, or starts from another state than it had. A
          start from zeros, as for a burn-in, is reported only in place of a `ppo.ratio`.

        The initial state may be learned, and all states may be cleared at each rollout's start. If
        the step after an end only resets, the state may be cleared before that step or after it.
    """,
    bad="hidden[done.long()] = 0",
    good="hidden[done.bool()] = 0",
    unchecked="no recurrent module was seen to carry its state up to the ends of some episodes",
    matters_with="memory",
)

_FEWEST = 3
_ENOUGH_STARTS, _ENOUGH_TURNS = 40, 48
_MOST_TRACKS = 256
_FIX = "Before each step, clear all of the state in just the rows whose episodes have ended."
_STARTS = {
    "last": "the state at the rollout's end",
    "next": "the state that their first step returned",
    "empty": "zeros",
    "other": "another state",
}


@dataclass
class _Slip:
    name: str
    message: str
    site: Site
    severity: Severity = "error"
    fix: str = _FIX
    evidence: dict[str, Any] = field(default_factory=dict)


class Memory(Rule):
    """Judges where recurrent states are cleared, while acting and in the update."""

    checks = (MEMORY,)

    def setup(self) -> None:
        self._tracks: dict[Any, Track] = {}
        self._turns = 0
        self._replayed: Counter[str] = Counter()
        self._updates: Counter[str] = Counter()
        """In how many updates each thing in `_replayed` was seen."""
        self._replayed_at: dict[str, Site] = {}
        self._ratio: Severity | None = None
        self._found_at: int | None = None

    @on(TurnsTaken)
    def see_turns(self, event: TurnsTaken) -> None:
        self._turns += len(event.turns)
        for turn in event.turns:
            self._add(turn)
        for module in {call.module for call in event.replay}:
            self._compare(module, event)
        judged = [_Clearing(track) for track in self._tracks.values() if track.seen]
        understood = [each for each in judged if each.is_understood]
        slips = [slip for each in understood if (slip := each.slip())]
        self._tell(min(slips, key=lambda slip: slip.severity != "error", default=None), understood)
        if understood:
            has_starts = sum(each.starts for each in understood) >= _ENOUGH_STARTS
            is_settled = has_starts and not event.may_replay
        else:
            is_settled = not any(each.awaits_ends for each in judged)
        event.is_enough = is_settled and self._turns >= _ENOUGH_TURNS * max(1, len(self._tracks))

    def _add(self, turn: Turn) -> None:
        rows = sum(move.count for move in turn.moves.values())
        for module, call in (
            turn.passes.items() if all(map(is_readable, turn.moves.values())) else ()
        ):
            key = module, tuple(turn.moves), call.given.shape, call.returned.shape
            if call.rows == rows and key in self._tracks:
                self._tracks[key].add(turn, call)
            elif call.rows == rows and len(self._tracks) < _MOST_TRACKS:
                self._tracks[key] = Track(turn, call)

    def _compare(self, module: int, event: TurnsTaken) -> None:
        """The first rollout is left out, since its first steps pass before the hook is on."""
        tracks = [
            track
            for track in self._tracks.values()
            if track.latest.module == module and track.rollout and not track.latest.has_graph
            if track.turn.update == self.clock.step > 0
        ]
        if len({track.latest.given.shape[1:] for track in tracks}) != 1:
            return
        replay = Replay(tracks)
        replay.compare([call for call in event.replay if call.module == module])
        self._replayed.update(replay.counts)
        self._updates.update(replay.counts.keys())
        for what, call in replay.first_at.items():
            at = (
                calling_line(call, event.stack) if what in _STARTS else call.cleared_at or call.site
            )
            self._replayed_at.setdefault(what, at)

    def _tell(self, slip: _Slip | None, understood: list["_Clearing"]) -> None:
        # A ratio that is 1 only in part is so where an episode's start has cleared the state.
        found = (f for f in self.findings.in_order() if f.code == RATIO.code)
        ratios = ("warning" if f.evidence.get("partly") else f.severity for f in found)
        self._ratio = next((severity for severity in ratios if severity != "note"), self._ratio)
        if slip and slip.severity == "warning" and self._replayed["only cleared here"] >= _FEWEST:
            slip.severity = "error"
            slip.message += " The update does clear it there, so it trains a different policy."
        if not slip or slip.severity == "warning":
            slip = self._slip_in_replay() or slip
        if slip:
            step = self._found_at = self.clock.step if self._found_at is None else self._found_at
            told = slip.severity, slip.message, slip.fix, slip.site
            self.report(MEMORY, *told, {"slip": slip.name} | slip.evidence, None, step, (RATIO,))
            self.understanding.say("memory", slip.message)
            self.mark_checked()
            return
        self.findings.withdraw(MEMORY)
        starts = sum(each.starts for each in understood)
        if starts >= _FEWEST and all(each.is_right for each in understood):
            self.mark_checked()
            cleared = sum(each.cleared_starts for each in understood)
            words = (
                f"The recurrent state was cleared at {cleared:,} of {starts:,} episodes' starts."
            )
            self.understanding.say("memory", words)
        elif understood:
            self.findings.checked.discard(MEMORY.code)
            self.understanding.parts.add("memory")
            words = "A recurrent state is carried on, but when it is cleared is not understood."
            self.understanding.say("memory", words)

    def _slip_in_replay(self) -> _Slip | None:
        """A replay may start from zeros or from an old state on purpose, as for a burn-in. That
        is a fault only where the probability ratio shows that the update expects the same states.
        """
        seen, needed = self._replayed, 1 if self._ratio else 2
        wrong, kind = sum(seen[kind] for kind in _STARTS), max(_STARTS, key=seen.__getitem__)
        is_slip = kind in ("last", "next") and self._updates[kind] >= needed
        if wrong > seen["right start"] and (is_slip or self._ratio):
            message = (
                f"The update replays {wrong:,} of {wrong + seen['right start']:,} sequences from "
                f"{_STARTS[kind]}, and not from the recurrent state that the rollout had there."
            )
            fix = "Keep a copy of the state from before each sequence, and start from that."
            severity = "error" if is_slip else self._ratio or "warning"
            return _Slip("replay-start", message, self._replayed_at[kind], severity, fix)
        missed = seen["not cleared"]
        is_repeated = self._updates["not cleared"] >= needed and missed >= _FEWEST
        if is_repeated and missed > seen["cleared"] and not wrong:
            message = (
                f"The update carries the recurrent state through {missed:,} of "
                f"{missed + seen['cleared']:,} places at which the rollout cleared it, so it "
                "trains a different policy from the one that acted."
            )
            fix = "Clear it at the same steps in both, or cut the sequences at episodes' ends."
            return _Slip("replay-not-cleared", message, self._replayed_at["not cleared"], fix=fix)
        return None


class _Clearing:
    """Fits the known slips to one track."""

    def __init__(self, track: Track) -> None:
        self._track, self._history = track, track.history()
        history = self._history
        carries = (history.given == Given.CARRIED).any((0, 1))
        self._parts = [_Part(history, int(part)) for part in np.flatnonzero(carries)]
        self.is_understood = bool(self._parts) and all(part.is_understood for part in self._parts)
        self.starts = max((int(part.first.sum()) for part in self._parts), default=0)
        self.cleared_starts = self.starts - max(
            (part.missed.sum() for part in self._parts), default=0
        )
        self.is_right = all(part.is_right for part in self._parts)
        is_forgetful = (history.given == Given.INITIAL).mean() > 0.5
        self.awaits_ends = is_forgetful and history.first.sum() < _FEWEST
        """A state that is cleared at every step may yet turn out to be kept at the ends."""

    def slip(self) -> _Slip | None:
        right = [part for part in self._parts if part.is_right and part.first.sum() >= _FEWEST]
        for part in self._parts:
            if right and part.is_never_cleared:
                message = (
                    f"Only {len(right)} of the recurrent state's {len(self._parts)} parts (h and "
                    f"c, in each layer) is cleared: another was carried into {part.tally}."
                )
                return self._slip("part", message, part, right[0].first)
            if slip := self._misplaced(part) or self._left_out(part):
                return slip
        return None

    def _by_other_rows(self, part: "_Part", ended: Flags) -> _Slip | None:
        """Tries the usual mistakes in making a mask of the flags `ended`."""
        initial, middle, follows_update = part.initial, part.middle, self._history.follows_update
        own, some = ended[:, : initial.shape[1]], ended.any(1, keepdims=True)
        indexed = np.zeros_like(initial)
        indexed[:, :2] = np.hstack([~ended.all(1, keepdims=True), some])[:, : own.shape[1]]
        if (
            own.shape[1] > 1
            and _mostly(initial, indexed & middle)
            and _mostly(~initial, ~indexed & part.known)
            and _mostly(initial[:, 1:2], some & part.known[:, 1:2])
        ):
            message = (
                "The end flags are used as row numbers, so only environments 0 and 1 have their "
                f"recurrent state cleared: it was carried into {part.tally}, and {part.loss}."
            )
            fix = "Index with booleans: state[done.bool()] = 0."
            return self._slip("integer-index", message, part, initial, fix=fix)
        if _mostly(initial, middle) and _mostly(part.carried, own & part.known):
            message = (
                "The recurrent state is cleared where episodes go on, and kept where they end: "
                f"it was {part.loss}, so the policy has no memory."
            )
            return self._slip("living", message, part, initial)
        others = some & ~own & middle
        # A rollout may stop at any end, and the next start afresh.
        within = others.any(1) & (~follows_update | follows_update.all())
        if (
            within.sum() >= _FEWEST
            and _mostly(initial, others)
            and _mostly(part.carried, ~some & middle, 0.6)
        ):
            message = (
                "When one episode ends, the recurrent state is cleared for all environments: "
                f"it was {part.loss}."
            )
            return self._slip("all", message, part, initial & others)
        return None

    def _misplaced(self, part: "_Part") -> _Slip | None:
        for ended in (self._history.ended, later(self._history.ended)):
            if slip := self._by_other_rows(part, ended):
                return slip
        second = later(part.first) & part.middle
        if _mostly(part.missed, part.first, 0.8) and _mostly(part.initial, second):
            if not self._track.is_called_before_the_step:
                return None
            message = (
                f"The recurrent state is cleared one step late: it was carried into {part.tally}, "
                "and what their first observations showed was then lost."
            )
            return self._slip("late", message, part, part.initial & second)
        is_stray = part.stray.any(1).sum() >= _FEWEST
        if is_stray and _mostly(part.missed, part.first, 0.5) and not self._is_reordered(part):
            message = (
                "The recurrent state is cleared for the wrong environments: it was carried into "
                f"{part.tally}, and {part.loss}."
            )
            return self._slip("wrong-rows", message, part, part.stray)
        return None

    def _is_reordered(self, part: "_Part") -> bool:
        """Whether separate environments may just be stepped in another order than their rows."""
        if len(self._track.turn.moves) == 1:
            return False
        turns = ~part.routine & part.known.all(1)
        cleared, first = (sorted(each[turns].T.tolist()) for each in (part.initial, part.first))
        return cleared == first

    def _left_out(self, part: "_Part") -> _Slip | None:
        """An evaluation, or a batch of whole episodes, may ignore all that follows a first end."""
        history = self._history
        restarts = history.all_reset & part.initial.all(1) & (part.initial.shape[1] > 1)
        if part.stray.any() or restarts.any() or not history.follows_update.any():
            return None
        fix = f"{_FIX} If the memory is meant to outlast episodes, as in RL², ignore this."
        if part.is_never_cleared:
            message = f"The recurrent state is not cleared: it was carried into {part.tally}."
            return self._slip("never", message, part, None, "warning", fix)
        fell, cut = part.first & history.after_termination, part.first & ~history.after_termination
        if _mostly(part.missed, cut) and _mostly(~part.missed, fell):
            message = (
                "The recurrent state is cleared after a termination, but not after a truncation: "
                f"it was carried into {part.tally}."
            )
            return self._slip("time-limit", message, part, fell, "warning", fix)
        return None

    def _slip(
        self,
        name: str,
        message: str,
        part: "_Part",
        cleared: Flags | None,
        severity: Severity = "error",
        fix: str = _FIX,
    ) -> _Slip:
        """Blames what cleared the state in those places, or else what hands it to the next step."""
        call: Pass = self._track.latest
        turns = () if cleared is None else np.flatnonzero(cleared.any(1))
        sites = Counter(filter(None, (self._history.cleared_at[turn] for turn in turns)))
        site = sites.most_common(1)[0][0] if sites else carrying_line(call, self._track.turn.stack)
        site = handover_line(site) if cleared is None else site
        evidence = {
            "episode_starts": int(part.first.sum()),
            "carried_into": int(part.missed.sum()),
            "cleared_in_mid_episode": int((part.initial & part.middle).sum()),
            "used_at": call.site.describe(),
        }
        return _Slip(name, message, site, severity, fix, evidence)


class _Part:
    """What became of one part of a state, as flags [turns, environments]."""

    def __init__(self, history: History, part: int) -> None:
        given = history.given[..., part]
        self.known = given != Given.UNKNOWN
        self.carried, self.initial = given == Given.CARRIED, given == Given.INITIAL
        self.middle = history.middle & self.known
        self.first = history.first & self.known & ~later(history.idle & ~self.known)
        self.missed = self.first & self.carried & ~later(history.idle & ~self.carried)
        # An update may recompute the state, or change a learned initial one.
        usual = self.middle & (~history.follows_update | history.follows_update.all())[:, None]
        self.is_understood = _mostly(self.carried | self.initial, usual)
        whole = (~self.carried).all(1) & self.known.all(1)
        wipes = np.flatnonzero(whole & self.middle.any(1))
        is_periodic = len(wipes) > 2 and not (np.diff(wipes) % np.diff(wipes).min()).any()
        is_periodic = is_periodic and np.diff(wipes).min() > 1
        self.routine = whole & (history.follows_update | ~history.ended.any(1) | is_periodic)
        """The turns at which all states were cleared for another reason than an end."""
        self.stray = self.initial & self.middle & ~self.routine[:, None]
        self.is_right = not self.missed.any() and not self.stray.any()
        self.is_never_cleared = _mostly(self.missed, self.first & ~self.routine[:, None])
        self.tally = f"{self.missed.sum():,} of {self.first.sum():,} new episodes"
        lost = (self.initial & self.middle).sum()
        self.loss = f"lost at {lost:,} of {self.middle.sum():,} steps in mid-episode"


def _mostly(holds: Flags, among: Flags, share: float = 0.9) -> bool:
    return bool(among.sum() >= _FEWEST and (holds & among).sum() >= share * among.sum())
