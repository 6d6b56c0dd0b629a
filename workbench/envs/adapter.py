"""One way for the trainer to step any environment: tensors [copies, agents, ...] for each role."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError
from workbench.envs.kernel.base import KernelEnv, roles_of
from workbench.envs.roles import Role

ByRole = dict[str, torch.Tensor]


class Observation(NamedTuple):
    """What the agents act on."""

    obs: ByRole
    masks: ByRole
    """True where allowed, for the roles that have one. Their first two axes may be 1."""


class Outcome(NamedTuple):
    observation: Observation
    rewards: ByRole
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: ByRole | None
    """Where the actions led in the truncated copies. None if no episode is ever truncated."""
    idle: torch.Tensor | None = None
    """The copies that spent this step on a reset, and ignored their actions."""


class EnvAdapter(ABC):
    """The caller may keep every tensor that it is given."""

    env: Any
    roles: list[Role]
    num_envs: int

    @abstractmethod
    def reset(self, seed: int) -> Observation: ...

    @abstractmethod
    def step(self, actions: ByRole) -> Outcome: ...

    def state_dict(self) -> dict[str, Any] | None:
        """None if the episodes cannot be saved."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise InputError("This environment cannot load the state that the checkpoint has for it.")

    def check(self) -> None:  # noqa: B027
        """Raises what the device has reported late."""

    def nonfinite_state(self, copy: int) -> str | None:
        """The name of a part of the copy's hidden state that is not finite."""
        return None

    def close(self) -> None:
        self.env.close()


class KernelAdapter(EnvAdapter):
    """For a KernelEnv, and the other built-in environments."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self._reuses = isinstance(env, KernelEnv)
        if self._reuses:
            env.copy, self.roles = False, roles_of(env)  # Only what is needed is copied, here.
        else:
            self.roles = [Role("", None, env.single_observation_space, env.single_action_space)]
        self._truncates = not self._reuses or env.max_episode_steps is not None
        self._action_shapes = [
            (self.num_envs, *role.axes, *(role.action_space.shape or ())) for role in self.roles
        ]

    def reset(self, seed: int) -> Observation:
        return self._sight(*self.env.reset(seed=seed))

    def step(self, actions: ByRole) -> Outcome:
        given = {
            role.name: actions[role.name].view(shape)
            for role, shape in zip(self.roles, self._action_shapes, strict=True)
        }
        obs, rewards, terminated, truncated, info = self.env.step(given.get("", given))
        return Outcome(
            self._sight(obs, info),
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

    def nonfinite_state(self, copy: int) -> str | None:
        for name, array in self.env.state.items() if self._reuses else ():
            if array.shape[:1] == (self.num_envs,) and not array[copy].isfinite().all():
                place = (~array[copy].isfinite()).nonzero()[0].tolist()
                return f"{name}{place or ''}"
        return None

    def _sight(self, obs: Any, info: dict[str, Any]) -> Observation:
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
        return tensor.clone() if self._reuses else tensor


def width(role: Role) -> int:
    return math.prod(role.observation_space.shape or ())
