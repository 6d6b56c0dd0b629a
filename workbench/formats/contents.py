"""What a reader is given, and what it returns."""

import importlib
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError, suggest
from workbench.core.files import user_path
from workbench.core.findings import Finding
from workbench.formats.limits import MAX_NAMES, MAX_NESTING, MAX_TEXT_BYTES, require_at_most
from workbench.formats.stored import Stored
from workbench.formats.text import looks_like_text, read_text

HEAD_BYTES = 4096

# Why something was not read, where several readers have the same reason.
TEXT, SETTINGS, NO_VALUES = "text", "settings", "no values"


class ForeignError(InputError):
    """A file that may be sound, but is not of a kind that is read: prose, say, or a pickle."""


@dataclass(frozen=True)
class Column:
    values: NDArray[np.float64]
    present: NDArray[np.bool_]
    """The rows that hold a number, which may be a written NaN."""
    omitted: NDArray[np.bool_] | None = None
    """The rows of JSON that lack its key. Other rows without a number are empty or null."""


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that series came from. They show where a series has no value and others do."""

    steps: NDArray[np.float64]
    columns: dict[str, Column]
    clock: str | None = None
    """The column that gave the steps."""
    labels: dict[str, NDArray[np.object_]] = field(default_factory=dict)
    """The columns of text."""


@dataclass(frozen=True)
class Series:
    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    own_name: str | None = None
    """As it was logged, where the name of its run or file has been put in front."""
    cells: tuple[Table, str] | None = None
    """Its table and its column there. Only a series with these can be without points."""


@dataclass
class Contents:
    format: str
    arrays: dict[str, Stored] = field(default_factory=dict)
    untyped: dict[str, Stored] = field(default_factory=dict)
    """Bytes that do not say what they hold."""
    series: dict[str, Series] | None = None
    is_log: bool = False
    """Its series are metrics over time, where a NaN may only mean that there is no value yet."""
    notes: list[Finding] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    """Each key, column, array or file that was left out, and why."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Single values that are no data to check, but may give a rollout's γ and λ."""
    read_as: list[str] = field(default_factory=list)
    """Phrases that say how a table was read, such as "decimal commas"."""
    is_folder: bool = False


@dataclass
class Source:
    path: Path
    resources: ExitStack
    """Keeps open whatever the arrays are read from."""
    memory: dict[Path, Any] = field(default_factory=dict)
    """Kept between readings of a growing file, so that a reader can carry on where it was."""

    @cached_property
    def size(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def text(self) -> str | None:
        if not looks_like_text(self.head):
            return None
        return read_text(self.path, MAX_TEXT_BYTES, drop_nuls=True)


def existing(given: str) -> Path:
    path = user_path(given)
    try:
        if given and path.exists():
            return path
        names = sorted(entry.name for entry in path.parent.iterdir())[:1000]
    except (OSError, ValueError):
        names = []
    hint = suggest(path.name, names) if given and names else ""
    raise InputError(
        f"There is no file or folder {given!r}. {hint * hint.startswith('Did')}".strip()
    )


# The packages whose names differ from their modules'.
_PACKAGES = {
    "google": "protobuf",
    "PIL": "pillow",
}


def optional_library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        library = name.partition(".")[0]
        raise InputError(
            f"a library for {purpose} did not load ({error}). "
            f"Run `pip install {_PACKAGES.get(library, library)}`."
        ) from error


def leaves(tree: Any, is_leaf: Any = lambda _: False) -> dict[str, Any]:
    """Nested dictionaries and lists as one dictionary, with names such as `model/0/weight`."""
    found: dict[str, Any] = {}
    visits = 0

    def walk(node: Any, path: tuple[str, ...]) -> None:
        nonlocal visits
        visits += 1  # A pickle can name one list a billion times.
        require_at_most(visits, 50 * MAX_NAMES, "it holds at least {} entries")
        require_at_most(len(path), MAX_NESTING, "it is nested at least {} levels deep")
        if isinstance(node, Mapping | list | tuple) and not is_leaf(node):
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                walk(child, (*path, str(key)))
        else:
            found[unused_name("/".join(path), found)] = node

    walk(tree, ())
    return found


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    return f"{name} ({len(taken) + 1})" if name in taken else name


def words_of(name: str) -> list[str]:
    """`train/AverageReturn` has the words train, average and return."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
