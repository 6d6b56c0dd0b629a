"""Minari's HDF5 layout: a group for each episode, with one more observation than actions."""

import io
import json
import math
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.formats.contents import Source, optional_library
from workbench.formats.datasets.budget import ROW_BYTES, Budget
from workbench.formats.datasets.dataset import MAX_ACTIONS, Dataset
from workbench.formats.datasets.flat import discrete_or_not, logged_probabilities
from workbench.formats.datasets.names import roles_in
from workbench.formats.datasets.twins import Twins
from workbench.formats.limits import MAX_TEXT_BYTES, require_at_most
from workbench.formats.masks import allowed_by
from workbench.formats.readers.hdf5_files import as_text, open_hdf5, why_unreadable
from workbench.formats.stored import Array
from workbench.formats.text import read_text

FORMAT = "Minari"

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
OWN_FILES = (_MAIN, _METADATA)
_PER_STEP = ("actions", "rewards", "terminations", "truncations")
_EPISODE = re.compile(r"episode_([0-9]{1,18})")
_INFOS = ("probabilities", "log_probabilities", "masks")


class _Discrete(NamedTuple):
    start: int
    actions: int | None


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
        first = as_text(next(iter(file), "")) if file else ""
        if not _EPISODE.fullmatch(first):
            return None
        _require_own(file.id, first.encode())
        names = set(file[first]) if hasattr(file[first], "keys") else set()
        return path if names >= {"observations", *_PER_STEP} else None


def read_minari(path: Path, name: str, budget: Budget) -> Dataset:
    with ExitStack() as resources:
        if not (file := open_hdf5(Source(path, resources))):
            raise InputError(f"{path.name} is empty, or not HDF5.")
        metadata = _metadata(path.parent) if path.name == _MAIN else {}
        # Older releases keep it in the file's attributes.
        for key in {"action_space", "total_steps"} - metadata.keys():
            metadata[key] = file.attrs.get(key)
        space = _discrete_space(metadata["action_space"])
        keys = filter(None, map(_EPISODE.fullmatch, map(as_text, file)))
        numbered = [(int(key[1]), key[0]) for key in keys]
        if not numbered:
            raise InputError("it holds no episodes.")
        twins = Twins(resources.enter_context(path.open("rb")))
        episodes = _Episodes(file, min(numbered)[1], budget, twins)
        for _, key in sorted(numbered):
            episodes.add(key)
    dataset, stated = episodes.dataset(name, space), metadata["total_steps"]
    if isinstance(stated, int | np.integer) and stated != len(dataset):
        message = f"Its metadata counts {stated} steps, but its episodes hold {len(dataset):,}."
        dataset = dataset.noting(Finding("file.cut-off", "warning", message, "Copy it again."))
    return dataset


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    try:
        found = json.loads(read_text(path, MAX_TEXT_BYTES)) if path.is_file() else {}
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _discrete_space(described: Any) -> _Discrete | None:
    """None for any other kind. Without a description, the actions will show what they are."""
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


def _require_own(group: Any, name: bytes) -> int:
    """Its address. An upload must not read the server's files, through a link to another."""
    try:
        link = group.links.get_info(name)
    except (KeyError, RuntimeError):
        if group.links.exists(name):
            raise
        raise InputError(f"it has no {name.decode()}.") from None
    if link.type != 0:  # H5L_TYPE_HARD
        raise InputError(f"its {name.decode()} is a link to elsewhere, and was not read.")
    return int(link.u)


class _Episodes:
    """Through h5py's low-level calls, since a million steps may be half a million arrays."""

    def __init__(self, file: Any, first: str, budget: Budget, twins: Twins) -> None:
        self._twins = twins
        self._h5, self._file, self._budget = optional_library("h5py", "HDF5"), file, budget
        _require_own(file.id, first.encode())
        names: list[str] = []
        if isinstance(group := file[first], self._h5.Group):
            group.visititems(lambda n, x: names.append(as_text(n)) if hasattr(x, "shape") else None)
        self._parts = {
            kind: roles_in(n for n in names if n.split("/")[0] == kind).get(kind, [])
            for kind in ("observations", "actions")
        }
        if not self._parts["observations"]:
            raise InputError(f"{first} has no observations.")
        self._parts["actions"] = [n for n in names if n.split("/")[0] == "actions"]
        if not self._parts["actions"]:
            raise InputError(f"{first} has no actions.")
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
        if kind in _PER_STEP[1:] and math.prod(shape) != 1:
            wanted = (steps,)
        if not values.size and kind not in _INFOS:
            raise InputError(f"its {kind} are empty.")
        if values.shape != wanted:
            raise InputError(f"its {kind} are {list(values.shape)}; expected {list(wanted)}.")
        # Rewards may be whole numbers in one episode.
        if values.dtype != dtype and not np.can_cast(values.dtype, dtype):
            wider = np.result_type(dtype, values.dtype)
            self._columns[kind] = bytearray(self._column(kind).astype(wider).data)
            dtype, self._kinds[kind] = wider, (wider, shape)
        self._columns[kind] += np.ascontiguousarray(values, dtype).data

    def _column(self, kind: str) -> Array:
        dtype, shape = self._kinds[kind]
        flat = np.frombuffer(self._columns[kind], dtype)
        return flat.reshape(len(flat) // max(math.prod(shape), 1), *shape)

    def _open(self, node: Any, name: str) -> Any:
        for part in name.encode().split(b"/"):
            _require_own(node, part)
            node = self._h5.h5o.open(node, part)
            if not isinstance(node, self._h5.h5g.GroupID):
                raise InputError(f"its {part.decode()} is not a group.")
        return node

    def _joined(self, episode: Any, names: list[str]) -> Array:
        parts = [self._values(episode, name) for name in names]
        if len(parts) == 1:
            return parts[0]
        if len({len(part) for part in parts}) != 1:
            raise InputError(f"{', '.join(names[:5])} differ in length.")
        return np.concatenate([p.reshape(len(p), math.prod(p.shape[1:])) for p in parts], 1)

    def _values(self, episode: Any, name: str) -> Array:
        folder, _, last = name.rpartition("/")
        group = self._open(episode, folder) if folder else episode
        address = _require_own(group, last.encode())
        if (values := self._twins.read(name, address)) is not None:
            self._budget.spend(values.nbytes)
        else:
            values = self._read(self._h5.h5o.open(group, last.encode()), name, address)
        jpeg = values.ndim == 2 and values.shape[1] > 100 and values.dtype == np.uint8
        if jpeg and values.size and (values[:, :2] == (255, 216)).all():
            return self._pictures(values)
        return values

    def _read(self, node: Any, name: str, address: int) -> Array:
        h5 = self._h5
        if not isinstance(node, h5.h5d.DatasetID):
            raise InputError(f"its {name} is not an array.")
        if problem := why_unreadable(node):
            raise InputError(f"{name} {problem}")
        shape, stored = node.shape, node.get_type()
        if name not in self._types or self._types[name][0] != stored:
            dtype = stored.dtype.newbyteorder("=")
            self._types[name] = stored, dtype, h5.h5t.py_create(dtype)
        _, dtype, in_memory = self._types[name]
        ragged = (
            dtype.kind == "O"
            and len(shape or ()) == 1
            and h5.check_vlen_dtype(node.dtype) == np.uint8
        )
        if not shape or not (ragged or dtype.kind in "biuf"):
            raise InputError(f"{name} must hold numbers for each step. Text cannot be read.")
        self._budget.spend(math.prod(shape) * dtype.itemsize)
        if ragged:
            return self._pictures(h5.Dataset(node))
        values = np.empty(shape, dtype)
        if values.size:
            node.read(h5.h5s.ALL, h5.h5s.ALL, values, in_memory)
        if stored == in_memory:
            self._twins.learn(name, address, values)
        return values

    def _pictures(self, encoded: Any) -> Array:
        frames = []
        for content in encoded:
            image = optional_library("PIL.Image", "JPEG").open(
                io.BytesIO(content), formats=["JPEG"]
            )
            self._budget.spend(image.width * image.height * len(image.getbands()))
            frames.append(np.asarray(image))
        if len({frame.shape for frame in frames}) != 1:
            raise InputError("its pictures are missing, or differ in size.")
        return np.stack(frames)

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
