"""The adapter through which a learner steps any environment, as tensors for each role.

A kernel's tensors stay on their device. Other people's environments come through `EnvBatch`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.envs.batch import EnvBatch, SinglesBatch, open_batch
from workbench.envs.kernel.base import KernelEnv, roles_of
from workbench.envs.roles import DISCRETE_SPACES, Role, head_sizes, leaves, parts_of

ByRole = dict[str, torch.Tensor]


class Observation(NamedTuple):
    """What the agents act on. Each tensor is [num_envs, agents, ...]."""

    obs: ByRole
    masks: ByRole
    """True where allowed, for the roles that have one. Their first two axes may be 1."""


class Outcome(NamedTuple):
    """The result of one step of all environments. Each flag is [num_envs]."""

    observation: Observation
    rewards: ByRole
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: ByRole | None
    """Where the actions led in the truncated environments. None if none is ever truncated."""
    idle: torch.Tensor | None = None
    """The environments that spent this step on a reset, and ignored their actions."""


class EnvAdapter(ABC):
    """A batch of environments that start their next episodes by themselves.

    Everything is passed by role, and the caller may keep every tensor that it is given.
    """

    env: Any
    roles: list[Role]
    num_envs: int

    @abstractmethod
    def reset(self, seed: int) -> Observation: ...

    @abstractmethod
    def step(self, actions: ByRole) -> Outcome: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any] | None:
        """Returns the episodes in progress, or None if they cannot be saved."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def check(self) -> None:  # noqa: B027
        """Raises what the device has reported late."""

    def nonfinite_state(self, index: int) -> str | None:
        """Names a part of that environment's hidden state that is not finite, if there is one."""
        return None

    def close(self) -> None:
        self.env.close()


class KernelAdapter(EnvAdapter):
    """The adapter of a `KernelEnv`, or of another built-in environment."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self._is_kernel_env = isinstance(env, KernelEnv)
        if self._is_kernel_env:
            env.copy = False  # The adapter copies only what it needs.
            self.roles = roles_of(env)
        else:
            self.roles = [Role("", None, env.single_observation_space, env.single_action_space)]
        self._truncates = not self._is_kernel_env or env.max_episode_steps is not None
        self._action_shapes = [
            (self.num_envs, *role.axes, *(role.action_space.shape or ())) for role in self.roles
        ]

    def reset(self, seed: int) -> Observation:
        return self._observation(*self.env.reset(seed=seed))

    def step(self, actions: ByRole) -> Outcome:
        given = {
            role.name: actions[role.name].view(shape)
            for role, shape in zip(self.roles, self._action_shapes, strict=True)
        }
        obs, rewards, terminated, truncated, info = self.env.step(given.get("", given))
        return Outcome(
            self._observation(obs, info),
            self._by_role(rewards),
            self._kept(terminated),
            self._kept(truncated),
            self._by_role(info["final_obs"], -1) if self._truncates else None,
        )

    def state_dict(self) -> dict[str, Any] | None:
        return dict(self.env.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state)

    def check(self) -> None:
        self.env.check()

    def nonfinite_state(self, index: int) -> str | None:
        for name, array in self.env.state.items() if self._is_kernel_env else ():
            if array.shape[:1] == (self.num_envs,) and not array[index].isfinite().all():
                place = (~array[index].isfinite()).nonzero()[0].tolist()
                return f"{name}{place or ''}"
        return None

    def _observation(self, obs: Any, info: dict[str, Any]) -> Observation:
        masks = self._by_role(info["action_mask"], -1) if "action_mask" in info else {}
        return Observation(self._by_role(obs, -1), masks)

    def _by_role(self, values: Any, *last: int) -> ByRole:
        values = values if isinstance(values, dict) else {"": values}
        return {
            role.name: self._kept(values[role.name]).view(self.num_envs, role.agents or 1, *last)
            for role in self.roles
            if role.name in values
        }

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if self._is_kernel_env else tensor


class ForeignAdapter(EnvAdapter):
    """The adapter of other people's environments. All data crosses to the host and back.

    It has one role with one agent, whose spaces are flat.
    """

    def __init__(self, batch: EnvBatch, device: torch.device) -> None:
        self.batch, self.env, self.num_envs, self._device = batch, batch.env, batch.num_envs, device
        observations = spaces.Box(-np.inf, np.inf, batch.obs_shape)
        names = tuple(_column_names(batch.observation_space))
        self.roles = [Role("", None, observations, _flat_actions(batch.action_space), names)]
        self._has_idle_steps = batch.autoreset == "next-step"

    def reset(self, seed: int) -> Observation:
        self.batch.reset(seed % self.batch.seed_limit)
        return self._observation()

    def step(self, actions: ByRole) -> Outcome:
        step = self.batch.step(actions[""][:, 0].cpu().numpy())
        self.batch.reset_ended()
        with np.errstate(over="ignore"):  # The learners name what is infinite.
            rewards = step.rewards.astype(np.float32)
        return Outcome(
            self._observation(),
            self._by_role(rewards),
            self._tensor(step.terminated),
            self._tensor(step.truncated),
            self._by_role(step.final_obs),
            self._tensor(step.idle) if self._has_idle_steps else None,
        )

    def state_dict(self) -> dict[str, Any] | None:
        return self.batch.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batch.load_state_dict(state)

    def close(self) -> None:
        self.batch.close()

    def _observation(self) -> Observation:
        obs, masks = self.batch.obs, self.batch.masks
        if masks is not None and self._has_idle_steps:
            # A last state may allow nothing, and its action is ignored.
            masks = masks | self.batch.ended[:, None]
        return Observation(self._by_role(obs), {} if masks is None else self._by_role(masks))

    def _by_role(self, array: np.ndarray) -> ByRole:
        return {"": self._tensor(array[:, None])}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def open_adapter(
    first: Any,
    make: Callable[[], Any],
    num_envs: int,
    device: torch.device,
    singles: type[SinglesBatch] = SinglesBatch,
) -> EnvAdapter:
    """Returns the adapter that suits `first`, which `make` returned.

    A single environment is joined by more from `make`, in a batch of the type `singles`.
    """
    if isinstance(first, KernelEnv):
        return KernelAdapter(first)
    return ForeignAdapter(open_batch(first, make, num_envs, singles=singles), device)


def width(role: Role) -> int:
    return math.prod(role.observation_space.shape or ())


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
