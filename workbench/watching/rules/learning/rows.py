"""Counts the training rows that are logged transitions, and finds those that never happened."""

from typing import Any, NamedTuple

import numpy as np

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.watching.events import on
from workbench.watching.learning.accusing import Fault, LearningRule, beside_the_log
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import by_row, numbers
from workbench.watching.learning.keys import ZEROS, Keys
from workbench.watching.learning.log import Flags, Found, Log
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.rows import Source
from workbench.watching.learning.steps import End
from workbench.watching.learning.stores import Stores
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, TARGET, UNREAL
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.sites import Site

_FEWEST_ROWS = 16
_CONSEQUENCES = MISALIGNED, TARGET, RETURNS, BOUNDARY, DIRECTION, RATIO


class TrainingRows(LearningRule):
    """Looks up the rows that each update trains a critic or a policy on."""

    checks = (UNREAL,)

    def setup(self) -> None:
        self._rows = self._matched = self._blank = self._overwritten = 0
        self._resets: set[int] = set()
        self._reset_rows, self._are_augmented = 0, False

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        reading, log = update.reading, update.log
        if not ((update.rows or log.unreadable) and (reading.regressions or reading.choices)):
            return
        batch = _trained_rows(update) if update.rows else None
        if batch is None or not len(batch.keys):
            if not self._rows and not (update.rows and update.rows.any_found):
                words = log.unreadable and f"The environment is not logged: {log.unreadable}."
                self.understanding.say("rows", words or _NONE_FOUND, rows=0, matched=0)
            return
        keys, site, found = batch.keys, batch.site, log.find(batch.keys)
        # After a gap in the log, most rows of a replay buffer cannot be there.
        self._rows += int(found.anywhere.sum()) if log.has_gaps else len(keys)
        self._matched += int(found.anywhere.sum())
        words = f"{self._matched:,} of {self._rows:,} training rows match logged transitions."
        self.understanding.say("rows", words, rows=self._rows, matched=self._matched)
        if self._matched >= _FEWEST_ROWS:
            self.mark_checked(UNREAL)
        faults = (
            self._unfilled(batch, found),
            self._overwritten_in_place(log, keys, found, site),
            self._only_resets(log, found, site, bool(reading.weightings)),
        )
        if fault := next(filter(None, faults), None):
            self.accuse(fault, update.blame())

    def _unfilled(self, batch: "_Batch", found: Found) -> Fault | None:
        keys, _, source, site = batch
        blank = (keys == ZEROS) & ~found.anywhere
        # An augmentation may blank a sparse image, but leaves its action.
        self._are_augmented |= bool((blank & ~batch.is_blank).any())
        self._blank += bool(blank.any())
        if self._blank < 3 or blank.sum() < 2 or not self._matched or self._are_augmented:
            return None
        message = (
            f"{blank.sum():,} of this batch's {len(keys):,} rows never happened: their observation "
            "is all zeros, which the environment never returned. They are slots that were never "
            "filled, or padding that is not masked."
        )
        fix = "Sample only from the part of the buffer that has been filled."

        def draws_the_slots(blame: Blame) -> Site | None:
            place = blame.first_equal(source.tensor)
            drawn = None if place is None else blame.source_of(place, _is_index)
            # The batch may be picked where it is passed on, so that no variable shows how.
            indices = (
                statement.site
                for statement in blame.statements[blame.after_last_step :]
                for value in statement.writes.values()
                if _is_index(value) and len(value) == len(keys) and max(value) >= len(keys)
            )
            return blame.site(drawn) or next(indices, None)

        return Fault(
            UNREAL, "unfilled", message, fix, site, draws_the_slots, explains=_CONSEQUENCES
        )

    def _overwritten_in_place(self, log: Log, keys: Keys, found: Found, site: Site) -> Fault | None:
        """Each stored row then shows what the environment last wrote into that memory."""
        returned, rows = found.returned, log.transitions
        distinct, streams = len(np.unique(keys)), log.streams[-8:]
        if len(keys) < 6 or keys[0] == ZEROS or 2 * distinct > len(keys):
            return None
        is_last = (rows["on"][returned.at] == 0) | (rows["end"][returned.at] != End.NONE)
        last = (returned.agreed(is_last) == 1).mean()
        # An environment may take a new array at each reset. The script may write into one itself.
        is_one_array = distinct <= max(s.count for s in streams) and 8 * distinct <= len(keys)
        are_last = last >= 0.7 and any(stream.overwrites for stream in streams)
        is_newest = returned.where(is_last).found.all() or log.inputs_differ
        if not (are_last or (is_one_array and is_newest)):
            return None
        if log.count_states(4 * len(keys)) <= 2 * distinct:
            return None
        self._overwritten += 1
        if self._overwritten < 2:
            return None
        message = (
            f"This batch's {len(keys):,} rows hold only {distinct:,} different observation"
            f"{'s' * (distinct > 1)}. Each new one is written into the same memory, so what "
            "was stored without a copy has been overwritten."
        )
        fault = Fault(UNREAL, "overwritten", message, "Store a copy of the observation.", site)
        fault.locate, fault.explains = lambda blame: Stores(blame).of_reference(), _CONSEQUENCES
        return fault

    def _only_resets(self, log: Log, found: Found, site: Site, is_on_policy: bool) -> Fault | None:
        states = found.states
        resets = states.agreed(log.ends(states.at)) == End.RESET
        at = states.one()[resets]
        self._resets.update((at[:64] + log.dropped).tolist() if len(self._resets) < 64 else ())
        self._reset_rows += int(resets.sum())
        if len(self._resets) < 2 or not resets.any():
            return None
        message = (
            f"{self._reset_rows:,} of {self._rows:,} training rows are steps that only reset. The "
            "environment ignored their action, and they lead from an episode's last observation to "
            "the next one's first."
        )
        fix = (
            "Leave out the step after each end, or make the vector environment with "
            "autoreset_mode=AutoresetMode.SAME_STEP."
        )
        zeros = np.zeros(len(at))
        evidence = beside_the_log(log, at, "trained", zeros + 1, zeros)
        fault = Fault(UNREAL, "reset-steps", message, fix, site, evidence=evidence)
        fault.severity = "warning" if is_on_policy else "error"
        fault.locate = lambda blame: Stores(blame).of("state")
        return fault


_NONE_FOUND = (
    "No training row was found among the logged transitions. They may be offline data, or be "
    "normalised or augmented after they are stored."
)


def _is_index(value: Any) -> bool:
    kind = str(getattr(value, "dtype", ""))
    return "int" in kind and "uint8" not in kind and getattr(value, "ndim", 0) == 1


class _Batch(NamedTuple):
    """The rows that get a gradient."""

    keys: Keys
    is_blank: Flags
    """Where the action is all zeros, as in a slot that was never filled."""
    source: Source
    site: Site


def _trained_rows(update: UpdateRead) -> _Batch | None:
    """The observations whose actions a policy or a critic is trained on.

    A critic of states alone does not count: it may learn the value of an episode's last one.
    """
    rows, reading = update.rows, update.reading
    assert rows is not None
    found: list[_Batch] = []
    for choice in reading.choices:
        keys, traced = rows.row_keys(choice.output, len(choice.trained)), rows.of(choice.output)
        site = choice.weighting.entry.site if choice.weighting else choice.entry.site
        if keys is None or not traced or (choice.of_policy and not choice.weighting):
            continue
        keys, is_blank = keys[choice.trained], np.asarray(~choice.actions[choice.trained].any(1))
        if (repeats := len(choice.trained) // traced.keys.numel()) > 1 and traced.keys.numel() > 1:
            keys, is_blank = keys[::repeats], is_blank[::repeats]  # for each quantile
        # A loop over time has a part for each step, while twin critics share their rows.
        if not found or (
            site.key == found[0].site.key and not np.array_equal(keys, found[-1].keys)
        ):
            found.append(_Batch(keys, is_blank, traced.source, site))
    for regression in reading.regressions[:4] if not found else ():
        prediction = regression.prediction
        given, traced = rows.action_given_to(prediction), rows.of(prediction)
        count = given[0].shape[:-1].numel() if given else 0
        gradient = numbers(reading.graph.trace.gradient_at(prediction))
        gradient = by_row(gradient, prediction.shape, count) if count else None
        keys, actions = (
            rows.row_keys(prediction, count) if count else None,
            given and numbers(given[0]),
        )
        if traced and keys is not None and gradient is not None and actions is not None:
            trained, is_blank = (
                np.asarray(gradient.any(1)),
                np.asarray(~actions.reshape(count, -1).any(1)),
            )
            return _Batch(keys[trained], is_blank[trained], traced.source, regression.entry.site)
    if not found:
        return None
    keys, is_blank = (np.concatenate([batch[part] for batch in found]) for part in (0, 1))
    return found[0]._replace(keys=keys, is_blank=is_blank)
