"""Writing a dataset, as an .npz or as RL Unplugged's shards."""

from pathlib import Path
from typing import IO, Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import saving
from workbench.formats.datasets import unplugged
from workbench.formats.datasets.dataset import Dataset

_ARRAYS = {
    **{name: name for name in ("observations", "actions", "rewards", "next_observations")},
    **{name: name for name in ("terminated", "truncated", "next_actions", "action_count")},
    **{name: name for name in ("discounts", "time_diffs")},
    "action_probabilities": "probabilities",
    "action_masks": "masks",
    "next_action_masks": "next_masks",
}


def save(dataset: Dataset, path: Path, shards: int | None) -> list[Path]:
    if shards is None and path.suffix.lower() != ".npz":
        raise InputError(f"End {path.name} in .npz, or give shards= for RL Unplugged's format.")
    if shards is not None and dataset.action_count is None:
        raise InputError("Only discrete actions can be written as shards. Write an .npz instead.")
    paths = [path] if shards is None else unplugged.shard_paths(path, shards)
    if len(paths) > len(dataset):
        raise InputError(f"{len(dataset):,} transitions cannot fill {len(paths):,} shards.")
    for each, rows in zip(paths, _shares(dataset, len(paths)), strict=True):
        with saving(each) as file:
            if shards is None:
                write_npz(dataset, file)
            else:
                unplugged.write_shard(dataset, rows, file)
    return paths


def write_npz(dataset: Dataset, file: IO[bytes]) -> None:
    arrays: dict[str, Any] = {key: getattr(dataset, name) for key, name in _ARRAYS.items()}
    arrays |= {f"metrics/{name}": values for name, values in dataset.metrics.items()}
    np.savez_compressed(file, **{key: array for key, array in arrays.items() if array is not None})


def _shares(dataset: Dataset, count: int) -> list[np.ndarray]:
    """Whole episodes, where there are enough, so that each shard can be read alone."""
    rows, ends = np.arange(len(dataset)), np.cumsum(dataset.lengths)
    if len(ends) < count:
        return np.array_split(rows, count)
    return np.split(rows, [part[-1] for part in np.array_split(ends, count)[:-1]])
