"""The trainer's adapter for other people's environments. All data crosses to the host and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.envs.adapter import ByRole, EnvAdapter, Observation, Outcome
from workbench.envs.batch import open_batch
from workbench.envs.roles import DISCRETE_SPACES, Role, head_sizes, leaves, parts_of


class GymnasiumAdapter(EnvAdapter):
    """Shows an `EnvBatch` as one role with one agent, whose spaces are flat."""

    def __init__(self, first: Any, make: Callable[[], Any], num_envs: int, device: torch.device):
        """`first` is what `make` returns: one environment, or a vector of them."""
        self._batch = batch = open_batch(first, make, num_envs)
        self.env, self.num_envs, self._device = batch.env, batch.num_envs, device
        observations = spaces.Box(-np.inf, np.inf, batch.obs_shape)
        names = tuple(_column_names(batch.observation_space))
        self.roles = [Role("", None, observations, _flat_actions(batch.action_space), names)]
        self._has_idle_steps = batch.autoreset == "next-step"

    def reset(self, seed: int) -> Observation:
        self._batch.reset(seed % 2**31)
        return self._observation()

    def step(self, actions: ByRole) -> Outcome:
        step = self._batch.step(actions[""][:, 0].cpu().numpy())
        self._batch.reset_ended()
        return Outcome(
            self._observation(),
            self._by_role(step.rewards.astype(np.float32)),
            self._tensor(step.terminated),
            self._tensor(step.truncated),
            self._by_role(step.final_obs),
            self._tensor(step.idle) if self._has_idle_steps else None,
        )

    def close(self) -> None:
        self._batch.close()

    def _observation(self) -> Observation:
        obs, masks = self._batch.obs, self._batch.masks
        if masks is not None and self._has_idle_steps:
            # A last state may allow nothing, and its action is ignored.
            masks = masks | self._batch.ended[:, None]
        return Observation(self._by_role(obs), {} if masks is None else self._by_role(masks))

    def _by_role(self, array: np.ndarray) -> ByRole:
        return {"": self._tensor(array[:, None])}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def _flat_actions(space: Any) -> spaces.Space[Any]:
    parts = leaves(space)
    if all(isinstance(leaf, DISCRETE_SPACES) for leaf in parts):
        return spaces.MultiDiscrete(head_sizes(space))
    if all(isinstance(leaf, spaces.Box) for leaf in parts):
        low, high = (np.hstack([getattr(x, end).ravel() for x in parts]) for end in ("low", "high"))
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    raise InputError(f"Actions must be all discrete or all continuous, unlike {space}.")


def _column_names(space: Any, name: str = "obs") -> list[str]:
    """A name for each column that `spaces.flatten` makes."""
    if parts := parts_of(space):
        return [n for key, part in parts.items() for n in _column_names(part, f"{name}[{key}]")]
    return [f"{name}[{column}]" for column in range(spaces.flatdim(space))]
