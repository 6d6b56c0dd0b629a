"""Compares a critic's pooled rows with the log: their next states, actions, rewards and ends."""

from functools import partial
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.learning import alignment
from workbench.watching.learning.accusing import Fault, beside_the_log, correlation, points
from workbench.watching.learning.alignment import FEWEST_ROWS, Misfit, RewardForm, logged
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.bootstrap import entropy_in
from workbench.watching.learning.graph import Floats, Graph, numbers, only_moves
from workbench.watching.learning.keys import UNKNOWN
from workbench.watching.learning.log import Flags, Pairs
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import is_reworked
from workbench.watching.learning.samples import Sample
from workbench.watching.learning.steps import End
from workbench.watching.learning.stores import Part, Stores
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, TARGET, UNREAL
from workbench.watching.sites import Site

_MOST_STEPS_AHEAD = 10
_SAME_INDEX = "Store and index all the parts of a transition alike."
_MASK = "Multiply the bootstrap by 1 − terminated."


class Comparison:
    """What one critic's rows show. `pooled` has the numbers, and `latest` the tensors to blame."""

    def __init__(
        self, update: UpdateRead, latest: Sample, pooled: Sample, ends: dict[str, str]
    ) -> None:
        self._update, self._log, self._graph = update, update.log, update.reading.graph
        self.latest, self._pooled, self._ends = latest, pooled, ends
        self.faults: list[Fault] = []
        self.checked: list[Check] = []
        self.words, self.figures = "", dict[str, Any]()
        self.sign: int | None = None
        """+1 if the critic estimates the rewards, −1 if their negation, and 0 if that is unclear."""
        self.least_at: Site | None = None
        """The line at which the target takes the lowest of the next actions' values."""
        self._entropy: tuple[int, Entry] | None = None
        self._ahead = 1

    def run(self) -> None:
        log, rows = self._log, self._pooled
        self._state, self._next = log.find(rows.states), log.find(rows.nexts)
        self._here = alignment.real(log, self._state.states)
        if self.latest.bootstrap is None and not self._fit_outside_torch():
            rows.nexts = np.full_like(rows.nexts, UNKNOWN)
            self._next = log.find(rows.nexts)
        first, last = self._transitions()
        self._compare_actions(first)
        if not np.isfinite(rows.factors).any():
            return
        form = self._compare_rewards(first)
        is_relabelled = form is None and any(stream.parts > 1 for stream in log.streams[-8:])
        if last.found.sum() >= FEWEST_ROWS // 2 and not is_relabelled:
            self._compare_ends(last)
        self._see_structure(form)
        self._describe(last, form)

    def _fit_outside_torch(self) -> bool:
        """A target made in NumPy or of Python's numbers counts if one γ gives nearly all of it."""
        rows = self._pooled
        paid = logged(self._log, self._here, self._log.transitions["reward"].__getitem__)
        rest = rows.targets - paid
        rounding = 1e-5 * (np.abs(rows.targets) + np.abs(paid))
        stops, goes_on = np.abs(rest) <= rounding, np.abs(rest) > 100 * rounding
        goes_on &= np.isfinite(rest / rows.values)
        gamma = np.median((rest / rows.values)[goes_on]) if goes_on.sum() >= 2 else np.nan
        fits = goes_on & (np.abs(rest - gamma * rows.values) <= rounding)
        judged = np.isfinite(rest).sum()
        if not 0.3 < gamma <= 1.0001 or (fits | stops).sum() < max(0.9 * judged, FEWEST_ROWS // 2):
            return False
        rows.rewards, rows.factors = paid, np.where(stops, 0, np.where(fits, gamma, np.nan))
        rows.nexts = np.where(stops, UNKNOWN, rows.nexts)
        self._next = self._log.find(rows.nexts)
        return True

    # Which transitions the rows are

    def _transitions(self) -> tuple[Pairs, Pairs]:
        """Each row's first and last transition, which differ for an n-step target."""
        log, here, following = self._log, self._here, self._next
        arrivals = following.nexts | following.returned | following.restarts
        both = here.found & following.anywhere
        self._see_whether_overwritten()
        if both.sum() < FEWEST_ROWS // 2 or self.faults:
            # A next state that the log lacks may be a model's, with an action and an end of its own.
            unknown = here.where(
                (self._pooled.nexts[here.rows] == UNKNOWN) & (not self.latest.bootstrap)
            )
            return unknown, unknown
        consistent = here & arrivals
        if consistent.found.sum() >= 0.6 * both.sum() and not self._never_moves(both):
            self._see_whether_raw(consistent)
            # A final observation may have been normalised, dropped or replaced.
            lost = ~following.anywhere[here.rows] & (log.ends(here.at) != End.NONE)
            is_all_real = consistent.found.sum() >= 0.9 * both.sum()
            consistent = consistent | here.where(lost & is_all_real)
            return consistent, consistent
        moved, reached, counts = here, consistent, [int(consistent.found.sum())]
        for _ in range(1, _MOST_STEPS_AHEAD):
            moved = moved.moved(log, 1)
            counts.append(int((moved & arrivals).found.sum()))
            reached |= moved & arrivals
        ahead = int(np.argmax(counts)) + 1
        are_same = (self._pooled.states == self._pooled.nexts)[both].mean() >= 0.9
        if (
            ahead > 1
            and not are_same
            and max(counts) >= 0.5 * both.sum()
            and not self._is_one_reward(ahead)
        ):
            self._ahead = ahead
            return here.where(reached.found[here.rows]), reached
        nothing = here.where(here.at < 0)
        # Where states are few, relabelled or mirrored rows may each meet some logged state.
        is_plain = consistent.found.sum() <= (0.3 if both.mean() >= 0.7 else 0.05) * both.sum()
        if (
            both.sum() < FEWEST_ROWS
            or not (is_plain or are_same)
            or self._is_far_ahead(arrivals, both)
        ):
            return nothing, nothing
        anchor = self._blame_states(arrivals, both, both & ~consistent.found)
        return anchor, anchor

    def _never_moves(self, both: Flags) -> bool:
        """In a grid world most states can follow themselves, by a wall, but not all rows do."""
        rows = self._pooled
        if both.sum() < FEWEST_ROWS or (rows.states != rows.nexts)[both].any():
            return False
        stays = (self._here & self._next.returned).at.size / max(1, len(self._here.at))
        return bool(stays < 0.6)

    def _see_whether_overwritten(self) -> None:
        latest, most = (
            self.latest,
            max((stream.count for stream in self._log.streams[-8:]), default=0),
        )
        nexts = latest.nexts[latest.nexts != UNKNOWN]
        distinct, states = len(np.unique(nexts)), len(np.unique(latest.states))
        if 0 < distinct <= most and states >= 8 * distinct and len(nexts) >= 8 * distinct:
            message = (
                f"This batch's {states:,} different states have only {distinct:,} next observation"
                f"{'s' * (distinct > 1)} between them. What was stored without a copy has been overwritten."
            )
            site, locate = self._use_of_state("next"), lambda blame: Stores(blame).of("next")
            self.faults.append(
                Fault(
                    UNREAL, "overwritten", message, "Store a copy of the observation.", site, locate
                )
            )

    def _is_one_reward(self, ahead: int) -> bool:
        """Whether the rows hold one step's reward, so that they are no n-step sums."""
        paid = logged(self._log, self._here, self._log.transitions["reward"].__getitem__)
        fit = alignment.affine_fit(paid, self._pooled.rewards)
        return ahead == 2 and fit is not None and (fit == (1, 0) or np.nanstd(paid) > 0)

    def _is_far_ahead(self, arrivals: Pairs, both: Flags) -> bool:
        rows = self._log.transitions
        first, last = self._here.one()[both], arrivals.one()[both]
        is_same = (rows["env"][first] == rows["env"][last]) & (last >= 0)
        gaps = (rows["time"][last] - rows["time"][first])[is_same]
        gaps = gaps[gaps >= _MOST_STEPS_AHEAD]
        return bool(len(gaps) and np.unique(gaps, return_counts=True)[1].max() >= 0.4 * both.sum())

    def _agreement(self, pairs: Pairs) -> float:
        """How well the rows' actions, rewards and ends fit these transitions."""
        log, rows = self._log, self._pooled
        taken = logged(log, pairs, lambda at: log.transitions["action"][at, 0])
        paid = logged(log, pairs, log.transitions["reward"].__getitem__)
        ended = logged(log, pairs, lambda at: log.ends(at) == End.TERMINATED)
        parts = (taken, rows.actions), (paid, rows.rewards), (ended, rows.factors)
        return sum(abs(correlation(*part)) for part in parts)

    def _blame_states(self, arrivals: Pairs, both: Flags, wrong: Flags) -> Pairs:
        """Says which of the two states is wrong, and returns the transitions that the other gives."""
        log, rows, here = self._log, self._pooled, self._here
        swapped = self._state.nexts & self._next.states
        extent = f"in {wrong.sum():,} of {both.sum():,} rows"
        next_is_right = self._agreement(arrivals) > self._agreement(here) + 0.1
        are_same = (rows.states == rows.nexts)[both].mean() >= 0.9
        part: Part = "state" if next_is_right else "next"
        check, slip, fix, anchor = (
            MISALIGNED,
            "other-rows",
            _SAME_INDEX,
            arrivals if next_is_right else here,
        )
        if are_same and not next_is_right:
            check, slip, fix = TARGET, "present-state", "Bootstrap from the next observation."
            message = f"The target bootstraps from the present state, not the next one, {extent}."
        elif are_same:
            slip, fix = "next-as-state", "Store the observation that the action was chosen from."
            message = f"The state is the observation that the step returned, {extent}."
        elif swapped.found.sum() >= 0.8 * both.sum():
            slip, anchor, part = "swapped", swapped, "state"
            message = f"The state and the next state are swapped, {extent}."
            fix = "Train on the observation before the step, and bootstrap from the one after it."
        else:
            which = (
                "state is not the one that" if next_is_right else "next state is not the one that"
            )
            how = "the action was taken in" if next_is_right else "the action led to"
            message = f"The {which} {how}, {extent}: it is another transition's."
        shown = log.transitions["shown"]
        its = (self._state if part == "state" else self._next).states.one()[wrong]
        at = anchor.one()[wrong]
        right = at if part == "state" else log.step_from(at, 1)
        known = (its >= 0) & (right >= 0)
        what = "state" if part == "state" else "next state"
        evidence = beside_the_log(log, at[known], what, shown[its[known]], shown[right[known]])
        used_at = self._use_of_state(part)
        locate = partial(self._locate_state, part, slip)
        self.faults.append(
            Fault(
                check,
                slip,
                message,
                fix,
                used_at,
                locate,
                evidence=evidence,
                key="states",
                explains=(DIRECTION,),
            )
        )
        return anchor

    def _source(self, part: Part) -> Any:
        latest, rows = self.latest, self._update.rows
        value = latest.bootstrap.value if latest.bootstrap else None
        tensor = latest.regression.prediction if part == "state" and latest.regression else value
        return traced.source if rows and (traced := rows.of(tensor)) else None

    def _use_of_state(self, part: Part) -> Site:
        source = self._source(part)
        return (
            self._update.calls.caller_of(source.layer, source.joined_at)
            if source
            else self.latest.site
        )

    def _locate_state(self, part: Part, slip: str, blame: Blame) -> Site | None:
        source, other = self._source(part), self._source("next" if part == "state" else "state")
        if slip == "swapped":
            return Stores(blame).of("state")
        instead: Part | None = (
            ("next" if part == "state" else "state") if slip != "other-rows" else None
        )
        if source and other and memory_of(source.tensor) == memory_of(other.tensor):
            return None
        if stored := Stores(blame).that_loses(part, instead):
            return stored
        if source is None:
            return None
        if other and instead:
            return blame.where_apart(source.tensor, is_earlier=part == "state")
        return blame.site(blame.first_equal(source.tensor))

    def _see_whether_raw(self, consistent: Pairs) -> None:
        """The script may normalise the state that it stores, and forget the next one."""
        rows = consistent.found
        raw = [found.as_returned[rows].mean() for found in (self._state, self._next)]
        if rows.sum() >= FEWEST_ROWS and min(raw) == 0 and max(raw) > 0.8:
            part: Part = "state" if raw[0] else "next"
            one, other = ("state", "next state")[:: 1 if raw[0] else -1]
            message = (
                f"The {one} is the environment's raw observation, while the {other} is in the form "
                f"that the policy is given, in all {rows.sum():,} rows."
            )
            fix = "Pass both through the same normaliser before they are stored."
            site, locate = self._use_of_state(part), lambda blame: Stores(blame).of(part)
            self.faults.append(Fault(MISALIGNED, "raw", message, fix, site, locate, key="states"))

    # Actions and rewards

    def _compare_actions(self, pairs: Pairs) -> None:
        rows, latest = self._pooled, self.latest
        if rows.columns:
            misfit = alignment.discrete_misfit(self._log, pairs, rows.actions, rows.columns)
        else:
            misfit = alignment.continuous_misfit(self._log, pairs, rows.actions)
        if misfit is True:
            self.checked.append(MISALIGNED)
        # Without a next state to go by, a script may mean to train on actions that it did not take.
        is_bound = np.isfinite(rows.factors).any() or latest.regression is None
        tensor, entry = latest.action or (None, latest.choice.entry if latest.choice else None)
        is_computed = entry is not None and (
            tensor is None or self._graph.from_network(tensor, entry)
        )
        if misfit is False and is_computed and not rows.columns and latest.bootstrap:
            misfit = alignment.computed_afresh(self._log, pairs, rows.actions)
        if is_reworked(self._graph, tensor, entry):
            return
        if not isinstance(misfit, Misfit) or self.faults or not (is_bound or misfit.offset):
            return
        message = f"The value of another action than the one taken is trained, in {misfit.extent}"
        message += "." if misfit.slip == "other-action" else f": it is {misfit.words}."
        fix = "Train the value of the action that the environment was given."
        fault = Fault(MISALIGNED, misfit.slip, message, fix, self._use_of_action(), key="actions")
        fault.locate = None if is_computed else partial(self._locate_part, "action", tensor)
        fault.evidence = misfit.evidence(self._log, pairs, "action")
        self.faults.append(fault)

    def _use_of_action(self) -> Site:
        return self.latest.choice.entry.site if self.latest.choice else self._use_of_state("state")

    def _locate_part(self, part: Part, tensor: Any, blame: Blame) -> Site | None:
        return Stores(blame).that_loses(part) or blame.site(blame.first_equal(tensor))

    def _compare_rewards(self, pairs: Pairs) -> RewardForm | None:
        log, rows, bootstrap = self._log, self._pooled, self.latest.bootstrap
        if self._ahead > 1:
            gamma = self._discount() ** (1 / self._ahead)
            rewards = log.transitions["reward"].__getitem__
            total = sum(gamma**k * logged(log, pairs, rewards, k) for k in range(self._ahead))
            whole = sum(logged(log, pairs, log.ends, k) for k in range(self._ahead)) == End.NONE
            fit = alignment.affine_fit(np.where(whole, total, np.nan), rows.rewards)
            words = f"{fit[0]:.4g} × the {self._ahead}-step return" if fit else ""
            return RewardForm(fit[0], words, int(np.sign(fit[0]))) if fit else None
        form = alignment.reward_form(log, pairs, rows.rewards)
        if not isinstance(form, Misfit):
            return form
        if bootstrap and not self.faults:
            message = f"The reward is not the row's own, in {form.extent}: it is {form.words}."
            fault = Fault(
                MISALIGNED, form.slip, message, _SAME_INDEX, bootstrap.total.site, key="rewards"
            )
            fault.locate = partial(self._locate_part, "reward", bootstrap.reward)
            fault.evidence = form.evidence(log, pairs, "reward")
            self.faults.append(fault)
        return None

    # Ends

    def _discount(self) -> float:
        factors, bootstrap = self._pooled.factors, self.latest.bootstrap
        if (factors > 0).any():
            return float(np.median(factors[factors > 0]))
        return bootstrap.discount or 0.0 if bootstrap else 0.0

    def _compare_ends(self, pairs: Pairs) -> None:
        log, factors = self._log, self._pooled.factors
        ends, at = pairs.agreed(log.ends(pairs.at)), pairs.one()
        stops, goes_on = factors == 0, factors > 0

        def count(rows: Flags) -> int:
            return len(np.unique(at[rows]))

        inside, terminal = ends == End.NONE, ends == End.TERMINATED
        # In a grid world one step may have been seen both to go on and to meet the time limit.
        unended = pairs.agreed(np.isin(log.ends(pairs.at), (End.NONE, End.TRUNCATED))) == 1
        limit, either = ends == End.TRUNCATED, ends == End.EITHER
        for name, rows in (("terminations", terminal), ("time_limits", limit), ("ends", either)):
            if (rows & (stops | goes_on)).any():
                self._ends[name] = "stops" if (rows & stops).any() else "bootstraps"
        if count(unended) >= FEWEST_ROWS // 2:
            self.checked.append(TARGET)
        bootstrap = self.latest.bootstrap
        add = partial(self._add_end_fault, pairs)
        if (unended & stops).sum() >= max(0.8 * unended.sum(), FEWEST_ROWS // 2):
            if count((terminal | either | limit) & goes_on) or (
                bootstrap and bootstrap.mask and bootstrap.discount
            ):
                wrong = unended & stops | terminal & goes_on
                what = "The end mask is inverted: the target is the bare reward where the episode goes on"
                what += ", and bootstraps where it has ended" * bool((terminal & goes_on).any())
                add("mask-inverted", wrong, what, _MASK, self._locate_mask)
            if self._ahead == 1:
                self._see_time_limits(pairs, limit & goes_on, inverted=True)
            return
        if (
            count(terminal & goes_on) >= 2
            and 2 <= count(inside & stops) < 0.5 * count(inside)
            and self._ahead == 1
        ):
            what = "The end flags are other rows': some targets stop where the episode goes on, and bootstrap where it has terminated"
            mask = bootstrap.mask[0] if bootstrap and bootstrap.mask else None
            add(
                "other-rows",
                terminal & goes_on | inside & stops,
                what,
                _SAME_INDEX,
                partial(self._locate_flags, mask),
                MISALIGNED,
            )
        elif count(terminal & goes_on) >= 2 and not (terminal & stops).any():
            what = "The end mask is missing: the target bootstraps past a termination"
            locate = (
                (lambda blame: Stores(blame).of_end_flag())
                if bootstrap and bootstrap.mask
                else None
            )
            add("mask-missing", terminal & goes_on, what, _MASK, locate)
        elif (
            count(either & goes_on) >= 3
            and not stops.any()
            and bootstrap
            and not bootstrap.mask
            and self._lengths_differ(at[either])
        ):
            what = "The end mask is missing: the target bootstraps past every end, early ones too"
            add("mask-missing", either & goes_on, what, _MASK, None)
        elif self._ahead == 1 and (crosses := self._into_next_episode(pairs) & goes_on).any():
            what = "The target bootstraps from the next episode's first observation"
            fix = "At a time limit, store the final observation as the next one."
            add(
                "next-episode",
                crosses,
                what,
                fix,
                lambda blame: Stores(blame).of_next_observation(),
            )
        self._see_time_limits(
            pairs, limit & stops if not (limit & goes_on).any() else limit & False
        )

    def _lengths_differ(self, at: Any) -> bool:
        """Whether those episodes ended after different numbers of steps, as no time limit's do."""
        rows = self._log.transitions
        first = rows[at[0]]
        own = (rows["stream"] == first["stream"]) & (rows["env"] == first["env"])
        return len(np.unique(np.diff(rows["time"][own & (rows["end"] != End.NONE)]))) > 2

    def _into_next_episode(self, pairs: Pairs) -> Flags:
        return (pairs & self._next.restarts).found & ~(pairs & self._next.nexts).found

    def _see_time_limits(self, pairs: Pairs, wrong: Flags, inverted: bool = False) -> None:
        if wrong.any():
            what = "A time limit counts as an end, so the critic learns that the state there is worth nothing"
            fix = "Mask by `terminated` alone. If the time limit is part of the task, this is right as it is."
            self._add_end_fault(pairs, "time-limit", wrong, what, fix, self._locate_limit_flag)
            self.faults[-1].severity, self.faults[-1].key = "warning", "time limits"

    def _add_end_fault(
        self,
        pairs: Pairs,
        slip: str,
        wrong: Flags,
        what: str,
        fix: str,
        locate: Any,
        check: Check = TARGET,
    ) -> None:
        rows, bootstrap = self._pooled, self.latest.bootstrap
        right = self._recomputed(pairs, rows.rewards)
        message = f"{what} ({wrong.sum():,} of {pairs.found.sum():,} rows)."
        if slip == "next-episode":
            right = np.full_like(right, np.nan)
        elif np.isfinite(gap := np.abs(right - rows.targets)[wrong]).any():
            message += f" Those targets are off by {np.nanmean(gap):.3g} on average, a whole γ × the next value, which grows as the critic learns."
        evidence = beside_the_log(
            self._log, pairs.one()[wrong], "target", rows.targets[wrong], right[wrong]
        )
        site = (
            (bootstrap.mask[1] if bootstrap.mask else bootstrap.total).site
            if bootstrap
            else self.latest.site
        )
        if (bootstrap is None and locate is None) or (
            bootstrap is None and slip == "mask-inverted"
        ):
            locate = self._locate_target
        self.faults.append(
            Fault(check, slip, message, fix, site, locate, evidence=evidence, key="ends")
        )

    def _recomputed(self, pairs: Pairs, rewards: Floats) -> Floats:
        """From the logged ends, with the script's own γ and values."""
        ends, rows = pairs.agreed(self._log.ends(pairs.at)), self._pooled
        factors = np.where(ends == End.TERMINATED, 0, self._discount())
        factors = np.where((ends == End.EITHER) | (self._ahead > 1), rows.factors, factors)
        return np.where(
            np.isnan(ends), np.nan, rewards + np.where(factors == 0, 0, factors * rows.values)
        )

    def _locate_target(self, blame: Blame) -> Site | None:
        targets = self._pooled.targets[-64:]
        return blame.site(blame.first_holding(targets[-8:], 2e-6 * np.abs(targets).max()))

    def _locate_mask(self, blame: Blame) -> Site | None:
        """A line that computes the mask, if that is not the line that applies it."""
        bootstrap = self.latest.bootstrap
        maker = self._graph.maker(bootstrap.mask[0]) if bootstrap and bootstrap.mask else None
        if maker and maker.op.pointwise and not only_moves(maker):
            return maker.site
        return None

    def _locate_flags(self, mask: Any, blame: Blame) -> Site | None:
        flags = numbers(mask) if mask is not None else None
        places = (
            [] if flags is None else [blame.first_equal(form) for form in (flags != 0, flags == 0)]
        )
        return Stores(blame).that_loses("end") or blame.site(
            min((p for p in places if p is not None), default=None)
        )

    def _locate_limit_flag(self, blame: Blame) -> Site | None:
        bootstrap = self.latest.bootstrap
        behind = (
            self._graph.behind(bootstrap.mask[0])
            if bootstrap and bootstrap.mask and hasattr(bootstrap.mask[0], "shape")
            else []
        )
        merges = [e for e in behind if e.op.name in ("logical_or", "bitwise_or", "maximum")]
        return merges[0].site if merges else Stores(blame).of_end_flag()

    # What the tape shows without the log

    def _see_structure(self, form: RewardForm | None) -> None:
        graph, bootstrap = self._graph, self.latest.bootstrap
        rewards = self._pooled.rewards
        self.sign = (
            form.sign
            if form
            else int(not self._log.streams and np.nanmax(rewards) <= 0 and np.nanmin(rewards) < 0)
        )
        if bootstrap is None:
            return
        gradient = (
            numbers(graph.trace.gradient_at(bootstrap.value))
            if bootstrap.value.requires_grad
            else None
        )
        if gradient is not None and gradient.any():
            message = (
                "Gradients flow through the bootstrap, so the loss also pulls the next state's value "
                f"towards the present one's, with {self._discount():.0%} of the force."
            )
            fix = "Compute the target under torch.no_grad(), or detach it."
            self.faults.append(
                Fault(
                    TARGET,
                    "gradient",
                    message,
                    fix,
                    bootstrap.total.site,
                    severity="warning",
                    key="gradient",
                )
            )
        self._entropy = entropy_in(graph, bootstrap)
        if self._entropy and self._entropy[0] * self.sign < 0:
            site = self._entropy[1].site
            size = np.abs(numbers(self._entropy[1].inputs[1])).mean()  # type: ignore[arg-type]
            message = f"The entropy bonus in the target has the wrong sign: α · log π is added, and not subtracted. That term is {size:.3g} on average."
            fix = "Use reward + γ · (Q′ − α · log π)."
            self.faults.append(Fault(TARGET, "entropy-sign", message, fix, site, key="entropy"))
        self._see_next_action()

    def _see_next_action(self) -> None:
        """The best next action may be taken as the worst, or be chosen in the present state."""
        graph, rows, latest = self._graph, self._update.rows, self.latest
        assert latest.bootstrap is not None
        value, reader = latest.bootstrap.value, latest.bootstrap.value_reader
        for entry in graph.behind(value, reader):
            if "min" in entry.op.name and _is_over_actions(graph, entry, latest.columns):
                self.least_at = entry.site
        sources = [self._source(part) for part in ("state", "next")]
        if rows is None or None in sources or any(fault.key == "states" for fault in self.faults):
            return
        present, following = (rows.keys(source.tensor) for source in sources)
        if np.array_equal(present, following) or len(latest.states) < 4:
            return
        for entry in graph.behind(value, reader, past_layers=True):
            traced = rows.of(graph.layers.get(entry.index))
            if (
                traced
                and not traced.depth
                and np.array_equal(rows.keys(traced.source.tensor), present)
            ):
                message = (
                    "The target's next action is chosen in the present state, and then valued in the "
                    f"next one, in all {len(latest.states):,} rows."
                )
                site = self._update.calls.caller_of(entry)
                fix = "Choose the next action from the next observation."
                self.faults.append(Fault(TARGET, "present-state", message, fix, site, key="states"))
                return

    def _describe(self, pairs: Pairs, form: RewardForm | None) -> None:
        rows, gamma = self._pooled, self._discount() ** (1 / self._ahead)
        value = "Q′(next)" if rows.columns or self.latest.action else "V(next)"
        if self._entropy:
            value = f"({value} {'−' if self._entropy[0] > 0 else '+'} α · log π)"
        power = f"^{self._ahead}" if self._ahead > 1 else ""
        reward = form.words if form else "the script's own reward"
        said = [f"Target = {reward} + {gamma:.4g}{power} × {value}"]
        said += [_END_WORDS[name, how] for name, how in sorted(self._ends.items())]
        unseen = (
            []
            if "ends" in self._ends
            else [
                w
                for n, w in (("terminations", "termination"), ("time_limits", "time limit"))
                if n not in self._ends
            ]
        )
        self.words = (
            "; ".join(said)
            + "."
            + f" No {' or '.join(unseen)} was among the matched rows."
            * bool(unseen and pairs.found.any())
        )
        ends = pairs.agreed(self._log.ends(pairs.at))
        rewards = rows.rewards
        self.figures = {
            "gamma": round(gamma, 5),
            "steps": self._ahead,
            "reward_scale": form and form.scale and float(f"{form.scale:.5g}"),
            "terminations": self._ends.get("terminations", self._ends.get("ends", "unseen")),
            "time_limits": self._ends.get("time_limits", "unseen"),
            "plot": points(
                np.nan_to_num(ends),
                script=rows.targets,
                recomputed=self._recomputed(pairs, rewards),
            ),
        }


_END_WORDS = {
    ("terminations", "stops"): "0 after a termination",
    ("terminations", "bootstraps"): "bootstraps at terminations",
    ("time_limits", "stops"): "0 after a time limit",
    ("time_limits", "bootstraps"): "bootstraps at time limits",
    ("ends", "stops"): "0 after an end of unknown kind",
    ("ends", "bootstraps"): "bootstraps at ends of unknown kind",
}


def _is_over_actions(graph: Graph, entry: Entry, columns: int) -> bool:
    """Whether it reduces a network's table along its actions, and not over several critics."""
    table, axes = entry.inputs[0], entry.args[1:2]
    maker = graph.maker(table, entry)
    if len(entry.inputs) > 1 or maker is None or maker.op.name in ("cat", "stack", "neg"):
        return False
    last = (-1, table.dim() - 1, [-1], [table.dim() - 1])
    return table.shape[-1:] == (columns,) and bool(axes) and axes[0] in last
