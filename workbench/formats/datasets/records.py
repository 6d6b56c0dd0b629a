"""TFRecords with a whole transition in each tf.Example, under names such as o_t and o_tp1."""

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.datasets.budget import Budget
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.flat import from_arrays
from workbench.formats.datasets.names import is_dataset, roles_in
from workbench.formats.readers.examples import FeatureReader
from workbench.formats.stored import Array, in_memory


class EncodedError(InputError):
    """Sound transitions, whose observations are bytes."""


def is_transition(features: dict[str, Array]) -> bool:
    roles = roles_in(features)
    numeric = [
        _is_numeric(features[name])
        for role in ("actions", "rewards")
        for name in roles.get(role, [])
    ]
    return is_dataset(features) and all(numeric) and "next_observations" in roles


def _is_numeric(values: Array) -> bool:
    return bool(values.dtype != bool)


class NamedRows:
    """Each feature that has a role becomes an array."""

    def __init__(self, budget: Budget, max_episode_steps: int | None) -> None:
        self.features, self._budget, self._limit = FeatureReader(), budget, max_episode_steps
        self._first: dict[str, Array] = {}
        self._columns: dict[str, bytearray] = {}

    def add(self, record: bytes, number: int, row: int) -> None:
        found = self.features.read(record)
        if not row:
            roles = roles_in(name for name, v in found.items() if len(v) and _is_numeric(v))
            name = roles_in(found)["observations"][0]
            if "observations" not in roles and not _is_numeric(found[name]):
                raise EncodedError(
                    f"{name} holds encoded pictures or other bytes, as RL Unplugged's Atari "
                    "records do, and those are not read. Decode them, and save arrays in an .npz."
                )
            roles.pop("action_count", None)
            self._first = {name: found[name] for names in roles.values() for name in names}
            self._columns = {name: bytearray() for name in self._first}
        for name, first in self._first.items():
            if (values := found.get(name)) is None:
                raise InputError(f"record {number:,} has no {name}.")
            if len(values) != len(first) or values.dtype != first.dtype:
                raise InputError(
                    f"record {number:,} has {len(values):,} of {values.dtype} in {name}, where the "
                    f"first has {len(first):,} of {first.dtype}."
                )
            self._budget.spend(values.nbytes)
            self._columns[name] += values.data

    def dataset(self, name: str) -> Dataset:
        arrays = {
            key: in_memory(np.frombuffer(self._columns[key], first.dtype).reshape(-1, len(first)))
            for key, first in self._first.items()
        }
        return from_arrays(arrays, name, "TFRecord", self._budget, self._limit)
