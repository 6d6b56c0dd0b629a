"""Agents acting in an adapter, for training or for fresh episodes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from workbench.core.errors import InputError, RowError
from workbench.core.findings import Finding
from workbench.cuda.target import Target
from workbench.envs.adapter import ByRole, EnvAdapter, KernelAdapter, Observation, Outcome, width
from workbench.envs.gymnasium_adapter import GymnasiumAdapter
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.kernel.races import find_race
from workbench.envs.opening import factory_for, named_factory
from workbench.envs.registry import ENVIRONMENTS, make_env
from workbench.envs.roles import head_sizes
from workbench.learn.learner import UnsoundError
from workbench.learn.on_policy.actors import Actor, Draw, UnusableOutputError
from workbench.learn.on_policy.role import RoleLearner
from workbench.learn.on_policy.settings import OnPolicySettings
from workbench.learn.on_policy.unsound import first_unsound
from workbench.learn.ranks import Ranks
from workbench.learn.seeds import derived_seed
from workbench.samplers.catalogue import OURS


class Step(NamedTuple):
    sight: Observation
    outputs: ByRole
    draws: dict[str, Draw]
    outcome: Outcome


def adapter_opener(settings: OnPolicySettings, target: Target) -> Callable[[int], EnvAdapter]:
    """Gives a function of the number of copies. The user's file is loaded only once."""
    name, options = settings.environment
    if name in ENVIRONMENTS:
        return lambda copies: KernelAdapter(make_env(name, copies, 0, target.name, **options))
    found = named_factory(name)

    def open_own(copies: int) -> EnvAdapter:
        make = factory_for(found, copies, target.name)
        env = make()
        if not isinstance(env, KernelEnv):
            return GymnasiumAdapter(env, make, copies, target.device)
        if env.device != target.device:
            raise InputError(
                f"The environment is on {env.device}, but training is on {target.device}. "
                "Let its factory take `device`, and pass that on."
            )
        return KernelAdapter(env)

    return open_own


def first_look(adapter: EnvAdapter, settings: OnPolicySettings, ranks: Ranks) -> list[Finding]:
    """What is amiss with the environment before training. A race is harmless on a CPU."""
    mine = "; ".join(
        f"{role.name or 'its agent'} with {width(role)} inputs and "
        f"{head_sizes(role.action_space) or role.action_space.shape} actions"
        for role in adapter.roles
    )
    for rank, theirs in enumerate(everyones := ranks.gather(mine)):
        if theirs != everyones[0]:
            raise InputError(
                f"The ranks train the same networks, but rank 0's environment has {everyones[0]}, "
                f"and rank {rank}'s has {theirs}. Only the numbers of agents may differ."
            )
    is_own_kernel = (
        isinstance(adapter.env, KernelEnv) and settings.environment[0] not in ENVIRONMENTS
    )
    if not (is_own_kernel and (race := find_race(adapter.env))):
        return []
    return [replace(race, severity="warning") if adapter.env.device.type == "cpu" else race]


class Stepper:
    """`limits` are masks beyond the environment's own, and may be replaced at any time."""

    def __init__(
        self,
        adapter: EnvAdapter,
        learners: Mapping[str, RoleLearner],
        target: Target,
        seed: int,
        sampler: str | Callable[..., Any] = OURS,
    ) -> None:
        self.adapter, self._learners, self._seed = adapter, learners, seed
        self.limits: ByRole = {}
        self.actors = {
            name: Actor(learner.heads, target, derived_seed(seed, "actions", name), sampler)
            for name, learner in learners.items()
        }
        self._boxes = {
            role.name: _Box(role.action_space, target.device)
            for role in adapter.roles
            if isinstance(role.action_space, spaces.Box)
        }
        self.restart()

    def restart(self, *labels: object) -> None:
        self.sight = self.adapter.reset(derived_seed(self._seed, "episodes", *labels))

    def each(self, count: int, first_step: int) -> Iterator[Step]:
        """If the sampler refuses a row, raises UnsoundError with the cause, or else RowError."""
        steps: list[Step] = []
        try:
            for _ in range(count):
                steps.append(self._step())
                yield steps[-1]
            self.adapter.check()
            for actor in self.actors.values():
                actor.check()
        except (RowError, UnusableOutputError) as error:
            self.require_sound(steps, first_step)
            raise RowError(str(error) or "It is not finite.") from error

    def require_sound(self, steps: list[Step], first_step: int) -> None:
        sights = [*(step.sight for step in steps), self._limited(self.sight)]
        outcomes = [step.outcome for step in steps]
        if finding := first_unsound(self.adapter, self._learners, sights, outcomes, first_step):
            raise UnsoundError(finding)

    @torch.no_grad()
    def _step(self) -> Step:
        sight, outputs, draws, actions = self._limited(self.sight), {}, {}, {}
        for name, learner in self._learners.items():
            obs, pinned = sight.obs[name], learner.plan.pinned
            if pinned is not None:
                shape = (*obs.shape[:2], learner.heads.count)
                draws[name] = Draw(obs.new_full(shape, pinned, dtype=torch.int32))
            else:
                outputs[name] = learner.outputs(obs)
                log_std, mask = learner.networks.log_std, sight.masks.get(name)
                draws[name] = self.actors[name].draw(outputs[name], log_std, mask)
            drawn = draws[name].actions
            actions[name] = self._boxes[name].fit(drawn) if name in self._boxes else drawn
        outcome = self.adapter.step(actions)
        self.sight = outcome.observation
        return Step(sight, outputs, draws, outcome)

    def _limited(self, sight: Observation) -> Observation:
        if not self.limits:
            return sight
        both = {name: mask & sight.masks.get(name, True) for name, mask in self.limits.items()}
        return Observation(sight.obs, sight.masks | both)


class _Box:
    """The policy acts from −1 to 1 where both bounds are finite. It learns from what it drew."""

    def __init__(self, space: spaces.Box, device: torch.device) -> None:
        self._low, self._high = (
            torch.tensor(x.ravel(), device=device) for x in (space.low, space.high)
        )
        half = self._high / 2 - self._low / 2
        bounded = half < 1e30
        self._middle = torch.where(bounded, self._low + half, 0)
        self._half = torch.where(bounded, half, 1)

    def fit(self, drawn: torch.Tensor) -> torch.Tensor:
        return (self._middle + self._half * drawn).clamp(self._low, self._high)
