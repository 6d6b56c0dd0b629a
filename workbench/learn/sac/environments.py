"""The environments of a SAC run, with a row for each agent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from workbench.core.errors import SettingError
from workbench.cuda.backend import Backend
from workbench.envs.adapter import ByRole, EnvAdapter, ForeignAdapter, KernelAdapter, open_adapter
from workbench.envs.batch import SinglesBatch, Transition, users_code
from workbench.envs.foreign import batched_layer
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


class SacEnvs:
    """An environment adapter as SAC uses it: each agent of each environment is a row."""

    states: Tensor

    def __init__(self, adapter: EnvAdapter, device: torch.device) -> None:
        self._adapter, self._device, (self._role, *others) = adapter, device, adapter.roles
        if others:
            raise SettingError("env", "SAC trains one policy, and this has several roles.")
        self._batch = adapter.batch if isinstance(adapter, ForeignAdapter) else None
        actions = (self._batch or self._role).action_space
        boxes = leaves(actions)
        if not all(isinstance(box, spaces.Box) and box.dtype.kind == "f" for box in boxes):
            raise SettingError("env", f"SAC needs a Box of float actions, and these are {actions}.")
        if not all(box.is_bounded() for box in boxes):
            raise SettingError("env", f"SAC squashes actions between finite bounds, not {actions}.")
        self.low = [bound for box in boxes for bound in box.low.ravel().tolist()]
        self.high = [bound for box in boxes for bound in box.high.ravel().tolist()]
        self.agents = adapter.num_envs * (self._role.agents or 1)
        self.state_size = spaces.flatdim(self._role.observation_space)
        self._idle: Tensor | None = None

    def restart(self, seed: int) -> None:
        self._seed, self._steps = seed, 0
        self.states = self._rows(self._adapter.reset(seed).obs)

    def step(self, actions: Tensor) -> SacStep:
        given = {self._role.name: actions.reshape(self._adapter.num_envs, -1, actions.shape[-1])}
        outcome = last = self._adapter.step(given)
        terminated, truncated = (
            flag.repeat_interleave(self._role.agents or 1).to(self._device)
            for flag in (outcome.terminated, outcome.truncated)
        )
        if outcome.idle is not None and (terminated | truncated).all():
            last = self._adapter.step(given)  # It only resets, and would leave nothing to store.
        self._idle, self._steps = outcome.idle, self._steps + 1
        self.states = next_states = self._rows(last.observation.obs)
        if outcome.final_obs:
            next_states = self._rows(outcome.final_obs)
            if not self._batch:  # A kernel's are read only where they are bootstrapped from.
                next_states = next_states.where(truncated[:, None], self.states)
        return SacStep(next_states, self._rows(outcome.rewards), terminated, truncated)

    def without_idle_rows(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """Replaces the rows whose last step was only a reset, as in a next-step vector.

        The buffer needs a row for every agent, so such a row repeats another's transition. Which
        one does not depend on where that led, so the critics' targets stay unbiased.
        """
        if self._idle is None or not self._idle.any():
            return columns
        rows = torch.arange(self.agents, device=self._device)
        active = rows[~self._idle]
        rows[self._idle] = active[rows[self._idle] % len(active)]
        return tuple(column[rows] for column in columns)

    def state_dict(self) -> dict[str, Any]:
        self._adapter.check()
        if (episodes := self._adapter.state_dict()) is None:
            return {"next_seed": derived_seed(self._seed, "resumed", self._steps)}
        return episodes if self._batch else {"env": episodes, "states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether the saved episodes go on. Otherwise new ones have started."""
        if "next_seed" in state:
            self.restart(state["next_seed"])
            return False
        self._adapter.load_state_dict(state if self._batch else state["env"])
        states = torch.from_numpy(self._batch.obs) if self._batch else state["states"]
        self.states = states.to(self._device)
        return True

    def close(self) -> None:
        self._adapter.close()

    def _rows(self, by_role: ByRole) -> Tensor:
        return by_role[self._role.name].flatten(0, 1).to(self._device)


def envs_opener(name: str, backend: Backend) -> Callable[[int], SacEnvs]:
    """Returns a function that opens `num_envs` environments. The user's file loads only once."""
    found, device = named_factory(name), backend.device

    def open_envs(num_envs: int) -> SacEnvs:
        make = factory_for(found, num_envs, backend.name)
        if isinstance(first := make(), Wall):
            return SacEnvs(KernelAdapter(first), device)
        if num_envs > MAX_SINGLE_ENVS and batched_layer(first) is None:
            raise SettingError(
                "num_envs",
                f"SAC steps at most {MAX_SINGLE_ENVS:,} single environments. "
                f"The preset {SacSettings.preset} suits them.",
            )
        return SacEnvs(open_adapter(first, make, num_envs, device, _ReplayableBatch), device)

    return open_envs


class _ReplayableBatch(SinglesBatch):
    """Single environments whose episodes can be restored without pickling them.

    Each episode has a seed of its own, and loading plays the current episodes' actions again.
    """

    seed_limit = 2**64  # The environments get seeds that are derived from the learner's.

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
