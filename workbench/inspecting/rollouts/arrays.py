"""From arrays under any library's names and shapes to one `Rollout` of [T, N] arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.arrays import as_array
from workbench.core.errors import InputError
from workbench.formats.names import Vocabulary

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

FACTORS = ("gamma", "gae_lambda")
ROLES = (
    *("rewards", "values", "advantages", "returns", "terminated", "truncated", "time_outs"),
    *("dones", "episode_starts", "last_dones", "last_values", "next_values", "final_values"),
    *FACTORS,
)
NAMES = Vocabulary(*ROLES)


@dataclass(frozen=True)
class Ends:
    """Where episodes end, under one reading of the flags. Each array flags last steps."""

    terminated: Flags
    truncated: Flags
    either: Flags
    """Ended, by a flag that does not say how."""
    last_known: bool = True
    complete: bool = True
    """False when a kind of end has no array, so that unflagged steps may have ended too."""
    convention: str | None = None
    from_starts: bool = False
    """The flags that were given mark the first step of an episode."""

    @property
    def ended(self) -> Flags:
        return self.terminated | self.truncated | self.either


@dataclass(frozen=True)
class Rollout:
    """A rollout holds the user's arrays as [steps, environments]. What was not given is NaN."""

    rewards: Floats
    values: Floats
    next_values: Floats
    final_values: Floats
    advantages: Floats | None
    returns: Floats | None
    readings: tuple[Ends, ...]
    gamma: float | None
    gae_lambda: float | None
    has_values: bool
    library_folds_time_limits: bool
    """Stable-Baselines3 and rsl_rl add a time limit's bootstrap to that step's reward."""
    has_extra_rewards: bool = False
    """The rewards came with one row more than there are steps."""
    mask: Flags | None = None


def role_of(name: str) -> str | None:
    """Returns `returns` for `buffer/b_Returns` or `ret_buf`, and None for a vague name like `r`."""
    match = NAMES.match_last(name)
    return match.role if match and not match.is_vague else None


def factor_of(name: str) -> str | None:
    """Returns `gae_lambda` for `config/gaeLambda`, `gamma` for `args.discount`, and so on."""
    match = NAMES.match_last(name)
    return match.role if match and match.role in FACTORS else None


def is_rollout(names: Iterable[str]) -> bool:
    roles = set(map(role_of, names))
    return "rewards" in roles and bool(roles & {"advantages", "returns"})


def by_role(arrays: Mapping[str, Any]) -> dict[str, Floats]:
    found: dict[str, Floats] = {}
    for name, value in arrays.items():
        role = role_of(name)
        if role in FACTORS or role is None or value is None:
            continue
        if role in found and name != role:
            continue
        try:
            found[role] = as_array(value).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not an array of numbers: {error}") from error
    if not is_rollout(found):
        raise InputError(
            "A rollout needs `rewards`, and `advantages` or `returns`; "
            f"it has: {', '.join(map(str, list(arrays)[:30])) or 'nothing'}."
        )
    return found


def read_rollout(found: dict[str, Floats]) -> Rollout:
    grid = _Grid(found)
    values, next_values = grid.steps("values"), grid.row("last_values")
    per_step = None
    if "next_values" in found and found["next_values"].size == grid.num_envs:
        next_values = grid.row("next_values")
    else:
        per_step = grid.steps("next_values")
    if next_values is None:
        next_values = grid.extra_row("values")
    unknown = np.full(grid.shape, np.nan)
    has_values = values is not None
    values = np.zeros(grid.shape) if values is None else values
    following = np.vstack([values[1:], unknown[:1] if next_values is None else next_values])
    finals = grid.steps("final_values")
    rewards = grid.steps("rewards")
    assert rewards is not None
    gamma, gae_lambda = (float(found[n]) if n in found else None for n in FACTORS)
    return Rollout(
        rewards,
        values,
        following if per_step is None else per_step,
        next(array for array in (finals, per_step, unknown) if array is not None),
        grid.steps("advantages"),
        grid.steps("returns"),
        _readings(grid),
        gamma,
        gae_lambda,
        has_values,
        bool(found.keys() & {"episode_starts", "time_outs"}),
        grid.extra_row("rewards") is not None,
        grid.flags("mask"),
    )


class _Grid:
    """Brings each array to the shape of the rewards. Agents count as further environments."""

    def __init__(self, found: dict[str, Floats]) -> None:
        self.found = found
        shape = found["rewards"].shape
        if not shape or not all(shape):
            raise InputError(f"rewards has shape {list(shape)}; expected [steps, envs].")
        self._given = shape
        results = [found[role].shape for role in ("advantages", "returns") if role in found]
        steps = shape[0] - ((shape[0] - 1, *shape[1:]) in results and shape[0] > 1)
        self.shape = (steps, math.prod(shape[1:]))
        self.num_envs = self.shape[1]

    def steps(self, role: str) -> Floats | None:
        array = self._as_table(role)
        if array is None:
            return None
        steps, num_envs = self.shape
        if array.shape in (self.shape, (steps + 1, num_envs)):
            return array[:steps]
        if array.shape == (steps * num_envs, 1):
            # Stable-Baselines3 flattens environment by environment, and CleanRL step by step.
            return array.reshape(self.shape, order="F" if "episode_starts" in self.found else "C")
        if len(self._given) > 2 and array.shape == self._given[:2]:
            return np.repeat(array, num_envs // array.shape[1], axis=1)
        raise InputError(
            f"{role} has shape {list(self.found[role].shape)}, but rewards has "
            f"{list(self._given)}. Each should be [steps, envs]."
        )

    def flags(self, role: str) -> Flags | None:
        array = self.steps(role)
        if array is not None and not ((array == 0) | (array == 1)).all():
            raise InputError(f"{role} must hold only 0 and 1, or False and True.")
        return None if array is None else array == 1

    def row(self, role: str) -> Floats | None:
        array = self.found.get(role)
        if array is not None and array.size not in (1, self.num_envs):
            raise InputError(
                f"{role} has shape {list(array.shape)}; expected one value for each of the "
                f"{self.num_envs} environments."
            )
        return None if array is None else np.broadcast_to(array.ravel(), (1, self.num_envs))

    def extra_row(self, role: str) -> Floats | None:
        array = self._as_table(role)
        return array[-1:] if array is not None and len(array) == self.shape[0] + 1 else None

    def _as_table(self, role: str) -> Floats | None:
        if role not in self.found:
            return None
        array = np.atleast_1d(self.found[role])
        return array.reshape(len(array), math.prod(array.shape[1:]))


def _readings(grid: _Grid) -> tuple[Ends, ...]:
    found, none = grid.found, np.zeros(grid.shape, dtype=bool)
    terminated, truncated = grid.flags("terminated"), grid.flags("truncated")
    truncated = grid.flags("time_outs") if truncated is None else truncated
    if terminated is not None and truncated is not None:
        return (Ends(terminated, truncated & ~terminated, none),)
    if "episode_starts" in found and found.get("dones", none).size in (grid.num_envs, 1):
        last = grid.row("dones")
        return (_from_starts(grid, "episode_starts", last, None),)
    dones = grid.flags("dones")
    if dones is None and "episode_starts" in found:
        return (_from_starts(grid, "episode_starts", None, None),)
    if dones is None:
        terminated, truncated = (none if kind is None else kind for kind in (terminated, truncated))
        return (Ends(terminated, truncated, none, complete=False),)
    if terminated is not None:
        return (Ends(terminated, dones & ~terminated, none),)
    if truncated is not None and (dones[truncated].all() or not dones[truncated].any()):
        return (Ends(dones & ~truncated, truncated, none),)
    both = Ends(none, none, dones, convention="ended"), _from_starts(grid, "dones", None, "starts")
    return both[::-1] if "last_dones" in found else both


def _from_starts(grid: _Grid, role: str, last: Floats | None, convention: str | None) -> Ends:
    starts = grid.flags(role)
    assert starts is not None
    for source in (grid.row("last_dones"), grid.extra_row(role)):
        last = source if last is None else last
    none = np.zeros(grid.shape, dtype=bool)
    ended = np.vstack([starts[1:], none[:1] if last is None else last != 0])
    return Ends(none, none, ended, last is not None, convention=convention, from_starts=True)
