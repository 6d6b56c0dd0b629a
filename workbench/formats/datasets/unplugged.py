"""Datasets in shards of TFRecords, with one transition in each tf.Example.

RL Unplugged's bsuite records hold two steps under each name. Others have names such as o_t and
o_tp1. We write the first kind.
"""

import array
import gzip
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.core.files import saving
from workbench.formats.contents import Source
from workbench.formats.datasets.dataset import MAX_ACTIONS, MAX_METRICS, ROW_BYTES, Budget, Dataset
from workbench.formats.datasets.episodes import TIME_LIMIT, in_episodes
from workbench.formats.datasets.flat import from_arrays, is_dataset, roles_in
from workbench.formats.limits import MAX_AXES, MAX_NAMES, require_at_most
from workbench.formats.masks import allowed_by
from workbench.formats.readers.examples import FeatureReader, example_bytes
from workbench.formats.readers.tfrecord import RecordReader, framed, is_tfrecord
from workbench.formats.stored import Array, in_memory

FORMAT = "RL Unplugged"
FIRST, MID, LAST = 0, 1, 2
SHARD_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})((?:\.\w+)*)")

_MOST_RECORD_BYTES = 16_000_000
_NEEDED = ("observation", "action", "reward", "step_type")
# Ours. The public shards have none of these.
_SHAPE, _COUNT, _METRIC = "observation_shape", "action_count", "metrics/"
_EXTRAS = {
    "action_probability": "probabilities",
    "time_diff": "time_diffs",
    "action_mask": "masks",
    "next_action_mask": "next_masks",
}


SHARDS = Check(
    code="dataset.shards",
    severities=("warning", "note"),
    commands=("inspect", "train"),
    summary="Only one of a set's shards was read.",
    explanation="""
        The verdict covers that shard alone. It is a note if the others lie beside it, and a warning
        if one is missing. A whole set that lacks a shard is refused.
    """,
    language="sh",
    bad="workbench inspect catch/0_full-00000-of-00005",
    good="workbench inspect catch/0_full",
)


def read_shards(
    path: Path, name: str, budget: Budget, max_episode_steps: int | None
) -> tuple[Dataset, dict[str, Any]] | None:
    """Reads one shard, or the set that `path` is the folder or prefix of. None if it is neither.

    It also returns the count of records, and their features.
    """
    if not path.is_file():
        shards = _shards_of(path)
        return _read(shards, name, budget, max_episode_steps) if shards else None
    if not _is_shard(path):
        return None
    dataset, facts = _read([path], name, budget, max_episode_steps)
    if (found := SHARD_NAME.fullmatch(path.name)) and int(found[3]) > 1:
        missing = _missing_beside(path)
        message = f"Only this shard of {int(found[3]):,} was read. {missing}".strip()
        fix = f"For all of them, name their prefix, {found[1]}, or their folder."
        dataset = dataset.noting(SHARDS.finding("warning" if missing else "note", message, fix))
    return dataset, facts


def _is_shard(path: Path, if_damaged: bool = False) -> bool:
    """Whether its records are transitions. Other libraries use these names for single steps."""
    with ExitStack() as resources:
        if not is_tfrecord(Source(path, resources)):
            return False
    reader = FeatureReader()
    try:
        for record in itertools.islice(RecordReader(path, _MOST_RECORD_BYTES), 100):
            found = reader.read(record)
            if _is_transition(found):
                return True
            if not found.keys() >= set(_NEEDED) or found["action"].dtype != np.int64:
                return False
            if len(found["step_type"]) == 2:
                return True
    except InputError:
        return if_damaged
    return False


def _shards_of(path: Path) -> list[Path]:
    """Returns the set of shards in a folder, or with `path` as its prefix, if there is one."""
    folder = path if path.is_dir() else path.parent
    prefix = None if path.is_dir() else path.name.rstrip("*").removesuffix("-")
    sets: dict[tuple[str, str, str], list[Path]] = {}
    for file in sorted(folder.iterdir()) if folder.is_dir() else []:
        if (found := SHARD_NAME.fullmatch(file.name)) and prefix in (None, found[1]):
            sets.setdefault((found[1], found[3], found[4]), []).append(file)
    sets = {key: files for key, files in sets.items() if any(_is_shard(f, True) for f in files)}
    if len(sets) > 1:
        listed = ", ".join(f"{folder / stem} ({int(count)} shards)" for stem, count, _ in sets)
        raise InputError(f"it holds {len(sets)} sets of shards. Name one: {listed}.")
    for files in sets.values():
        if missing := _missing_beside(files[0]):
            raise InputError(f"{missing} To read the others without it, name one shard's file.")
    return next(iter(sets.values()), [])


def _missing_beside(shard: Path) -> str:
    if not (found := SHARD_NAME.fullmatch(shard.name)):
        return ""
    names = [f"{found[1]}-{i:05d}-of-{found[3]}{found[4]}" for i in range(int(found[3]))]
    missing = [name for name in names if not shard.with_name(name).is_file()]
    more = f", as are {len(missing) - 1:,} more" * (len(missing) > 1)
    return f"The shard {missing[0]} is missing{more}." if missing else ""


def _read(
    paths: list[Path], name: str, budget: Budget, max_episode_steps: int | None
) -> tuple[Dataset, dict[str, Any]]:
    rows: _PairedRows | _NamedRows = _PairedRows(budget)
    records, cut_off = 0, []
    for path in paths:
        reader = RecordReader(path, _MOST_RECORD_BYTES)
        try:
            if not path.stat().st_size:
                raise InputError("it is empty (0 bytes).")
            for number, record in enumerate(reader):
                if not records + number and _is_transition(FeatureReader().read(record)):
                    rows = _NamedRows(budget, max_episode_steps)
                rows.add(record, number, records + number)
        except InputError as error:
            raise type(error)(f"shard {path.name}: {error}") from error
        records += reader.count
        cut_off += [f"{path.name} after {reader.count:,} records"] * reader.cut_off
    dataset = rows.dataset(name)
    if cut_off:
        message = f"Cut off, so that the rest is lost: {'; '.join(cut_off[:5])}."
        dataset = dataset.noting(CUT_OFF.warning(message, "Copy it again."))
    return dataset, {"records": records, "features": rows.features.seen()}


class _PairedRows:
    """Collects records of two steps. Its columns grow in place, so nothing is held twice."""

    def __init__(self, budget: Budget) -> None:
        self.features, self._budget = FeatureReader(), budget
        self._dropped: Counter[str] = Counter()
        self._stated: dict[str, Array] = {}
        self._extras: dict[str, tuple[int, array.array[float]]]
        self._start_again(0)

    def add(self, record: bytes, number: int, row: int) -> None:
        found = self.features.read(record)
        try:
            pair, actions, types = found["observation"], found["action"], found["step_type"]
            kinds, taken = types.tolist(), actions.tolist()
            reward = found["reward"].item(0) if len(pair) >= self._length else 0
        except (KeyError, IndexError):
            pair = found.get("observation", np.empty(0))
            if not (len(pair) and self._length in (0, 2 * len(pair))):
                lacking = next(name for name in _NEEDED if not len(found.get(name, ())))
                raise InputError(f"record {number:,} has no {lacking}.") from None
            self._dropped["a record has one observation"] += 1
            return
        if _COUNT in found or _SHAPE in found:
            self._stated = {k: v for k, v in found.items() if v.dtype == np.int64}
        if len(pair) != self._length and not self._fits(pair, kinds, number):
            return
        if not (kinds and taken and len(pair)):
            raise InputError(f"record {number:,} has an empty observation, action or step_type.")
        if not actions.dtype == types.dtype == np.int64:
            raise InputError(f"record {number:,} needs whole numbers in action and step_type.")
        if kinds[0] == LAST:
            self._dropped["a record spans two episodes"] += 1
            return
        discount = found["discount"].item(0) if len(found.get("discount", ())) else 1
        if not self._whole:
            self._extras = {
                name: (len(values), array.array("d"))
                for name, values in found.items()
                if len(values) and (name in _EXTRAS or name.startswith(_METRIC))
            }
            require_at_most(len(self._extras), MAX_METRICS + len(_EXTRAS), "it has {} metrics")
            self._row_bytes = ROW_BYTES + sum(8 * width for width, _ in self._extras.values())
        self._budget.spend(pair.nbytes + self._row_bytes)
        self._states += pair.data if pair.dtype == np.float32 else pair.astype(np.float32).data
        following = taken[1] if len(taken) > 1 else -1
        self._whole.extend((row, taken[0], following, kinds[0], kinds[-1]))
        self._real.extend((reward, discount))
        for name, (width, values) in self._extras.items():
            if len(found.get(name, ())) != width:
                raise InputError(f"record {number:,} lacks the {name} that the first one has.")
            values.extend(found[name].tolist())

    def _start_again(self, length: int) -> None:
        self._length, self._states = length, bytearray()
        self._whole, self._real = array.array("q"), array.array("d")
        self._extras = {}
        self._row_bytes = ROW_BYTES

    def _fits(self, pair: Array, kinds: list[int], number: int) -> bool:
        """Nothing states an observation's size, so the longest are taken to be pairs."""
        if 2 * len(pair) == self._length or (
            not self._length and (len(kinds) < 2 or len(pair) % 2)
        ):
            self._dropped["a record has one observation"] += 1
            return False
        if not len(pair) or self._length not in (0, len(pair) / 2):
            raise InputError(
                f"record {number:,} has {len(pair):,} observed values, where those before it "
                f"have {self._length:,}."
            )
        self._dropped["a record has one observation"] += len(self._real) // 2
        self._start_again(len(pair))
        return True

    def dataset(self, name: str) -> Dataset:
        if not self._whole:
            raise InputError("it holds no transitions: no record has two steps of one episode.")
        rows, actions, following, first, second = np.array(self._whole).reshape(-1, 5).T.copy()
        rewards, discounts = np.array(self._real).reshape(-1, 2).T.copy()
        self._whole, self._real = array.array("q"), array.array("d")
        shape = self._stated.get(_SHAPE, np.empty(0)).tolist()
        sound = _SHAPE in self._stated and len(shape) < MAX_AXES and min(shape, default=1) > 0
        if not sound or math.prod(shape) != self._length // 2:
            shape = [self._length // 2]
        stated = self._stated.get(_COUNT, np.empty(0))
        count = max(1, int(stated[0]) if len(stated) else int(actions.max()) + 1)
        require_at_most(count, MAX_ACTIONS, "it has {} actions")
        optional: dict[str, Any] = {"metrics": {}}
        for feature, (width, values) in self._extras.items():
            column = np.frombuffer(values).reshape(-1, width)
            if feature.endswith("mask"):
                optional[_EXTRAS[feature]] = allowed_by(column, feature) if width == count else None
            elif feature in _EXTRAS:
                optional[_EXTRAS[feature]] = column[:, 0]
            else:
                optional["metrics"][feature.removeprefix(_METRIC)] = column[:, 0]
        terminated, at = (second == LAST) | (discounts == 0), 2 * np.arange(len(rows))
        dataset = Dataset(
            name=name,
            format=FORMAT,
            states=np.frombuffer(self._states, np.float32).reshape(-1, *shape),
            at=at,
            next_at=at + 1,
            actions=actions,
            next_actions=following,
            rewards=rewards,
            terminated=terminated,
            truncated=np.zeros(len(rows), bool),
            source_rows=rows,
            action_count=count,
            discounts=None if (discounts[~terminated] == 1).all() else discounts,
            dropped=dict(+self._dropped),
            **optional,
        )
        if limits := int((terminated & (discounts != 0)).sum()):
            message = f"{limits:,} episodes end with a discount above 0, and count as terminal."
            dataset = dataset.noting(TIME_LIMIT.note(message))
        return in_episodes(dataset, first == FIRST)


class EncodedError(InputError):
    """The transitions are sound, but their observations are encoded as bytes."""


def _is_transition(features: dict[str, Array]) -> bool:
    roles = roles_in(features)
    numeric = [
        _is_numeric(features[name])
        for role in ("actions", "rewards")
        for name in roles.get(role, [])
    ]
    return is_dataset(features) and all(numeric) and "next_observations" in roles


def _is_numeric(values: Array) -> bool:
    return bool(values.dtype != bool)


class _NamedRows:
    """Collects records of whole transitions. Each feature that has a role becomes an array."""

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


# Writing


def save_shards(dataset: Dataset, prefix: Path, shards: int) -> list[Path]:
    if dataset.action_count is None:
        raise InputError("Only discrete actions can be written as shards. Write an .npz instead.")
    if not (isinstance(shards, int) and 1 <= shards <= MAX_NAMES):
        raise InputError(f"shards must be a whole number from 1 to {MAX_NAMES:,}, not {shards!r}.")
    if shards > len(dataset):
        raise InputError(f"{len(dataset):,} transitions cannot fill {shards:,} shards.")
    paths = [prefix.with_name(f"{prefix.name}-{i:05d}-of-{shards:05d}") for i in range(shards)]
    for path, rows in zip(paths, _shares(dataset, shards), strict=True):
        with saving(path) as file, gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            for features in _examples(dataset, rows):
                packed.write(framed(example_bytes(features)))
    return paths


def _shares(dataset: Dataset, count: int) -> list[Array]:
    """Splits the rows into whole episodes, if there are enough, so that a shard stands alone."""
    rows, ends = np.arange(len(dataset)), np.cumsum(dataset.lengths)
    if len(ends) < count:
        return np.array_split(rows, count)
    return np.split(rows, [part[-1] for part in np.array_split(ends, count)[:-1]])


def _examples(dataset: Dataset, rows: Array) -> Iterator[dict[str, Array]]:
    ended, following = dataset.ended, dataset.following_actions()
    firsts = np.where(np.append(True, ended[:-1]) & dataset.ordered, FIRST, MID)
    columns = {
        "action": np.stack([dataset.actions, np.where(ended, 0, following)], 1),
        "step_type": np.stack([firsts, np.where(ended, LAST, MID)], 1),
        "reward": dataset.rewards,
        "discount": dataset.step_discounts(1),
        **{_METRIC + name: values for name, values in dataset.metrics.items()},
    }
    if (returns := dataset.returns) is not None:
        columns["episodic_reward"] = np.repeat(returns, dataset.lengths)
    for feature, name in _EXTRAS.items():
        if (values := getattr(dataset, name)) is not None:
            columns[feature] = values
    stated = {
        _SHAPE: np.array(dataset.states.shape[1:], int),
        _COUNT: np.array(dataset.action_count),
    }
    for row in rows:
        pair = dataset.states[[dataset.at[row], dataset.next_at[row]]].astype(np.float32)
        yield {"observation": pair, **{k: values[row] for k, values in columns.items()}, **stated}
        stated = {}
