"""Playing the policies in environments: a step, a role's rollout, and evaluation episodes."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from workbench.core.errors import InputError, RowError, SettingError, WorkbenchError
from workbench.cuda.backend import Backend
from workbench.envs.adapter import (
    ByRole,
    EnvAdapter,
    KernelAdapter,
    Observation,
    Outcome,
    open_adapter,
)
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.opening import factory_for, named_factory
from workbench.envs.registry import ENVIRONMENTS, make_env
from workbench.learn.learner import InvalidRunError
from workbench.learn.ppo.checks import DrawAudit, Measurement, first_invalid, out_of_range
from workbench.learn.ppo.networks import Heads, RoleModel
from workbench.learn.ppo.settings import PPOSettings
from workbench.learn.returns import finished_returns
from workbench.learn.seeds import derived_seed
from workbench.samplers.catalogue import OURS
from workbench.samplers.categorical import Sampler
from workbench.samplers.gallery import GallerySampler
from workbench.samplers.gaussian import GaussianSampler
from workbench.samplers.loading import describe_with_line

RECENT_EPISODES = 100
_MOST_EVALUATED_ENVS, _MOST_EVALUATED_AGENTS = 1000, 20_000  # at a time
_MOST_FRAMES = 1000
_CHUNK = 10  # steps between looks at whether all episodes have ended


class Draw(NamedTuple):
    """The actions that one role drew in one step."""

    actions: torch.Tensor
    """[envs, agents, heads]"""
    claimed_log_probs: torch.Tensor | None = None
    """[envs, agents], if the sampler returns any."""


class Step(NamedTuple):
    """One step of all environments, with what each role saw, computed and drew."""

    observation: Observation
    outputs: ByRole
    draws: dict[str, Draw]
    outcome: Outcome
    state: dict[str, torch.Tensor]
    """The parts of the environments' state that `Runner.kept_state` names, after the step."""


class Rollout(NamedTuple):
    """One role's steps. Each tensor is [steps, envs, agents, ...], and each flag [steps, envs]."""

    obs: torch.Tensor
    masks: torch.Tensor | None
    actions: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: torch.Tensor | None
    idle: torch.Tensor | None
    next_obs: torch.Tensor
    """[envs, agents, ...], after the last step."""

    @property
    def env_outputs(self) -> list[torch.Tensor]:
        """The tensors that came from the environment."""
        parts = (self.obs, self.rewards, self.next_obs, self.final_obs)
        return [part for part in parts if part is not None]


def adapter_opener(settings: PPOSettings, backend: Backend) -> Callable[[int], EnvAdapter]:
    """Returns a function that opens `num_envs` environments. The user's file loads only once."""
    name, options = settings.environment
    if name in ENVIRONMENTS:
        return lambda num_envs: KernelAdapter(make_env(name, num_envs, 0, backend.name, **options))
    found = named_factory(name)

    def open_own(num_envs: int) -> EnvAdapter:
        make = factory_for(found, num_envs, backend.name)
        env = make()
        if isinstance(env, KernelEnv) and env.device != backend.device:
            raise InputError(
                f"The environment is on {env.device}, but training is on {backend.device}. "
                "Let its factory take `device`, and pass that on."
            )
        return open_adapter(env, make, num_envs, backend.device)

    return open_own


class Runner:
    """Steps a batch of environments with actions drawn from each role's policy.

    `extra_masks` apply on top of the environment's own, and may be replaced at any time.
    `kept_state` names the parts of a `KernelEnv`'s state of which each step keeps a copy.
    """

    def __init__(
        self,
        adapter: EnvAdapter,
        models: Mapping[str, RoleModel],
        backend: Backend,
        seed: int,
        sampler: str | Callable[..., Any] = OURS,
    ) -> None:
        self.adapter, self._models, self._seed = adapter, models, seed
        self.extra_masks: ByRole = {}
        self.kept_state: tuple[str, ...] = ()
        self.samplers = {
            name: ActionSampler(model.heads, backend, derived_seed(seed, "actions", name), sampler)
            for name, model in models.items()
        }
        self._boxes = {
            role.name: _BoxScaler(role.action_space, backend.device)
            for role in adapter.roles
            if isinstance(role.action_space, spaces.Box)
        }
        self.reset()

    def reset(self, *labels: object) -> None:
        self.observation = self.adapter.reset(derived_seed(self._seed, "episodes", *labels))

    def steps(self, count: int, first_step: int) -> list[Step]:
        return self.checked(self.unchecked_steps(count), first_step)

    def unchecked_steps(self, count: int) -> Iterator[Step]:
        """Yields `count` steps. With our own sampler and kernels, none waits for the device."""
        return (self._step() for _ in range(count))

    def checked(self, unchecked: Iterable[Step], first_step: int) -> list[Step]:
        """Takes the steps, and waits for the device. `first_step` numbers them in findings.

        If a sampler refuses a row, this raises InvalidRunError with the cause, or RowError if the
        environment is not to blame.
        """
        steps: list[Step] = []
        try:
            for step in unchecked:
                steps.append(step)
            self.adapter.check()
            for sampler in self.samplers.values():
                sampler.check()
        except RowError:
            self.require_valid(steps, first_step)
            raise
        return steps

    def require_valid(self, steps: list[Step], first_step: int) -> None:
        """Raises InvalidRunError at the first invalid observation, reward or mask."""
        observations = [*(step.observation for step in steps), self._masked(self.observation)]
        outcomes = [step.outcome for step in steps]
        if finding := first_invalid(self.adapter, self._models, observations, outcomes, first_step):
            raise InvalidRunError(finding)

    @torch.no_grad()
    def _step(self) -> Step:
        observation, outputs, draws, actions = self._masked(self.observation), {}, {}, {}
        for name, model in self._models.items():
            obs, pinned = observation.obs[name], model.config.pinned
            if pinned is not None:
                shape = (*obs.shape[:2], model.heads.count)
                draws[name] = Draw(obs.new_full(shape, pinned, dtype=torch.int32))
            else:
                outputs[name] = model.outputs(obs)
                log_std, mask = model.networks.log_std, observation.masks.get(name)
                draws[name] = self.samplers[name].draw(outputs[name], log_std, mask)
            drawn = draws[name].actions
            actions[name] = self._boxes[name].scale(drawn) if name in self._boxes else drawn
        outcome = self.adapter.step(actions)
        self.observation = outcome.observation
        state = {name: self.adapter.env.state[name].clone() for name in self.kept_state}
        return Step(observation, outputs, draws, outcome, state)

    def _masked(self, observation: Observation) -> Observation:
        if not self.extra_masks:
            return observation
        both = {
            name: mask & observation.masks.get(name, True)
            for name, mask in self.extra_masks.items()
        }
        return Observation(observation.obs, observation.masks | both)


class _BoxScaler:
    """Scales draws from ±1 to a Box's finite bounds, and clips them. PPO learns from the draws."""

    def __init__(self, space: spaces.Box, device: torch.device) -> None:
        self._low, self._high = (
            torch.tensor(x.ravel(), device=device) for x in (space.low, space.high)
        )
        half = self._high / 2 - self._low / 2
        bounded = half < 1e30
        self._middle = torch.where(bounded, self._low + half, 0)
        self._half = torch.where(bounded, half, 1)

    def scale(self, drawn: torch.Tensor) -> torch.Tensor:
        return (self._middle + self._half * drawn).clamp(self._low, self._high)


class ActionSampler:
    """Draws one role's actions, with our sampler, one of the gallery's or the user's own.

    Each group of heads has a random stream of its own, whose counter is thus the step.
    """

    def __init__(
        self, heads: Heads, backend: Backend, seed: int, chosen: str | Callable[..., Any] = OURS
    ) -> None:
        self._heads, self._chosen = heads, chosen
        seeds = [derived_seed(seed, number) for number in range(len(heads.groups))]
        self._samplers: list[Any] = []
        if heads.continuous:
            if chosen != OURS:
                raise SettingError("sampler", "only discrete actions can have another sampler.")
            self._samplers = [GaussianSampler(seed, backend.name)]
        elif chosen == OURS:
            self._samplers = [Sampler(seed, backend.name) for seed in seeds]
        elif isinstance(chosen, str):
            self._samplers = [GallerySampler(chosen, backend, seed) for seed in seeds]

    def draw(
        self, outputs: torch.Tensor, log_std: torch.Tensor | None, mask: torch.Tensor | None
    ) -> Draw:
        if log_std is not None:
            return Draw(self._samplers[0].sample(outputs, log_std)[0])
        if self._chosen != OURS:
            return self._draw_untrusted(outputs, mask)
        parts = [
            sampler.sample(logits=group.of(outputs), mask=None if mask is None else group.of(mask))
            for group, sampler in zip(self._heads.groups, self._samplers, strict=True)
        ]
        return Draw(torch.cat(parts, -1) if len(parts) > 1 else parts[0])

    def check(self) -> None:
        for sampler in self._samplers:
            sampler.check()

    def state_dict(self) -> list[dict[str, int]]:
        return [sampler.state_dict() for sampler in self._samplers]

    def load_counters(self, states: list[dict[str, int]]) -> None:
        """Restores the counters but not the seeds, so that a new rank has its own streams."""
        for sampler, state in zip(self._samplers, states, strict=True):
            sampler.load_state_dict(sampler.state_dict() | {"counter": state["counter"]})

    def _draw_untrusted(self, logits: torch.Tensor, mask: torch.Tensor | None) -> Draw:
        """Calls a sampler of probabilities [envs, agents, actions], which may return anything."""
        masked = logits if mask is None else logits.masked_fill(~mask, -torch.inf)
        actions, claims = [], []
        for number, group in enumerate(self._heads.groups):
            probs = group.of(masked).softmax(-1).flatten(1, 2)
            if not probs.isfinite().all():
                raise RowError("It is not finite.")
            drawn, claimed = self._call(number, probs)
            outside = (drawn < 0) | (drawn >= group.size)
            if outside.any():
                raise InvalidRunError(out_of_range(drawn, outside, group.size))
            actions.append(drawn.view(*logits.shape[:2], -1))
            claims += [] if claimed is None else [claimed.view_as(actions[-1])]
        return Draw(torch.cat(actions, -1), torch.cat(claims, -1).sum(-1) if claims else None)

    def _call(self, number: int, probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        sample = self._chosen if callable(self._chosen) else self._samplers[number].sample
        try:
            result = sample(probs)
        except WorkbenchError:
            raise
        except Exception as error:
            raise InputError(
                f"Given probabilities {list(probs.shape)}, your sampler must return actions "
                f"{list(probs.shape[:2])}. That raised {describe_with_line(error)}."
            ) from error
        first, *rest = result if isinstance(result, tuple) and result else (result,)
        drawn = _for_each_row(first, probs, "actions")
        if drawn.is_floating_point() and len(odd := drawn[drawn != drawn.round()]):
            raise InputError(f"Your sampler returned the action {odd[0]:g}, not a whole number.")
        what = "as its second result the log-probabilities of its actions,"
        return drawn.int(), _for_each_row(rest[0], probs, what).float() if rest else None


def _for_each_row(returned: Any, probs: torch.Tensor, what: str) -> torch.Tensor:
    try:
        return torch.as_tensor(returned, device=probs.device).reshape(probs.shape[:2]).contiguous()
    except (RuntimeError, TypeError, ValueError):
        found = list(returned.shape) if hasattr(returned, "shape") else type(returned).__name__
        raise InputError(
            f"Given probabilities {list(probs.shape)}, your sampler must return {what} "
            f"{list(probs.shape[:2])}, not {found}."
        ) from None


class RankSummary(NamedTuple):
    """What the other ranks need of one rank's rollout."""

    returns: list[float]
    measured: Measurement | None


class Collector:
    """Stacks steps into one role's rollout, keeps its episodes' returns, and audits its draws.

    `total_envs` counts the environments of all ranks, and `audits` is as in `DrawAudit`.
    """

    def __init__(
        self,
        name: str,
        model: RoleModel,
        backend: Backend,
        num_envs: int,
        total_envs: int,
        audits: int,
    ) -> None:
        self._name, self._model, self._backend = name, model, backend
        self._total_envs, self._window = total_envs, max(RECENT_EPISODES, total_envs)
        self.audit = DrawAudit(name, model.heads, audits)
        self.running_returns = torch.zeros(num_envs, device=backend.device)
        self.recent_returns: deque[float] = deque(maxlen=self._window)
        self.mean_return: float | None = None
        """The mean of the recent returns, once about every environment has ended an episode.

        Before that it would be biased, since the first episodes to end are the short ones.
        """

    @torch.no_grad()
    def collect(self, steps: list[Step]) -> tuple[Rollout, RankSummary]:
        name, outcomes = self._name, [step.outcome for step in steps]
        actions = torch.stack([step.draws[name].actions for step in steps])
        rollout = Rollout(
            obs=torch.stack([step.observation.obs[name] for step in steps]),
            masks=None,
            actions=actions if actions.is_floating_point() else actions.long(),
            log_probs=actions.new_empty(0),
            rewards=torch.stack([outcome.rewards[name] for outcome in outcomes]),
            terminated=torch.stack([outcome.terminated for outcome in outcomes]),
            truncated=torch.stack([outcome.truncated for outcome in outcomes]),
            final_obs=_stack([each.final_obs and each.final_obs[name] for each in outcomes]),
            idle=_stack([outcome.idle for outcome in outcomes]),
            next_obs=outcomes[-1].observation.obs[name],
        )
        rewards, ended = rollout.rewards.mean(-1), rollout.terminated | rollout.truncated
        returns = finished_returns(self._backend, rewards, ended, self.running_returns)
        measured = None
        if self._model.config.pinned is None:
            rollout, measured = self._with_log_probs(rollout, steps)
        return rollout, RankSummary(returns[-self._window :].tolist(), measured)

    def pool(self, summaries: list[RankSummary]) -> float:
        """Adds every rank's summary, and returns the evidence against the sampler so far."""
        returns = summaries[0].returns
        if len(summaries) > 1:
            in_turn = itertools.zip_longest(*(each.returns for each in summaries))
            returns = [value for turn in in_turn for value in turn if value is not None]
        self._add_returns(returns)
        measured = [summary.measured for summary in summaries if summary.measured]
        return self.audit.add(measured) if measured else 0.0

    def _add_returns(self, returns: list[float]) -> None:
        self.recent_returns.extend(returns)
        enough = len(self.recent_returns) >= self._total_envs
        self.mean_return = statistics.fmean(self.recent_returns) if enough else None

    def _with_log_probs(self, rollout: Rollout, steps: list[Step]) -> tuple[Rollout, Measurement]:
        """Fills in the rollout's masks and log-probabilities, and measures its draws."""
        name, heads, actions = self._name, self._model.heads, rollout.actions
        outputs = torch.stack([step.outputs[name] for step in steps])
        if (log_std := self._model.networks.log_std) is not None:
            log_probs, _ = heads.log_prob_and_entropy(outputs, log_std, None, actions)
            measured = self.audit.measure_normal((actions - outputs) / log_std.exp())
            return rollout._replace(log_probs=log_probs), measured
        masks = None
        if any(name in step.observation.masks for step in steps):
            every = torch.ones_like(outputs[0], dtype=torch.bool)
            masks = torch.stack(
                [s.observation.masks.get(name, every).expand_as(every) for s in steps]
            )
        tables = heads.log_tables(outputs, masks)
        log_probs = heads.log_prob(tables, actions)
        measured = self.audit.measure(tables, actions, masked=masks is not None)
        drew_masked = bool(measured.found)
        if (claimed := _stack([step.draws[name].claimed_log_probs for step in steps])) is not None:
            measured.found.extend(self.audit.compare_log_probs(claimed, log_probs))
            log_probs = claimed  # as in a trainer that trusts its sampler
        if drew_masked and masks is not None:
            # Learning goes on as if those had been allowed, or their ratios would be infinite.
            for group in heads.groups:
                group.of(masks).scatter_(-1, actions[..., group.heads, None], True)
            log_probs = heads.log_prob(heads.log_tables(outputs, masks), actions)
        return rollout._replace(masks=masks, log_probs=log_probs), measured

    def state_dict(self) -> dict[str, Any]:
        """The part of the state that is the same on all ranks."""
        return {"audit": self.audit.state_dict(), "recent": list(self.recent_returns)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.audit.load_state_dict(state["audit"])
        self.recent_returns.clear()
        self._add_returns(state["recent"])


def _stack(parts: list[Any]) -> torch.Tensor | None:
    return None if parts[0] is None else torch.stack(parts)


def mean_returns(
    make_runner: Callable[[int], Runner], episodes: int, most_steps: int
) -> dict[str, tuple[float, float]]:
    """Plays new episodes, and returns each role's mean return with its standard error."""
    runner = make_runner(1)
    agents = sum(role.agents or 1 for role in runner.adapter.roles)
    runner.adapter.close()
    at_once = min(_MOST_EVALUATED_ENVS, max(1, _MOST_EVALUATED_AGENTS // agents))
    rounds = math.ceil(episodes / at_once)
    runner = make_runner(math.ceil(episodes / rounds))
    try:
        played = []
        for number in range(math.ceil(episodes / runner.adapter.num_envs)):
            runner.reset(number)
            played.append(_one_episode_each(runner, most_steps))
    except InvalidRunError as error:
        message = (
            f"{error.finding.message} That was in a fresh episode, played to measure the return."
        )
        raise InvalidRunError(replace(error.finding, message=message)) from error
    finally:
        runner.adapter.close()
    returns = {name: torch.cat([part[name] for part in played])[:episodes] for name in played[0]}
    return {
        name: (float(each.mean()), float(each.std(correction=0)) / math.sqrt(max(episodes - 1, 1)))
        for name, each in returns.items()
    }


def _one_episode_each(runner: Runner, most_steps: int) -> dict[str, torch.Tensor]:
    """Plays exactly one episode in each environment, so short ones are not counted more often."""
    totals = {
        name: obs.new_zeros(len(obs)).double() for name, obs in runner.observation.obs.items()
    }
    playing = torch.ones_like(next(iter(totals.values())), dtype=torch.bool)
    for first in range(0, most_steps, _CHUNK):
        steps = runner.steps(min(_CHUNK, most_steps - first), first)
        for step in steps:
            for name, rewards in step.outcome.rewards.items():
                totals[name] += rewards.mean(1).where(playing, 0)
            playing &= ~(step.outcome.terminated | step.outcome.truncated)
        if not all(total.isfinite().all() for total in totals.values()):
            runner.require_valid(steps, first)
        if not playing.any():
            break
    return totals


def _pole_frame(runner: Runner, step: Step) -> Any:
    assert step.outcome.final_obs
    return step.outcome.final_obs[""][0, 0].double().round(decimals=4).tolist()


def _tag_frame(runner: Runner, step: Step) -> Any:
    return runner.adapter.env.picture()


_FRAMES = {"cartpole": _pole_frame, "tag-grid": _tag_frame, "tag-continuous": _tag_frame}


def record_episode(environment: str, make_runner: Callable[[int], Runner]) -> list[Any]:
    """A frame for each step of one episode, if the page can draw that environment."""
    frames: list[Any] = []
    runner = make_runner(1) if environment in _FRAMES else None
    while runner and len(frames) < _MOST_FRAMES:
        (step,) = runner.steps(1, len(frames))
        frames.append(_FRAMES[environment](runner, step))
        if step.outcome.terminated[0] or step.outcome.truncated[0]:
            break
    return frames
