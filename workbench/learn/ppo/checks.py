"""The checks of a PPO run: before it starts, on the environment's values, and on the sampler."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.auditing.statistics.draw_sums import sum_draws
from workbench.auditing.statistics.policy_draws import BANDS, PAIRINGS, DrawSums, Judgement
from workbench.core.common_checks import INF, NAN
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Where
from workbench.cuda.backend import Backend
from workbench.cuda.memory import require_memory
from workbench.envs.adapter import EnvAdapter, Observation, Outcome, width
from workbench.envs.checks import EMPTY_MASK
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.kernel.races import find_race
from workbench.envs.registry import ENVIRONMENTS
from workbench.envs.roles import Role, head_sizes
from workbench.learn.ppo.networks import Heads, RoleModel
from workbench.learn.ppo.settings import PPOSettings
from workbench.learn.ranks import Ranks
from workbench.reporting.words import figure
from workbench.samplers.checks import (
    BIAS,
    CORRELATED,
    DUPLICATE,
    FROZEN,
    IMPOSSIBLE_ACTION,
    LOG_PROB,
    OUT_OF_RANGE,
    SERIAL,
    SHIFTED,
    TAIL,
)

CODES = (
    EMPTY_MASK.code,
    *(check.code for check in (IMPOSSIBLE_ACTION, OUT_OF_RANGE, LOG_PROB, BIAS, TAIL)),
    *(check.code for check in (DUPLICATE, CORRELATED, SHIFTED, FROZEN, SERIAL)),
)
_MOST_PROBABILITIES = 2**19  # counted in a rollout; with more, the environments take turns
_NORMAL_BINS = 16
_NONFINITE_FIX = (
    "Look for a division by 0, a root or logarithm of a negative number, or an overflow in the "
    "environment. Its actions were valid."
)


def check_environment(adapter: EnvAdapter, settings: PPOSettings, ranks: Ranks) -> list[Finding]:
    """Refuses ranks whose environments differ, and looks for a race in the user's kernel.

    A CPU runs the agents in turn, so there a race is only a warning.
    """
    mine = "; ".join(
        f"{role.name or 'its agent'} with {width(role)} inputs and "
        f"{head_sizes(role.action_space) or role.action_space.shape} actions"
        for role in adapter.roles
    )
    for rank, theirs in enumerate(by_rank := ranks.gather(mine)):
        if theirs != by_rank[0]:
            raise InputError(
                f"The ranks train the same networks, but rank 0's environment has {by_rank[0]}, "
                f"and rank {rank}'s has {theirs}. Only the numbers of agents may differ."
            )
    is_own_kernel = (
        isinstance(adapter.env, KernelEnv) and settings.environment[0] not in ENVIRONMENTS
    )
    if not (is_own_kernel and (race := find_race(adapter.env))):
        return []
    return [replace(race, severity="warning") if adapter.env.device.type == "cpu" else race]


def require_run_fits(
    backend: Backend, settings: PPOSettings, roles: list[Role], num_envs: int
) -> None:
    """Refuses a run that would not fit in memory, and names the setting to lower."""
    weights, samples = 0, settings.rollout_steps * 6000 * len(roles)
    for role in roles:
        inputs, outputs = width(role), Heads(role.action_space).outputs
        # Two networks, with gradients, Adam's moments and a checkpoint's copy.
        weights += 2 * settings.hidden * (inputs + settings.hidden + outputs) * 4 * 8
        # The rollout, as steps and stacked, and the activations with their gradients.
        hidden = settings.hidden * max(2, 8 // settings.minibatches)
        per_sample = 100 + 4 * (4 * inputs + 8 * outputs + hidden)
        samples += num_envs * settings.rollout_steps * (role.agents or 1) * per_sample
    largest = "num_envs" if num_envs >= settings.rollout_steps else "rollout_steps"
    agents = sum(role.agents or 1 for role in roles)
    require_memory(
        backend,
        weights + samples,
        f"{num_envs:,} environments{f' of {agents:,} agents' * (agents > 1)} × "
        f"{settings.rollout_steps:,} steps with {settings.hidden:,} hidden units",
        "hidden" if weights > samples else largest,
    )


def first_invalid(
    adapter: EnvAdapter,
    models: Mapping[str, RoleModel],
    observations: list[Observation],
    outcomes: list[Outcome],
    first_step: int,
) -> Finding | None:
    """Finds the first value that is not finite, or mask that forbids every action.

    Each observation comes before the outcome with the same index. Steps count those of one
    environment.
    """
    for number, observation in enumerate(observations):
        outcome, step = outcomes[number - 1] if number else None, first_step + number
        for role in adapter.roles:
            values = {"observation": observation.obs[role.name]}
            if outcome and outcome.final_obs:
                final = outcome.final_obs[role.name]
                values["final observation"] = final.where(outcome.truncated[:, None, None], 0)
            if outcome:
                values["reward"] = outcome.rewards[role.name][..., None]
            for what, rows in values.items():
                if not rows.isfinite().all():
                    return _nonfinite(adapter, role, what, rows, step)
        for role in adapter.roles:
            mask, heads = observation.masks.get(role.name), models[role.name].heads
            for group in heads.groups if mask is not None else ():
                if mask is not None and len(empty := (~group.of(mask).any(-1)).nonzero()):
                    env, agent, head = empty[0].tolist()
                    which = f" of head {group.heads.start + head}" * (heads.count > 1)
                    return EMPTY_MASK.error(
                        f"At step {step:,}, the mask of {_who(role, env, agent)} forbids every "
                        f"action{which}.",
                        "Always allow one action, such as doing nothing. True means allowed.",
                        Where(step=step, index=(env, agent)),
                    )
    return None


def _nonfinite(
    adapter: EnvAdapter, role: Role, what: str, rows: torch.Tensor, step: int
) -> Finding:
    env, agent, column = (~rows.isfinite()).nonzero()[0].tolist()
    value = rows[env, agent, column]
    field = role.fields[column] if role.fields else f"obs[{column}]"
    field = "reward" if what == "reward" else field
    part = "" if what == "reward" else f" in the field '{field}'"
    state, who = adapter.nonfinite_state(env), _who(role, env, agent)
    hidden = f" In that environment's state, {state} is not finite now." if state else ""
    return (NAN if value.isnan() else INF).error(
        f"At step {step:,}, the {what} of {who} is {float(value)}{part}.{hidden}",
        _NONFINITE_FIX,
        Where(step=step, index=(env, agent, column)),
        {"stage": "env", "copy": env, "role": role.name, "agent": agent, "field": field},
    )


def _who(role: Role, env: int, agent: int) -> str:
    return f"{role.name or 'agent'} {agent} in " * (role.agents is not None) + f"environment {env}"


class Measurement(NamedTuple):
    """One rollout's sums for each group of heads, and the faults that a single draw proves."""

    sums: list[DrawSums]
    found: list[Finding]


class DrawAudit:
    """Tests one role's sampler on the very actions that the role learns from.

    Tensors are [steps, envs, agents, ...]. `audits` counts the groups of heads in the whole run,
    which divide its chance of a false alarm among them.
    """

    def __init__(self, role: str, heads: Heads, audits: int) -> None:
        self._role, self._heads, self._audits = role, heads, audits
        sizes = [group.size for group in heads.groups] or [_NORMAL_BINS]
        self._sums = [
            DrawSums(np.zeros((2, len(BANDS), size)), np.zeros((2, len(PAIRINGS))))
            for size in sizes
        ]
        self._found: dict[str, Finding] = {}
        self._rollouts = 0

    def measure(
        self, tables: list[torch.Tensor], actions: torch.Tensor, masked: bool = True
    ) -> Measurement:
        """Counts discrete draws. `tables` are the log-probabilities of each group of heads."""
        sums, found = [], []
        for group, table in zip(self._heads.groups, tables, strict=True):
            drawn = actions[..., group.heads, None]
            if masked and (impossible := table.gather(-1, drawn) < -1e29).any():
                found.append(self._impossible(impossible, drawn, group.heads.start))
            envs = self._turn(table)
            sums.append(sum_draws(table[:, envs].exp().flatten(2, 3), drawn[:, envs].flatten(2, 3)))
        return Measurement(sums, found)

    def measure_normal(self, scores: torch.Tensor) -> Measurement:
        """Counts standard normal draws, binned into equally likely actions."""
        ranks = torch.special.ndtr(scores[:, self._turn(scores, _NORMAL_BINS)].flatten(2))
        drawn = (ranks * _NORMAL_BINS).long().clamp(0, _NORMAL_BINS - 1)[..., None]
        probs = ranks.new_full((*ranks.shape, _NORMAL_BINS), 1 / _NORMAL_BINS)
        return Measurement([sum_draws(probs, drawn)], [])

    def compare_log_probs(self, claimed: torch.Tensor, true: torch.Tensor) -> list[Finding]:
        wrong = ~((claimed - true).abs() <= 1e-3 + 1e-3 * true.abs()) & (true > -80)
        if not wrong.any():
            return []
        at = tuple(wrong.nonzero()[0].tolist())
        message = (
            f"For {self._agent(at)}, the sampler returned the log-probability "
            f"{figure(claimed[at], 4)}; the policy's is {figure(true[at], 4)}. "
            "PPO's ratio starts from the wrong one."
        )
        fix = (
            "Draw from the probabilities given, and return the natural logarithm of the drawn one."
        )
        return [LOG_PROB.error(message, fix, Where(index=at[1:]))]

    def add(self, measured: list[Measurement]) -> float:
        """Takes every rank's measurements. Returns the evidence so far; 1 is the alarm."""
        self._rollouts += 1
        for sums, found in measured:
            for total, part in zip(self._sums, sums, strict=True):
                total.counts[...] += part.counts
                total.pairs[...] += part.pairs
            for finding in found:
                self._found.setdefault(finding.code, finding)
        judgements = [Judgement(sums, self._audits) for sums in self._sums]
        number = int(np.argmax([judgement.alarm for judgement in judgements]))
        explained = self._found.keys() - {LOG_PROB.code}  # A bias may be behind that one.
        if not explained and (fault := judgements[number].finding(self._subject(number))):
            self._found[fault.code] = fault
        return judgements[number].alarm

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    @property
    def draws(self) -> int:
        return int(sum(sums.counts[0, 0].sum() for sums in self._sums))

    def state_dict(self) -> dict[str, Any]:
        sums = [[torch.tensor(part) for part in sums] for sums in self._sums]
        return {"sums": sums, "rollouts": self._rollouts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = [DrawSums(*(part.numpy() for part in sums)) for sums in state["sums"]]
        self._rollouts = state["rollouts"]

    def _turn(self, values: torch.Tensor, weight: int = 1) -> slice:
        """Chooses the environments whose draws are counted in this rollout."""
        num_envs = values.shape[1]
        count = min(num_envs, max(2, _MOST_PROBABILITIES * num_envs // (values.numel() * weight)))
        first = self._rollouts * count % (num_envs - count + 1)
        return slice(first, first + count)

    def _subject(self, number: int) -> str:
        subject = f"the {self._role} role" if self._role else "this run"
        if len(self._heads.groups) < 2:
            return subject
        heads = self._heads.groups[number].heads
        more = f"s {heads.start} to {heads.stop - 1}"
        return f"{subject}'s head{more if heads.stop > heads.start + 1 else f' {heads.start}'}"

    def _agent(self, at: tuple[int, ...]) -> str:
        return f"{self._role or 'agent'} {at[2]} of environment {at[1]}"

    def _impossible(self, impossible: torch.Tensor, drawn: torch.Tensor, first: int) -> Finding:
        at = tuple(impossible.nonzero()[0].tolist())
        head = f" of head {first + at[3]}" * (self._heads.count > 1)
        return IMPOSSIBLE_ACTION.error(
            f"The sampler drew action {int(drawn[at])}{head} for {self._agent(at)}, although it "
            f"was masked. That happened {int(impossible.sum()):,} times in one rollout.",
            "An action with probability 0 must never be drawn: skip those in the search.",
            Where(index=at[1:3]),
        )


def out_of_range(drawn: torch.Tensor, outside: torch.Tensor, size: int) -> Finding:
    env, thread = outside.nonzero()[0].tolist()
    return OUT_OF_RANGE.error(
        f"The sampler drew action {int(drawn[env, thread])} for thread {thread} of environment "
        f"{env}; the actions are 0 to {size - 1}.",
        "Stop the search at the last action whose probability is above 0.",
        Where(index=(env, thread)),
    )
