"""Minari's datasets: arrays for each episode, with one more observation than actions.

An episode is a group in one HDF5 file, or a folder with a Parquet or Arrow table.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.formats.contents import Source, optional_library
from workbench.formats.datasets.dataset import MAX_ACTIONS, ROW_BYTES, Budget, Dataset
from workbench.formats.datasets.flat import discrete_or_not, logged_probabilities, roles_in
from workbench.formats.limits import MAX_AXES, MAX_IN_MEMORY_BYTES, MAX_TEXT_BYTES, require_at_most
from workbench.formats.masks import allowed_by
from workbench.formats.readers.hdf5_files import as_text, open_hdf5, why_unreadable
from workbench.formats.stored import Array
from workbench.formats.text import read_text

FORMAT = "Minari"

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_TABLE_FORMATS = ("parquet", "arrow")
_TABLE_FILE = re.compile(r"part-([0-9]{1,9})\.(parquet|arrow)")
_EPISODE_GROUP = re.compile(r"episode_([0-9]{1,18})")
_PER_STEP = ("actions", "rewards", "terminations", "truncations")
_INFOS = ("probabilities", "log_probabilities", "masks")


class _Discrete(NamedTuple):
    start: int
    actions: int | None


class _Episode(NamedTuple):
    """One episode in its file, whose arrays have names such as `observations/position`."""

    label: str
    names: Callable[[], list[str]]
    read: Callable[[str], Array]


def read_minari(path: Path, name: str, budget: Budget) -> Dataset | None:
    """Reads a dataset's folder, its `data` folder, or its HDF5 file. None for any other path."""
    folders = (path, path / "data") if path.is_dir() else ()
    with ExitStack() as resources:
        if folder := next((f for f in folders if (f / _MAIN).is_file() or holds_tables(f)), None):
            metadata = _metadata(folder)
            if not (folder / _MAIN).is_file():
                return _dataset(_tables(folder, metadata, budget), metadata, name, budget)
            if not (file := open_hdf5(Source(folder / _MAIN, resources))):
                raise InputError(f"{_MAIN} is empty, or not HDF5.")
        elif (
            path.is_file() and (file := open_hdf5(Source(path, resources))) and _has_episodes(file)
        ):
            metadata = _metadata(path.parent) if path.name == _MAIN else {}
        else:
            return None
        for key in {"action_space", "total_steps"} - metadata.keys():
            metadata[key] = file.attrs.get(key)  # Where older releases keep it.
        return _dataset(_Groups(file, budget).episodes(), metadata, name, budget)


def holds_tables(folder: Path) -> bool:
    """Whether it is the `data` folder of a dataset in Parquet or Arrow."""
    return _metadata(folder).get("data_format") in _TABLE_FORMATS


def is_own_file(path: Path) -> bool:
    """Whether a file in a dataset's folder is one that Minari writes."""
    return path.name in (_MAIN, _METADATA) or bool(_TABLE_FILE.fullmatch(path.name))


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    try:
        found = json.loads(read_text(path, MAX_TEXT_BYTES)) if path.is_file() else {}
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _discrete_space(described: Any) -> _Discrete | None:
    """Reads the action space, or returns None if it is not discrete.

    Without a description, the actions will show what they are.
    """
    if not isinstance(described, str | bytes) or not described:
        return _Discrete(0, None)
    with suppress(ValueError, RecursionError):
        if isinstance(space := json.loads(described), dict):
            if space.get("type", "Discrete") != "Discrete":
                return None
            start, count = space.get("start", 0), space.get("n")
            counts = count is None or (type(count) is int and count > 0)
            if counts and type(start) is int and abs(start) < 2**53:
                return _Discrete(start, count)
    raise InputError(f"the action_space in its metadata is corrupt: {described[:100]!r}")


# From episodes to a dataset


def _dataset(
    episodes: Iterator[_Episode], metadata: dict[str, Any], name: str, budget: Budget
) -> Dataset:
    space, columns = _discrete_space(metadata.get("action_space")), None
    for episode in episodes:
        try:
            columns = columns or _Columns(episode.names(), budget)
            columns.add(episode.read)
        except InputError as error:
            raise type(error)(f"{episode.label}: {error}") from error
    if columns is None:
        raise InputError("it holds no episodes.")
    dataset, stated = columns.dataset(name, space), metadata.get("total_steps")
    if isinstance(stated, int | np.integer) and stated != len(dataset):
        message = f"Its metadata counts {stated} steps, but its episodes hold {len(dataset):,}."
        dataset = dataset.noting(CUT_OFF.warning(message, "Copy it again."))
    return dataset


class _Columns:
    """Appends each episode's arrays to one column for each role, which grows in place."""

    def __init__(self, names: list[str], budget: Budget) -> None:
        """`names` are those of the first episode's arrays."""
        observed = (name for name in names if name.split("/")[0] == "observations")
        self._parts = {
            "observations": roles_in(observed).get("observations", []),
            "actions": [name for name in names if name.split("/")[0] == "actions"],
        }
        for role, parts in self._parts.items():
            if not parts:
                raise InputError(f"it has no {role}.")
        self._parts |= {role: [role] for role in _PER_STEP[1:]}
        infos = roles_in(name for name in names if name.startswith("infos/"))
        self._parts |= {role: infos[role][:1] for role in _INFOS if role in infos}
        self._columns = {role: bytearray() for role in self._parts}
        self._kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._lengths: list[int] = []
        self._budget, self._empty = budget, 0

    def add(self, read: Callable[[str], Array]) -> None:
        found = {role: _side_by_side(names, read) for role, names in self._parts.items()}
        if not (steps := len(found["rewards"])):
            self._empty += 1
            return
        for role, values in found.items():
            self._append(role, values, steps)
        self._budget.spend(steps * ROW_BYTES)
        self._lengths.append(steps)

    def _append(self, role: str, values: Array, steps: int) -> None:
        if role in _INFOS and len(values) == steps:  # As a rule they start with the reset's.
            ends = [values, np.ones_like(values[:1])]
            values = np.concatenate(ends if role == "masks" else ends[::-1])
        dtype, shape = self._kinds.setdefault(role, (values.dtype, values.shape[1:]))
        wanted = (steps + (role not in _PER_STEP), *shape)
        if role in _PER_STEP[1:] and math.prod(shape) != 1:
            wanted = (steps,)
        if not values.size and role not in _INFOS:
            raise InputError(f"its {role} are empty.")
        if values.shape != wanted:
            raise InputError(f"its {role} are {list(values.shape)}; expected {list(wanted)}.")
        # Rewards may be whole numbers in one episode.
        if values.dtype != dtype and not np.can_cast(values.dtype, dtype):
            wider = np.result_type(dtype, values.dtype)
            self._columns[role] = bytearray(self._column(role).astype(wider).data)
            dtype, self._kinds[role] = wider, (wider, shape)
        self._columns[role] += np.ascontiguousarray(values, dtype).data

    def _column(self, role: str) -> Array:
        dtype, shape = self._kinds[role]
        flat = np.frombuffer(self._columns[role], dtype)
        return flat.reshape(len(flat) // max(math.prod(shape), 1), *shape)

    def dataset(self, name: str, space: _Discrete | None) -> Dataset:
        if not self._lengths:
            raise InputError("it holds no transitions.")
        lengths = np.array(self._lengths)
        rows = np.arange(lengths.sum())
        at = rows + np.repeat(np.arange(len(lengths)), lengths)
        actions, count = self._column("actions"), None
        if space:
            actions, count = discrete_or_not(
                actions - np.int64(space.start) if space.start else actions
            )
        optional: dict[str, Any] = {}
        if space and count is not None:
            count = space.actions or count
            require_at_most(count, MAX_ACTIONS, "it has {} actions")
            for role in self._parts.keys() & _INFOS:
                column = self._column(role)
                if role == "masks" and column.shape[1:] == (count,):
                    masks = allowed_by(column, "The action mask")
                    optional |= {"masks": masks[at], "next_masks": masks[at + 1]}
                elif role != "masks" and math.prod(column.shape[1:]) in (1, count):
                    optional["probabilities"] = logged_probabilities(column[at + 1], actions, role)
        terminated, truncated = (self._column(role).ravel() != 0 for role in _PER_STEP[2:])
        truncated[np.cumsum(lengths) - 1] = True
        return Dataset(
            name=name,
            format=FORMAT,
            states=self._column("observations"),
            at=at,
            next_at=at + 1,
            actions=actions,
            rewards=self._column("rewards").reshape(len(rows)).astype(np.float64),
            terminated=terminated,
            truncated=truncated & ~terminated,
            source_rows=rows,
            action_count=count,
            dropped={"an episode has no steps": self._empty} if self._empty else {},
            **optional,
        )


def _side_by_side(names: list[str], read: Callable[[str], Array]) -> Array:
    """Reads the parts of a nested observation or action as one array, flat within each step."""
    parts = list(map(read, names))
    if len(parts) == 1:
        return parts[0]
    if len({len(part) for part in parts}) != 1:
        raise InputError(f"{', '.join(names[:5])} differ in length.")
    return np.concatenate([p.reshape(len(p), math.prod(p.shape[1:])) for p in parts], 1)


def _decoded(jpegs: Any, budget: Budget) -> Array:
    frames = []
    for content in jpegs:
        image = optional_library("PIL.Image", "JPEG").open(io.BytesIO(content), formats=["JPEG"])
        budget.spend(image.width * image.height * len(image.getbands()))
        frames.append(np.asarray(image))
    if len({frame.shape for frame in frames}) != 1:
        raise InputError("its pictures are missing, or differ in size.")
    return np.stack(frames)


def _no_numbers(name: str) -> InputError:
    return InputError(f"{name} must hold numbers for each step. Text cannot be read.")


# HDF5


def _has_episodes(file: Any) -> bool:
    first = as_text(next(iter(file), ""))
    if not _EPISODE_GROUP.fullmatch(first):
        return False
    _require_own(file.id, first.encode())
    return hasattr(file[first], "keys") and set(file[first]) >= {"observations", *_PER_STEP}


def _require_own(group: Any, name: bytes) -> None:
    """Refuses a link, through which an upload could read the server's other files."""
    try:
        link = group.links.get_info(name)
    except (KeyError, RuntimeError):
        if group.links.exists(name):
            raise
        raise InputError(f"it has no {name.decode()}.") from None
    if link.type != 0:  # H5L_TYPE_HARD
        raise InputError(f"its {name.decode()} is a link to elsewhere, and was not read.")


class _Groups:
    """Reads the episodes of an HDF5 file.

    A million steps may be half a million arrays, so it uses h5py's low-level API, which opens one
    in half the time.
    """

    def __init__(self, file: Any, budget: Budget) -> None:
        self._h5, self._file, self._budget = optional_library("h5py", "HDF5"), file, budget
        self._types: dict[str, tuple[Any, np.dtype[Any], Any]] = {}

    def episodes(self) -> Iterator[_Episode]:
        keys = filter(None, map(_EPISODE_GROUP.fullmatch, map(as_text, self._file)))
        for _, key in sorted((int(key[1]), key[0]) for key in keys):
            group = self._open_group(self._file.id, key)
            yield _Episode(key, partial(self._names, group), partial(self._read, group))

    def _names(self, episode: Any) -> list[str]:
        found: dict[str | bytes, Any] = {}
        self._h5.Group(episode).visititems(found.__setitem__)
        return [as_text(name) for name, node in found.items() if hasattr(node, "shape")]

    def _open(self, group: Any, name: str) -> Any:
        _require_own(group, name.encode())
        return self._h5.h5o.open(group, name.encode())

    def _open_group(self, parent: Any, name: str) -> Any:
        if not isinstance(group := self._open(parent, name), self._h5.h5g.GroupID):
            raise InputError(f"its {name} is not a group.")
        return group

    def _read(self, group: Any, name: str) -> Array:
        h5, (*folders, last) = self._h5, name.split("/")
        for folder in folders:
            group = self._open_group(group, folder)
        if not isinstance(node := self._open(group, last), h5.h5d.DatasetID):
            raise InputError(f"its {name} is not an array.")
        if problem := why_unreadable(node):
            raise InputError(f"{name} {problem}")
        shape, stored = node.shape, node.get_type()
        if name not in self._types or self._types[name][0] != stored:
            dtype = stored.dtype.newbyteorder("=")
            self._types[name] = stored, dtype, h5.h5t.py_create(dtype)
        _, dtype, in_memory = self._types[name]
        ragged = dtype.kind == "O" and h5.check_vlen_dtype(node.dtype) == np.uint8
        if not shape or not ((ragged and len(shape) == 1) or dtype.kind in "biuf"):
            raise _no_numbers(name)
        self._budget.spend(math.prod(shape) * dtype.itemsize)
        if ragged:
            return _decoded(h5.Dataset(node), self._budget)
        values = np.empty(shape, dtype)
        if values.size:
            node.read(h5.h5s.ALL, h5.h5s.ALL, values, in_memory)
        may_be_jpeg = values.ndim == 2 and values.shape[1] > 100 and dtype == np.uint8
        if may_be_jpeg and values.size and (values[:, :2] == (255, 216)).all():
            return _decoded(values, self._budget)
        return values


# Parquet and Arrow


def _tables(folder: Path, metadata: dict[str, Any], budget: Budget) -> Iterator[_Episode]:
    shapes = {
        role: _box_shape(metadata.get(f"{role[:-1]}_space")) for role in ("observations", "actions")
    }
    numbers = [e.name for e in folder.iterdir() if e.is_dir() and re.fullmatch("[0-9]+", e.name)]
    for number in sorted(numbers, key=int):
        table = _Table(folder / number, shapes, budget)
        yield _Episode(f"episode {number}", table.names, table.read)


def _box_shape(described: Any) -> list[int]:
    """Returns the shape that a space's description states, which a table has flattened."""
    with suppress(TypeError, ValueError, KeyError, RecursionError):
        shape = json.loads(described)["shape"]
        if len(shape) < MAX_AXES and all(type(length) is int and length > 0 for length in shape):
            return list(shape)
    return []


class _Table:
    """Reads one episode's table. It has a row for each observation, so the last is no step."""

    def __init__(self, folder: Path, shapes: dict[str, list[int]], budget: Budget) -> None:
        self._folder, self._shapes, self._budget = folder, shapes, budget
        self._arrow = optional_library("pyarrow", "Parquet and Arrow")

    @cached_property
    def _columns(self) -> dict[str, Any]:
        files = filter(None, (_TABLE_FILE.fullmatch(file.name) for file in self._folder.iterdir()))
        parts = [self._part(name) for _, name in sorted((int(f[1]), f[0]) for f in files)]
        if not parts:
            raise InputError("its table is missing.")
        table = self._arrow.concat_tables(parts)
        table.validate(full=True)
        return dict(self._leaves("", table.column_names, (c.combine_chunks() for c in table)))

    def _part(self, name: str) -> Any:
        path = self._folder / name
        if path.suffix == ".arrow":
            with self._arrow.OSFile(str(path)) as file:
                return self._arrow.ipc.open_file(file).read_all()
        with optional_library("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
            size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
            require_at_most(size, MAX_IN_MEMORY_BYTES, "its table unpacks to at least {} bytes")
            return file.read(use_threads=False)

    def _leaves(self, prefix: str, names: Any, columns: Any) -> Iterator[tuple[str, Any]]:
        for name, column in zip(names, columns, strict=True):
            if self._arrow.types.is_struct(column.type):
                fields = [field.name for field in column.type]
                yield from self._leaves(f"{prefix}{name}/", fields, column.flatten())
            else:
                yield prefix + name, column

    def names(self) -> list[str]:
        return list(self._columns)

    def read(self, name: str) -> Array:
        if (column := self._columns.get(name)) is None:
            raise InputError(f"it has no {name}.")
        types, shape = self._arrow.types, [len(column)]
        if types.is_binary(column.type):
            return _decoded(column.to_pylist(), self._budget)
        while types.is_fixed_size_list(column.type) or types.is_list(column.type):
            values = column.flatten()
            shape.append(len(values) // max(len(column), 1))
            if len(column) and {*column.value_lengths().to_pylist()} != {shape[-1]}:
                raise InputError(f"the rows of {name} differ in length.")
            column = values
        array: Array = column.to_numpy(zero_copy_only=False)
        if array.dtype.kind not in "biuf":
            raise _no_numbers(name)
        self._budget.spend(array.nbytes)
        if (stated := self._shapes.get(name)) and math.prod(stated) == math.prod(shape[1:]):
            shape[1:] = stated
        return array.reshape(shape)[: -1 if name.split("/")[0] in _PER_STEP else None]
