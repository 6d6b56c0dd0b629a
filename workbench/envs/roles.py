"""The roles of an environment's agents, and the parts of their spaces."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Role(NamedTuple):
    """The agents of one kind in an environment. They share their spaces, and a policy."""

    name: str
    """Empty if the environment has no roles."""
    agents: int | None
    """How many each environment has, or None if its tensors have no axis of agents."""
    observation_space: spaces.Space[Any]
    """The space of one agent, as is the action space."""
    action_space: spaces.Space[Any]
    fields: tuple[str, ...] = ()
    """The names of the observation's columns, if they have any."""

    @property
    def axes(self) -> tuple[int, ...]:
        return () if self.agents is None else (self.agents,)

    def key(self, part: str) -> str:
        return f"{self.name}_{part}" if self.name else part


def parts_of(space: Any) -> dict[Any, Any] | None:
    """The subspaces of a Dict by key, or of a Tuple by position. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else None


def leaves(space: Any) -> list[Any]:
    """The spaces inside any nesting of Dict and Tuple, in order."""
    parts = parts_of(space)
    return [space] if parts is None else [leaf for part in parts.values() for leaf in leaves(part)]


def nest(space: Any, values: list[Any]) -> Any:
    """Builds a sample of a Dict or Tuple space from a value for each of its parts."""
    if isinstance(space, spaces.Dict):
        return dict(zip(space, values, strict=True))
    return tuple(values)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to everything inside any nesting of mappings and tuples."""
    if isinstance(value, Mapping):
        return {key: map_leaves(change, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(change, part) for part in value)
    return change(value)


def head_sizes(space: spaces.Space[Any]) -> list[int]:
    """How many choices each discrete component of a space has. A Box has no such component."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.ravel()]
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return [size for part in (parts_of(space) or {}).values() for size in head_sizes(part)]
