"""Finding the rollouts among a file's arrays, or in a table's columns."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import Contents
from workbench.formats.names import Vocabulary
from workbench.formats.stored import Stored
from workbench.inspecting.rollouts.arrays import factor_of, is_rollout, role_of
from workbench.inspecting.rollouts.tokens import mask_rank

MAX_ROLLOUT_STEPS = 20_000_000

_ENV_IDS = Vocabulary("env_ids")
_ENDS = {"terminated", "truncated", "time_outs", "dones", "episode_starts"}
_LAST_ROW = ("last_values", "last_dones")


@dataclass(frozen=True)
class StoredRollout:
    """One rollout's arrays, which are read only when it is judged."""

    name: str
    """The file, key or group that holds it. Empty at the top."""
    arrays: dict[str, Stored]
    factors: dict[str, Any]
    """γ and λ, where they are stored apart from it."""

    def read(self) -> dict[str, Any]:
        if table := next((array for array in self.arrays.values() if array.columns), None):
            return (
                _from_table(dict(zip(table.columns, table.whole().T, strict=True))) | self.factors
            )
        if (largest := max(array.size for array in self.arrays.values())) > MAX_ROLLOUT_STEPS:
            limit = f"the limit of {MAX_ROLLOUT_STEPS:,}"
            raise InputError(
                f"the rollout has {largest:,} steps, over {limit}. Save fewer environments."
            )
        return {name: array.whole() for name, array in self.arrays.items()} | self.factors


def rollouts_in(contents: Contents) -> list[StoredRollout]:
    """Returns a rollout for each table that is one, and for each group of arrays that makes one."""
    arrays = {name: array for name, array in contents.arrays.items() if array.element.is_numeric}
    named = {
        name: array
        for name, array in arrays.items()
        if (role_of(name) or factor_of(name)) and not array.columns
        if array.size > 1 or role_of(name) in _LAST_ROW or (array.shape and not factor_of(name))
    }
    groups: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    for name, array in named.items():
        groups[name.rpartition("/")[0]][name] = array
    found = {place: group for place, group in groups.items() if is_rollout(group)}
    loose = {n: a for n, a in named.items() if n.rpartition("/")[0] not in found}
    # A network's layer may be called gamma too.
    loose = {n: a for n, a in loose.items() if not factor_of(n)}
    if not found and is_rollout(loose) and not contents.is_folder:
        found = {"": loose}  # In several groups, as TorchRL's next/reward is.
    elif not found:
        found = _by_file(loose)
    masks = {name: array for name, array in arrays.items() if mask_rank(name) is not None}
    for place, group in found.items():
        group |= {n: a for n, a in loose.items() if _completes(n, a, place, group, len(found))}
        shapes = {array.shape for array in group.values()}
        group |= {
            n: a for n, a in masks.items() if a.shape in shapes and _is_near(n, place, len(found))
        }
    found |= {name: {name: a} for name, a in arrays.items() if is_rollout_table(a.columns)}
    stored = {n: a.whole() for n, a in arrays.items() if a.size == 1 and factor_of(n)}
    stored |= {name: value for name, value in contents.settings.items() if factor_of(name)}
    return [
        StoredRollout(place, group, _nearest(stored, place, found.keys() - {place}))
        for place, group in found.items()
    ]


def _by_file(arrays: dict[str, Stored]) -> dict[str, dict[str, Stored]]:
    """In a folder, groups are joined only as far up as it takes to make a rollout."""
    found = {}
    for depth in range(max((name.count("/") for name in arrays), default=0), -1, -1):
        groups: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
        for name, array in arrays.items():
            groups["/".join(name.split("/")[:-1][:depth])][name] = array
        if found := {place: group for place, group in groups.items() if is_rollout(group)}:
            break
    return found


def _completes(name: str, array: Stored, place: str, group: dict[str, Stored], count: int) -> bool:
    """Whether an array from outside a rollout's group is one that it lacks, and fits it."""
    lengths = {length for each in group.values() for length in each.shape}
    fits = all(length in lengths or length - 1 in lengths or length == 1 for length in array.shape)
    return fits and _is_near(name, place, count) and role_of(name) not in set(map(role_of, group))


def _is_near(name: str, place: str, rollouts: int) -> bool:
    return rollouts == 1 or name.startswith(f"{place}/") or name.rpartition("/")[0] == place


def _nearest(stored: dict[str, Any], place: str, rivals: set[str]) -> dict[str, Any]:
    """Returns the values of γ and λ that are stored closest to a rollout, and not with another."""

    def shared(name: str, group: str) -> int:
        pairs = zip(
            [*name.split("/")[:-1], ""], [*filter(None, group.split("/")), ""], strict=False
        )
        return int(np.cumprod([a == b for a, b in pairs]).sum())

    own = [n for n in stored if all(shared(n, place) >= shared(n, other) for other in rivals)]
    best = {
        factor_of(name): shared(name, place) for name in sorted(own, key=lambda n: shared(n, place))
    }
    return {name: stored[name] for name in own if shared(name, place) == best[factor_of(name)]}


def is_rollout_table(columns: Iterable[str]) -> bool:
    """Whether they make a rollout. A log may have columns called reward and return too."""
    roles = set(map(role_of, columns))
    return is_rollout(columns) and bool(roles & _ENDS or roles >= {"values", "advantages"})


def _from_table(columns: dict[str, Any]) -> dict[str, Any]:
    """Reads a row for each step, with perhaps a column that says which environment took it."""
    named = {
        name: column
        for name, column in columns.items()
        if role_of(name) or mask_rank(name) is not None
    }
    factors = {
        name: column[~np.isnan(column)] for name, column in columns.items() if factor_of(name)
    }
    env = next((column for name, column in columns.items() if _ENV_IDS.match(name)), None)
    if env is not None:
        counts = np.unique(env, return_counts=True)[1]
        if counts.min() != counts.max():
            raise InputError("the rollout's environments do not all have the same number of steps.")
        order = np.argsort(env, kind="stable")
        named = {name: column[order].reshape(len(counts), -1).T for name, column in named.items()}
    return {name: c[-1] if role_of(name) in _LAST_ROW else c for name, c in named.items()} | factors
