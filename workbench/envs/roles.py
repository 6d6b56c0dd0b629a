"""The agents of one kind in an environment. They share their spaces, and in training a policy."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces


class Role(NamedTuple):
    name: str
    """Empty if the environment has no roles."""
    agents: int | None
    """In each copy. None if its tensors have no axis of agents."""
    observation_space: spaces.Space[Any]
    """Of one agent, as is the action space."""
    action_space: spaces.Space[Any]
    fields: tuple[str, ...] = ()
    """The names of the observation's columns, if they have any."""

    @property
    def axes(self) -> tuple[int, ...]:
        return () if self.agents is None else (self.agents,)

    def key(self, part: str) -> str:
        return f"{self.name}_{part}" if self.name else part


def head_sizes(space: spaces.Space[Any]) -> list[int]:
    """How many choices each of a discrete space's components has."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", ())
    return [int(size) for size in np.ravel(sizes)]
