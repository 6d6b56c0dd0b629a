"""`workbench.load_dataset`: recognising a dataset's layout from its content, and reading it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from workbench.core.errors import InputError, InputTypeError
from workbench.core.files import user_path
from workbench.formats.blame import blaming
from workbench.formats.contents import Source, existing, leaves
from workbench.formats.datasets import minari, unplugged
from workbench.formats.datasets.dataset import Budget, Dataset
from workbench.formats.datasets.flat import from_arrays, transitions_in
from workbench.formats.readers.registry import read_file
from workbench.formats.stored import Stored, in_memory

DatasetLike = Dataset | str | os.PathLike[str] | Mapping[str, Any]

_LAYOUTS = (
    "RL Unplugged shards, a Minari dataset, a table, or arrays in HDF5, .npz, .pt or safetensors"
)


@np.errstate(all="ignore")
def load_dataset(source: DatasetLike, *, max_episode_steps: int | None = None) -> Dataset:
    """Reads a file, a folder, the prefix of a set of shards, or a mapping of arrays.

    `max_episode_steps` is the time limit, for arrays that do not flag it.
    """
    if max_episode_steps is not None and not (
        isinstance(max_episode_steps, int | np.integer) and max_episode_steps > 0
    ):
        raise InputError(f"max_episode_steps must be 1 or more, not {max_episode_steps!r}.")
    if isinstance(source, Dataset):
        if max_episode_steps is not None:
            raise InputError("max_episode_steps is for a file or arrays: a Dataset has its ends.")
        return source
    if isinstance(source, Mapping):
        found = leaves(source, lambda node: not isinstance(node, Mapping))
        arrays = {name: _stored(name, value) for name, value in found.items() if value is not None}
        with blaming("The dataset"):
            return from_arrays(arrays, "arrays", "arrays", Budget(), max_episode_steps)
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(
            f"Expected a path or a mapping of arrays, not {type(source).__name__}."
        )
    return read_dataset(os.fspath(source), os.fspath(source), Budget(), max_episode_steps)


@np.errstate(all="ignore")
def read_dataset(given: str, name: str, budget: Budget, max_episode_steps: int | None) -> Dataset:
    with blaming(name):
        if found := in_own_layout(given, name, budget, max_episode_steps):
            return found[0]
    path = existing(given)
    with blaming(name), ExitStack() as resources:
        if path.is_dir():
            raise InputError(f"it is a folder without a dataset. Expected {_LAYOUTS}.")
        contents = read_file(Source(path, resources), "tensors", "records", "logs")
        if contents is None:
            raise InputError(f"it is not recognised. Expected {_LAYOUTS}.")
        if "features" in contents.data:
            raise InputError(
                "its records are not transitions in numbers: two steps of observation, action and "
                "step_type with a reward, or else o_t, a_t, r_t, d_t and o_tp1. "
                f"They hold: {', '.join(contents.data['features'])}."
            )
        arrays = transitions_in(contents.arrays)
        return from_arrays(arrays, name, contents.format, budget, max_episode_steps)


def in_own_layout(
    given: str, name: str, budget: Budget, max_episode_steps: int | None
) -> tuple[Dataset, dict[str, Any]] | None:
    """Reads a Minari dataset or shards, with facts about their files. None for any other path."""
    path = user_path(given)
    if not given or "\0" in given:
        return None
    if dataset := minari.read_minari(path, name, budget):
        return dataset, {}
    return unplugged.read_shards(path, name, budget, max_episode_steps)


def _stored(name: str, value: Any) -> Stored:
    try:
        return in_memory(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputTypeError(f"{name} is not an array: {error}") from error
