"""Minari's HDF5 layout: a group for each episode, with one more observation than actions."""

import io
import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.findings import Finding
from workbench.formats.contents import Source, optional_library
from workbench.formats.datasets.budget import ROW_BYTES, Budget
from workbench.formats.datasets.dataset import MAX_ACTIONS, Dataset
from workbench.formats.datasets.flat import discrete_or_not, logged_probabilities
from workbench.formats.datasets.names import roles_in
from workbench.formats.limits import MAX_IN_MEMORY_BYTES, MAX_TEXT_BYTES, require_at_most
from workbench.formats.readers.hdf5_files import open_hdf5
from workbench.formats.stored import Array
from workbench.formats.text import read_text

FORMAT = "Minari"

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_PER_STEP = ("actions", "rewards", "terminations", "truncations")
_INFOS = ("probabilities", "log_probabilities", "masks")


def minari_file(path: Path) -> Path | None:
    """`path` is the dataset's folder, its `data` folder, or the HDF5 file."""
    for folder in (path, path / "data") if path.is_dir() else ():
        if (folder / _MAIN).is_file():
            return folder / _MAIN
        if (folder / _METADATA).is_file() and _metadata(folder).get("data_format") == "arrow":
            raise InputError("it is in Minari's Arrow format. Only its HDF5 format can be read.")
    if not path.is_file():
        return None
    with ExitStack() as resources:
        file = open_hdf5(Source(path, resources))
        first = next(iter(file), "") if file else ""
        if not re.fullmatch(r"episode_\d+", first):
            return None
        _require_own(file.id, first.encode())
        names = set(file[first]) if hasattr(file[first], "keys") else set()
        return path if names >= {"observations", *_PER_STEP} else None


def read_minari(path: Path, name: str, budget: Budget) -> Dataset:
    with ExitStack() as resources:
        if not (file := open_hdf5(Source(path, resources))):
            raise InputError(f"{path.name} is empty, or not HDF5.")
        # Older releases keep the metadata in the file's attributes.
        metadata = dict(file.attrs) | (_metadata(path.parent) if path.name == _MAIN else {})
        numbered = [(int(key[8:]), key) for key in file if re.fullmatch(r"episode_\d+", key)]
        if not numbered:
            raise InputError("it holds no episodes.")
        episodes = _Episodes(file, min(numbered)[1], budget)
        for _, key in sorted(numbered):
            episodes.add(key)
    dataset = episodes.dataset(name, json.loads(metadata.get("action_space") or "{}"))
    if (stated := metadata.get("total_steps", len(dataset))) != len(dataset):
        message = f"Its metadata counts {stated} steps, but its episodes hold {len(dataset):,}."
        dataset = dataset.noting(Finding("file.cut-off", "warning", message, "Copy it again."))
    return dataset


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    try:
        found = json.loads(read_text(path, MAX_TEXT_BYTES)) if path.is_file() else {}
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _require_own(group: Any, name: bytes) -> None:
    """An upload must not read the server's files, through a link to another."""
    if not group.links.exists(name):
        raise InputError(f"it has no {name.decode()}.")
    if group.links.get_info(name).type != 0:  # H5L_TYPE_HARD
        raise InputError(f"its {name.decode()} is a link to elsewhere, and was not read.")


class _Episodes:
    """Through h5py's low-level calls, since a million steps may be half a million arrays."""

    def __init__(self, file: Any, first: str, budget: Budget) -> None:
        self._h5, self._file, self._budget = optional_library("h5py", "HDF5"), file, budget
        _require_own(file.id, first.encode())
        names: list[str] = []
        file[first].visititems(lambda name, x: names.append(name) if hasattr(x, "shape") else None)
        self._parts = {
            kind: roles_in(n for n in names if n.split("/")[0] == kind).get(kind, [])
            for kind in ("observations", "actions")
        }
        if not self._parts["observations"]:
            raise InputError(f"{first} has no observations.")
        self._parts["actions"] = [n for n in names if n.split("/")[0] == "actions"]
        self._parts |= {kind: [kind] for kind in _PER_STEP[1:]}
        infos = roles_in(name for name in names if name.startswith("infos/"))
        self._parts |= {role: infos[role][:1] for role in _INFOS if role in infos}
        self._columns = {kind: bytearray() for kind in self._parts}
        self._kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._types: dict[str, tuple[Any, np.dtype[Any], Any]] = {}
        self._lengths: list[int] = []
        self._empty = 0

    def add(self, key: str) -> None:
        try:
            episode = self._open(self._file.id, key)
            found = {kind: self._joined(episode, names) for kind, names in self._parts.items()}
            if not (steps := len(found["rewards"])):
                self._empty += 1
                return
            for kind, values in found.items():
                self._append(kind, values, steps)
        except InputError as error:
            raise type(error)(f"{key}: {error}") from error
        self._budget.spend(steps * ROW_BYTES)
        self._lengths.append(steps)

    def _append(self, kind: str, values: Array, steps: int) -> None:
        if kind in _INFOS and len(values) == steps:  # As a rule they start with the reset's.
            ends = [values, np.ones_like(values[:1])]
            values = np.concatenate(ends if kind == "masks" else ends[::-1])
        dtype, shape = self._kinds.setdefault(kind, (values.dtype, values.shape[1:]))
        wanted = (steps + (kind not in _PER_STEP), *shape)
        if values.shape != wanted:
            raise InputError(f"its {kind} are {list(values.shape)}; expected {list(wanted)}.")
        if not np.can_cast(values.dtype, dtype):  # Rewards may be whole numbers in one episode.
            wider = np.result_type(dtype, values.dtype)
            self._columns[kind] = bytearray(self._column(kind).astype(wider).data)
            dtype, self._kinds[kind] = wider, (wider, shape)
        self._columns[kind] += np.ascontiguousarray(values, dtype).data

    def _column(self, kind: str) -> Array:
        dtype, shape = self._kinds[kind]
        return np.frombuffer(self._columns[kind], dtype).reshape(-1, *shape)

    def _open(self, node: Any, name: str) -> Any:
        for part in name.encode().split(b"/"):
            _require_own(node, part)
            node = self._h5.h5o.open(node, part)
        return node

    def _joined(self, episode: Any, names: list[str]) -> Array:
        parts = [self._read(self._open(episode, name), name) for name in names]
        if len(parts) == 1:
            return parts[0]
        if len({len(part) for part in parts}) != 1:
            raise InputError(f"{', '.join(names[:5])} differ in length.")
        return np.concatenate([p.reshape(len(p), math.prod(p.shape[1:])) for p in parts], 1)

    def _read(self, node: Any, name: str) -> Array:
        h5, layout = self._h5, node.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5.h5d.VIRTUAL:
            raise InputError(f"{name} is kept in other files, and was not read.")
        shape, stored = node.shape, node.get_type()
        if name not in self._types or self._types[name][0] != stored:
            dtype = stored.dtype.newbyteorder("=")
            self._types[name] = stored, dtype, h5.h5t.py_create(dtype)
        _, dtype, in_memory = self._types[name]
        if layout.get_layout() == h5.h5d.CHUNKED:
            chunk_bytes = math.prod(layout.get_chunk()) * dtype.itemsize
            require_at_most(chunk_bytes, MAX_IN_MEMORY_BYTES, "one chunk has {} bytes")
        ragged = dtype.kind == "O" and h5.check_vlen_dtype(node.dtype) == np.uint8
        if not shape or not (ragged or dtype.kind in "biuf"):
            raise InputError(f"{name} must hold numbers for each step. Text cannot be read.")
        self._budget.spend(math.prod(shape) * dtype.itemsize)
        if ragged:
            return self._pictures(h5.Dataset(node))
        values = np.empty(shape, dtype)
        if values.size:
            node.read(h5.h5s.ALL, h5.h5s.ALL, values, in_memory)
        jpeg = dtype == np.uint8 and len(shape) == 2 and shape[1] > 100 and values.size
        return self._pictures(values) if jpeg and (values[:, :2] == (255, 216)).all() else values

    def _pictures(self, encoded: Any) -> Array:
        frames = []
        for content in encoded:
            image = optional_library("PIL.Image", "JPEG").open(
                io.BytesIO(content), formats=["JPEG"]
            )
            self._budget.spend(image.width * image.height * len(image.getbands()))
            frames.append(np.asarray(image))
        return np.stack(frames)

    def dataset(self, name: str, space: dict[str, Any]) -> Dataset:
        if not self._lengths:
            raise InputError("it holds no transitions.")
        lengths = np.array(self._lengths)
        rows = np.arange(lengths.sum())
        at = rows + np.repeat(np.arange(len(lengths)), lengths)
        actions, count = self._column("actions"), None
        if space.get("type", "Discrete") == "Discrete":
            actions, count = discrete_or_not(actions - int(space.get("start", 0)))
        optional: dict[str, Any] = {}
        if count is not None:
            count = int(space.get("n", count))
            require_at_most(count, MAX_ACTIONS, "it has {} actions")
            for role in self._parts.keys() & _INFOS:
                column = self._column(role)
                if role == "masks" and column.shape[1:] == (count,):
                    optional |= {"masks": column[at] != 0, "next_masks": column[at + 1] != 0}
                elif role != "masks" and column[0].size in (1, count):
                    optional["probabilities"] = logged_probabilities(column[at + 1], actions, role)
        terminated, truncated = (self._column(kind).ravel() != 0 for kind in _PER_STEP[2:])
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
