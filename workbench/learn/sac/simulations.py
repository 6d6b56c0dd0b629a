"""The environments of a SAC run, with a row for each agent: a kernel, or an `EnvBatch`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from workbench.core.errors import SettingError
from workbench.cuda.target import Target
from workbench.envs.adapter import KernelAdapter
from workbench.envs.batch import EnvBatch, SinglesBatch, Transition, open_batch, users_code
from workbench.envs.foreign import batched_layer
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.opening import factory_for, named_factory
from workbench.envs.roles import leaves, map_leaves
from workbench.envs.wall import Wall
from workbench.learn.sac.settings import SacSettings
from workbench.learn.seeds import derived_seed

MAX_SINGLE_ENVS = 1024


class SacStep(NamedTuple):
    """The result of one step. `next_states` is where the actions led, before any reset."""

    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class Simulation(ABC):
    """Environments that start their next episodes by themselves, on the run's device."""

    states: Tensor

    def __init__(self, agents: int, state_size: int, actions: Any, device: torch.device) -> None:
        boxes = leaves(actions)
        if not all(isinstance(box, spaces.Box) and box.dtype.kind == "f" for box in boxes):
            raise SettingError("env", f"SAC needs a Box of float actions, and these are {actions}.")
        if not all(box.is_bounded() for box in boxes):
            raise SettingError("env", f"SAC squashes actions between finite bounds, not {actions}.")
        self.agents, self.state_size, self._device = agents, state_size, device
        self.low = [bound for box in boxes for bound in box.low.ravel().tolist()]
        self.high = [bound for box in boxes for bound in box.high.ravel().tolist()]

    @abstractmethod
    def restart(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, actions: Tensor) -> SacStep: ...

    def without_idle_rows(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """Makes the last step's columns fit to store, if some rows were only resets."""
        return columns

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether the saved episodes go on. Otherwise new ones have started."""

    def close(self) -> None:  # noqa: B027
        """Frees whatever the environments hold besides memory."""


def simulations_of(name: str, target: Target) -> Callable[[int], Simulation]:
    """Returns a function that opens so many environments. The user's file is loaded only once."""
    found = named_factory(name)

    def open_envs(num_envs: int) -> Simulation:
        make = factory_for(found, num_envs, target.name)
        first = make()
        if isinstance(first, KernelEnv | Wall):
            return _KernelEnvs(KernelAdapter(first), target.device)
        if num_envs > MAX_SINGLE_ENVS and batched_layer(first) is None:
            raise SettingError(
                "num_envs",
                f"SAC steps at most {MAX_SINGLE_ENVS:,} single environments. "
                f"The preset {SacSettings.preset} suits them.",
            )
        batch = open_batch(first, make, num_envs, singles=_ReplayableBatch)
        return _BatchEnvs(batch, target.device)

    return open_envs


class _KernelEnvs(Simulation):
    """A kernel's environments. Each agent of each environment is a row."""

    def __init__(self, adapter: KernelAdapter, device: torch.device) -> None:
        self._adapter, (self._role, *others) = adapter, adapter.roles
        if others:
            raise SettingError("env", "SAC trains one policy, and this has several roles.")
        agents = adapter.num_envs * (self._role.agents or 1)
        size = spaces.flatdim(self._role.observation_space)
        super().__init__(agents, size, self._role.action_space, device)

    def restart(self, seed: int) -> None:
        self.states = self._rows(self._adapter.reset(seed).obs)

    def step(self, actions: Tensor) -> SacStep:
        outcome = self._adapter.step({self._role.name: actions})
        self.states = self._rows(outcome.observation.obs)
        terminated, truncated = (
            flag.repeat_interleave(self._role.agents or 1).to(self._device)
            for flag in (outcome.terminated, outcome.truncated)
        )
        next_states = self.states  # The state after a termination is never used.
        if outcome.final_obs:
            next_states = self._rows(outcome.final_obs).where(truncated[:, None], next_states)
        return SacStep(next_states, self._rows(outcome.rewards), terminated, truncated)

    def state_dict(self) -> dict[str, Any]:
        self._adapter.check()
        return {"env": self._adapter.state_dict(), "states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self._adapter.load_state_dict(state["env"])
        self.states = state["states"].to(self._device)
        return True

    def _rows(self, by_role: dict[str, Tensor]) -> Tensor:
        return by_role[self._role.name].flatten(0, 1).to(self._device)


class _BatchEnvs(Simulation):
    """Other people's environments. Single ones are restored by a replay; a vector starts anew."""

    def __init__(self, batch: EnvBatch, device: torch.device) -> None:
        super().__init__(batch.num_envs, batch.obs_shape[0], batch.action_space, device)
        self._batch, self._steps = batch, 0

    def restart(self, seed: int) -> None:
        is_replayable = isinstance(self._batch, _ReplayableBatch)
        self._batch.reset(seed if is_replayable else seed % 2**31)
        self._seed, self.states = seed, self._tensor(self._batch.obs)

    def step(self, actions: Tensor) -> SacStep:
        batch, rows = self._batch, actions.cpu().numpy()
        step = batch.step(rows)
        batch.reset_ended()
        if batch.autoreset == "next-step" and batch.ended.all():
            batch.step(rows)  # That step only resets, and would leave nothing to store.
        self._idle, self._steps, self.states = step.idle, self._steps + 1, self._tensor(batch.obs)
        with np.errstate(over="ignore"):  # The agent names what is infinite.
            rewards = step.rewards.astype(np.float32)
        columns = step.final_obs, rewards, step.terminated, step.truncated
        return SacStep(*map(self._tensor, columns))

    def without_idle_rows(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """The buffer needs a row for every agent, so an idle one repeats another's transition.

        Which one does not depend on where that led, so the critics' targets stay unbiased.
        """
        if not self._idle.any():
            return columns
        rows = np.arange(self.agents)
        rows[self._idle] = np.resize(rows[~self._idle], self._idle.sum())
        return tuple(column[self._tensor(rows)] for column in columns)

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._batch, _ReplayableBatch):
            return self._batch.state_dict()
        return {"next_seed": derived_seed(self._seed, "resumed", self._steps)}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if not isinstance(self._batch, _ReplayableBatch):
            self.restart(state["next_seed"])
            return False
        self._batch.load_state_dict(state)
        self.states = self._tensor(self._batch.obs)
        return True

    def close(self) -> None:
        self._batch.close()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


class _ReplayableBatch(SinglesBatch):
    """Single environments whose episodes can be restored without pickling them.

    Each episode has a seed of its own, and loading plays the current episodes' actions again.
    """

    def step(self, actions: np.ndarray) -> Transition:
        for played, action in zip(self._played, actions, strict=True):
            played.append(action)
        return super().step(actions)

    def state_dict(self) -> dict[str, Any]:
        played = [torch.from_numpy(np.array(actions, np.float32)) for actions in self._played]
        return {"seed": self._seed, "episodes": list(self._episodes), "played": played}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._episodes = state["seed"], list(state["episodes"])
        with users_code("The replay"):
            for index, actions in enumerate(state["played"]):
                self._start_episode(index)
                for row in actions.numpy():
                    self._played[index].append(row)
                    action = self._in_action_space(self.action_space, row[None])
                    _, *flags = self._step_one(index, map_leaves(lambda a: a[0], action))
                    if any(flags):  # The seed does not decide all that happens in it.
                        self._start_episode(index)
                        break
        self._gather()

    def _reset(self, seed: int | None) -> None:
        self._seed, self._episodes = seed or 0, [-1] * self.num_envs
        self._played: list[list[np.ndarray]] = [[] for _ in range(self.num_envs)]
        super()._reset(None)

    def _reset_one(self, index: int, seed: int | None) -> None:
        self._episodes[index] += 1
        self._start_episode(index)

    def _start_episode(self, index: int) -> None:
        self._played[index] = []
        super()._reset_one(index, derived_seed(self._seed, index, self._episodes[index]) % 2**31)
