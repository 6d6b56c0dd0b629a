"""Finds a policy that is given an old observation, and an agent that takes its worst action."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

from workbench.core.checks import Check
from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.watching.events import EnvReset, on
from workbench.watching.learning.accusing import Fault, LearningRule
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.calls import Call, Stack, users_stack
from workbench.watching.learning.keys import UNKNOWN, Keys, keys_of
from workbench.watching.learning.log import Stream
from workbench.watching.learning.reader import CriticUnderstood, StepsLogged
from workbench.watching.learning.steps import Chunk
from workbench.watching.learning.stores import Stores
from workbench.watching.learning.trail import Trail
from workbench.watching.rules.learning.checks import DIRECTION, MISALIGNED, STALE, TARGET, UNREAL
from workbench.watching.rules.ratio.rule import RATIO
from workbench.watching.sites import Site

WORST = Check(
    code="acting.worst",
    severities=("error",),
    commands=("watch",),
    summary="The agent takes the action that its own values rank worst.",
    explanation="""
        Far more of its actions are the lowest of the network's values than the highest (p < 10⁻⁶),
        and that network is trained on the rewards. A network of costs is not accused.
    """,
    bad="action = q(obs).argmin()",
    good="action = q(obs).argmax()",
    unchecked="no network whose target is understood was seen to choose discrete actions",
)

_FEWEST_STEPS = 12
_FEWEST_LATE_STEPS = 100
_REMEMBERED_STEPS = 8
_RESETS_UNTIL = 50_000
_RARE = 1e-6


@dataclass
class _Inputs:
    """What one environment's policy has been given."""

    steps: Counter[str] = field(default_factory=Counter)
    """By whether it was `present`, the `last` before that, `old`, `unchanged` or `other`."""
    after_resets: Counter[str] = field(default_factory=Counter)
    after_updates: Counter[str] = field(default_factory=Counter)
    update: int = 0
    earlier: list[Keys] = field(default_factory=list)
    """The latest observations, newest last."""
    stale: Keys | None = None
    """The last observation that the policy was given."""
    given: list[Keys] = field(default_factory=list)
    site: Site = field(default_factory=Site)
    was_reset: bool = False


class Acting(LearningRule):
    """Compares what the networks were given and answered with the step that followed."""

    checks = (STALE, WORST)

    def setup(self) -> None:
        self._inputs: dict[int, _Inputs] = defaultdict(_Inputs)
        self._ranks: dict[int, Counter[str]] = defaultdict(Counter)
        """By head: how often the action was its `best`, and its `worst`."""
        self._asked_at: dict[int, Site] = {}
        self._critics: dict[int, CriticUnderstood] = {}
        self._reset_site = Site()
        self._trail: Trail | None = None

    @on(EnvReset)
    def see_reset(self, reset: EnvReset) -> None:
        if self.clock.env_steps < _RESETS_UNTIL:
            # A wrapper or a subclass passes the call on.
            lines = [line for code, line in users_stack() if code.co_name != "reset"]
            self._reset_site = reset.site._replace(own=lines[0]) if lines else reset.site

    @on(CriticUnderstood)
    def see_critic(self, critic: CriticUnderstood) -> None:
        self._critics |= dict.fromkeys(critic.heads, critic)
        self._judge_ranks()

    @on(StepsLogged)
    def see_steps(self, event: StepsLogged) -> None:
        self._trail = event.trail
        if any(step.calls for step in event.chunk.steps):
            inputs = self._inputs[min(event.stream.number, 64)]
            self._sort_inputs(inputs, event.stream, event.chunk)
            self._judge_inputs(inputs, Blame([], event.trail))
            self._rank_actions(event.chunk)
            self._judge_ranks()

    def _sort_inputs(self, inputs: _Inputs, stream: Stream, chunk: Chunk) -> None:
        returned = stream.last.returned[-1] if stream.last else None
        for t, step in enumerate(chunk.steps):
            state = chunk.states[t]
            was_reset = returned is not None and _is_most((state != returned).any(-1))
            if was_reset and returned is not None:
                inputs.earlier.append(returned)
            given = [keys for call in step.calls for keys in _keys_given(call, state, inputs)]
            has_changed = inputs.earlier and _is_most((state != inputs.earlier[-1]).any(-1))
            if given and (state != UNKNOWN).all() and has_changed:
                kind = _kind_of_input(given, state, inputs)
                inputs.steps[kind] += 1
                inputs.after_resets[kind] += was_reset
                is_first = step.update != inputs.update and not was_reset
                inputs.after_updates[kind] += is_first
                if kind in ("last", "old", "unchanged") or (is_first and kind == "other"):
                    inputs.site = _calling_line(step.calls[0], step.stack)
            shown = (each for each in (state, *inputs.earlier) if _shows(given, each))
            if given and (seen := next(shown, None)) is not None:
                inputs.stale = seen
            elif was_reset and not given:  # It may act at random first, and on this later.
                inputs.stale = state
            inputs.update = step.update
            inputs.given = given or inputs.given
            inputs.earlier = [*inputs.earlier[-_REMEMBERED_STEPS:], state]
            returned = chunk.returned[t]

    def _judge_inputs(self, inputs: _Inputs, blame: Blame) -> None:
        steps, total = inputs.steps, inputs.steps.total()
        stale = steps["old"] + steps["unchanged"]
        # While it acts at random, a script may run a network on the state that it has just left.
        if (
            steps["present"] > inputs.after_resets["present"]
            and steps["last"] > stale + inputs.after_resets["last"]
        ):
            self.withdraw(STALE)
        elif (self.clock.step and total >= _FEWEST_LATE_STEPS) or stale > steps["last"]:
            stale += steps["last"]
        after_resets = inputs.after_resets["old"] + inputs.after_resets["last"]
        if total < _FEWEST_STEPS:
            return
        if (
            stale >= _FEWEST_STEPS
            and stale >= 0.5 * total
            and steps["present"] <= inputs.after_resets["present"] + 0.1 * total
        ):
            message = (
                f"The policy is given an old observation: at {stale:,} of {total:,} steps the "
                "environment had moved on, and no network saw where it was."
            )
            fix = "After each step, carry the observation that it returned over to the next."
            fault = Fault(STALE, "stale", message, fix, inputs.site)
            fault.locate = lambda blame: Stores(blame).that_drops_the_observation()
            fault.explains = MISALIGNED, UNREAL, RETURNS, BOUNDARY, DIRECTION, RATIO
            self.accuse(fault, blame)
        elif after_resets == inputs.after_resets.total() >= 3 and steps["present"] >= 0.5 * total:
            message = (
                f"After each of {after_resets:,} resets the policy was given the last observation "
                "of the episode before, and not the one that the reset returned."
            )
            fix = "Keep the result: obs, info = env.reset()."
            fault = Fault(STALE, "reset-dropped", message, fix, self._reset_site)
            fault.explains = MISALIGNED, UNREAL
            self.accuse(fault, blame)
        elif _forgets_at_updates(inputs):
            message = (
                f"At the first step of each of {inputs.after_updates.total():,} rollouts the "
                "policy was given another observation than the present one, as it was at all "
                "other steps."
            )
            fix = "Carry the last observation of a rollout over to the start of the next."
            fault = Fault(STALE, "not-carried", message, fix, inputs.site)
            fault.explains = MISALIGNED, UNREAL
            self.accuse(fault, blame)
        elif steps["present"] >= 0.5 * total:
            self.mark_checked(STALE)
            words = (
                f"The policy was given the present observation at {steps['present']:,} of "
                f"{total:,} steps."
            )
            self.understanding.say("acting", words)
        elif not self.understanding.get("acting"):
            words = "The policy is given something computed from the observations."
            self.understanding.say("acting", words)
            self.findings.not_checked[STALE.code] = (
                "the script changes observations before its networks get them, so only an input "
                "that never changes would be noticed"
            )
        if STALE.code in self.findings.checked:
            self.findings.not_checked.pop(STALE.code, None)

    def _rank_actions(self, chunk: Chunk) -> None:
        if np.isfinite(chunk.actions[..., 1]).any() or (chunk.actions[..., 0] % 1 != 0).any():
            return
        tables: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        for t, step in enumerate(chunk.steps):
            for call in step.calls:
                for head, output in call.outputs.items():
                    if output.numel() > call.rows:
                        tables[head][t] = output.reshape(call.rows, -1)
                        if head not in self._asked_at:
                            lines = (line for code, line in call.stack if code.co_name != "forward")
                            self._asked_at[head] = Site(next(lines, None))
        for head, by_time in tables.items():
            table = torch.stack(list(by_time.values())).float().cpu().numpy()
            actions = chunk.actions[list(by_time), :, 0]
            ranked = table.max(-1) > table.min(-1)
            self._ranks[head]["best"] += int((ranked & (actions == table.argmax(-1))).sum())
            self._ranks[head]["worst"] += int((ranked & (actions == table.argmin(-1))).sum())
            self._ranks[head]["columns"] = table.shape[-1]
            self._ranks[head]["all"] += int(ranked.sum())

    def _judge_ranks(self) -> None:
        for head, ranks in self._ranks.items():
            best, worst, total = ranks["best"], ranks["worst"], ranks["all"]
            critic = self._critics.get(head)
            if not (critic and critic.sign == 1 and critic.columns == ranks["columns"]):
                continue
            if best + worst < 20 or self._trail is None:
                continue
            # Hoeffding's bound, if the two were equally likely.
            is_clear = math.exp(-((worst - best) ** 2) / (2 * (best + worst))) < _RARE
            least_at = critic.least_at
            if is_clear and worst > best and not least_at:
                message = (
                    f"The agent takes the action that its own values rank worst: {worst:,} of "
                    f"{total:,} actions had the lowest value, and {best:,} the highest."
                )
                fault = Fault(WORST, "worst", message, "Act by argmax.", self._asked_at[head])
                fault.locate = _chooses_the_action
                self.accuse(fault, Blame([], self._trail))
            elif is_clear and best > worst and least_at:
                message = (
                    "The target bootstraps from the next state's lowest value, while the "
                    f"agent acts by the highest ({best:,} of {total:,} actions)."
                )
                fault = Fault(TARGET, "worst-action", message, "Take the maximum.", least_at)
                self.accuse(fault, Blame([], self._trail))
            elif is_clear:
                self.mark_checked(WORST)


def _keys_given(call: Call, state: Keys, inputs: _Inputs) -> list[Keys]:
    """The script may add features to the observation. An input of only 0 or 1 is no observation."""
    for observation in [state] if inputs.stale is None else [state, inputs.stale]:
        if edges := [edge for edge in call.edges if _shows([edge], observation)]:
            return edges[:1]
    if call.keys is None or (not inputs.steps["present"] and _is_blank(call, state)):
        return []
    return [call.keys]


def _is_blank(call: Call, state: Keys) -> bool:
    first = call.keys[0] if call.keys is not None else UNKNOWN
    return first in _blank_keys(call.width) and first not in state


@cache
def _blank_keys(width: int) -> list[int]:
    return keys_of(torch.arange(2.0)[:, None].expand(2, width)).tolist()


def _forgets_at_updates(inputs: _Inputs) -> bool:
    first, steps = inputs.after_updates.total(), inputs.steps
    later = steps.total() - first
    return first >= 4 and not inputs.after_updates["present"] and steps["present"] == later > first


def _shows(given: list[Keys], observation: Keys) -> bool:
    """Whether some network was given it, for most environments."""
    return any(_is_most((keys[:, None] == observation).any(-1)) for keys in given)


def _is_most(flags: np.ndarray) -> bool:
    return bool(2 * np.count_nonzero(flags) > flags.size)


def _kind_of_input(given: list[Keys], state: Keys, inputs: _Inputs) -> str:
    if _shows(given, state):
        return "present"
    earlier = inputs.earlier if inputs.stale is None else [*inputs.earlier, inputs.stale]
    # A recurrent or stacking policy may take an old observation beside a form of the new one.
    if all(any(_shows([keys], old) for old in earlier) for keys in given):
        return "last" if _shows(given, inputs.earlier[-1]) else "old"
    before = inputs.given
    unchanged = all(any(np.array_equal(keys, other) for other in before) for keys in given)
    return "unchanged" if unchanged and state.shape[-1] == 1 and len(given[0]) else "other"


def _calling_line(call: Call, stepping: Stack) -> Site:
    """The network's call in the function that steps the environment, or in one above that."""
    codes = {code for code, _ in stepping}
    lines = [line for code, line in call.stack if code in codes] or [line for _, line in call.stack]
    return Site(lines[0] if lines else None)


def _chooses_the_action(blame: Blame) -> Site | None:
    """The first statement that always turns a table of values into the places of its lowest."""
    votes: dict[Site, list[bool]] = {}
    for statement in blame.statements[-4000:]:
        tables = [
            blame.flat(value).reshape(-1, value.shape[-1])
            for value in statement.reads.values()
            if getattr(value, "ndim", 0) and value.shape[-1] > 1 and len(blame.flat(value))
        ]
        if tables and statement.writes:
            pairs = ((out, table) for out in blame.written(statement) for table in tables)
            lowest = any(np.array_equal(out, table.argmin(1)) for out, table in pairs)
            votes.setdefault(statement.site, []).append(lowest)
    return next((site for site, each in votes.items() if len(each) > 3 and all(each)), None)
