"""Finding a rollout among a file's arrays, or in a table's columns."""

from typing import Any

import numpy as np

from workbench.checks.rollout.arrays import is_rollout, role_of
from workbench.errors import InputError
from workbench.formats.contents import Contents, words_of

MAX_ROLLOUT_STEPS = 20_000_000

_COPY_NAMES = (["env"], ["env", "id"], ["env", "index"], ["environment"], ["copy"])
_ENDS = {"terminated", "truncated", "time_outs", "dones", "episode_starts"}


def rollout_in(contents: Contents) -> dict[str, Any] | None:
    for table in contents.arrays.values():
        if table.columns:
            return _from_table(dict(zip(table.columns, table.whole().T, strict=True)))
    named = {n: a for n, a in contents.arrays.items() if role_of(n) and a.element.is_numeric}
    if not is_rollout(name for name, array in named.items() if array.shape):
        return None
    if (largest := max(array.size for array in named.values())) > MAX_ROLLOUT_STEPS:
        limit = f"the limit of {MAX_ROLLOUT_STEPS:,}"
        raise InputError(f"the rollout has {largest:,} steps, over {limit}. Save fewer copies.")
    return {name: array.whole() for name, array in named.items()}


def _from_table(columns: dict[str, Any]) -> dict[str, Any] | None:
    """One row for each step, and perhaps a column that says which copy took it."""
    named = {name: column for name, column in columns.items() if role_of(name)}
    roles = set(map(role_of, named))
    # A log may have columns called reward and return too.
    if not (is_rollout(named) and (roles & _ENDS or roles >= {"values", "advantages"})):
        return None
    copy = next((column for name, column in columns.items() if words_of(name) in _COPY_NAMES), None)
    if copy is not None:
        counts = np.unique(copy, return_counts=True)[1]
        if counts.min() != counts.max():
            raise InputError("the rollout's copies do not all have the same number of steps.")
        order = np.argsort(copy, kind="stable")
        named = {name: column[order].reshape(len(counts), -1).T for name, column in named.items()}
    last_row = ("last_values", "last_dones", "gamma", "gae_lambda")
    return {
        name: column[-1] if role_of(name) in last_row else column for name, column in named.items()
    }
