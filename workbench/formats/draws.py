"""Recorded draws with their target, from a file of tensors or a table."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents, Source, words_of
from workbench.formats.limits import require_at_most
from workbench.formats.names import Vocabulary
from workbench.formats.readers.parquet_files import parquet_table
from workbench.formats.readers.registry import read_file
from workbench.formats.readers.xlsx_files import xlsx_tables
from workbench.formats.tables.layout import find_layout
from workbench.formats.tables.reader import RawTable, read_table
from workbench.formats.text import read_text

MAX_ARRAY_BYTES = 1_000_000_000
MAX_CSV_BYTES = 200_000_000

_NAMES = Vocabulary(
    *("expected_probs", "logits", "log_probabilities", "agent_ids"),
    actions=("draws",),
    env_ids=("threads",),
    steps=("draw_numbers",),
)
_PER_DRAW = ("actions", "log_probabilities")
_POSITIONS = ("env_ids", "agent_ids", "steps")
_EXPECTED = "expected an .npz or .pt file, or a table with the columns action, p0, p1, …"


@dataclass(frozen=True)
class Recording:
    """Draws that were made elsewhere, with the probabilities that they should follow."""

    actions: NDArray[Any]
    """[steps, envs, agents], as recorded: possibly out of range, or not whole."""
    probs: NDArray[np.float64]
    """[1 or steps, envs, agents, K], with rows that sum to 1."""
    log_probs: NDArray[Any] | None
    read_as: str = ""
    """How its table was read, if it came from one."""


@np.errstate(all="ignore")
def read_recording(path: Path) -> Recording:
    """Reads a file whose format is recognised from its content."""
    with blaming(str(path)), ExitStack() as resources:
        source = Source(path, resources)
        table = (parquet_table(source) or _sheet_of_draws(source)) if path.is_file() else None
        if not table and (tensors := read_file(source, "tensors")):
            return _recording(_from_tensors(tensors))
        table = table or _csv_table(path)
        return replace(_recording(_from_table(table)), read_as=", ".join(table.read_as))


def _by_role(names: Iterable[str], roles: tuple[str, ...]) -> dict[str, str]:
    """Returns the best name for each of these roles. Nothing would bear out a vague `a`."""
    matches = [(m, name) for name in names if (m := _NAMES.match(name)) and m.role in roles]
    usable = (pair for pair in matches if not (pair[0].is_vague and pair[0].role == "actions"))
    return {match.role: name for match, name in sorted(usable, reverse=True)}


def _from_tensors(contents: Contents) -> dict[str, Any]:
    """Loads the arrays that an audit needs, by role."""
    stored, unread = contents.arrays, contents.unread
    names = _by_role([*stored, *unread], (*_PER_DRAW, "expected_probs", "logits"))
    names |= {name.lower(): name for name in (*stored, *unread) if name.lower() == "mask"}
    for name in names.values():
        if name not in stored:
            raise InputError(f"{name} must hold numbers, but is {unread[name]}.")
        if stored[name].element.storage.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not {stored[name].element.name}.")
    if "actions" not in names or not names.keys() & {"expected_probs", "logits"}:
        raise InputError(f"expected arrays 'actions' and 'probs' or 'logits'; it has {[*stored]}.")
    size = sum(stored[name].size * stored[name].element.width for name in names.values())
    require_at_most(size, MAX_ARRAY_BYTES, "its arrays have {} bytes")
    arrays = {role: stored[name].whole() for role, name in names.items()}
    return {role: a.astype(a.dtype.newbyteorder("=")) for role, a in arrays.items()}


def _sheet_of_draws(source: Source) -> RawTable | None:
    if (sheets := xlsx_tables(source)) is None:
        return None
    found = {title: t for title, t in sheets.items() if t and _has_actions(t.header)}
    if len(found) > 1:
        raise InputError(f"the sheets {', '.join(found)} all hold draws. Save each by itself.")
    if not found:
        raise InputError(_EXPECTED)
    return found.popitem()[1]


def _has_actions(header: list[str] | None) -> bool:
    return bool(_by_role(_column_names(header), ("actions",)))


def _csv_table(path: Path) -> RawTable:
    layout = find_layout(read_text(path, MAX_CSV_BYTES))
    if layout is None or not _has_actions(layout.header):
        raise InputError(_EXPECTED)
    return read_table(layout)


def _column_names(header: list[str] | None) -> list[str]:
    """Spells `Agent ID` as agent_id, and `p[0]` as p_0."""
    return ["_".join(words_of(name)) for name in header or ()]


def _from_table(table: RawTable) -> dict[str, Any]:
    """Takes a table with one draw to a row."""
    names, numbers = _column_names(table.header), table.numbers
    roles = _by_role(names, (*_PER_DRAW, *_POSITIONS))
    if "actions" not in roles:
        raise InputError(_EXPECTED)
    found = (re.fullmatch(r"(?:p|probs?)_(\d{1,9})", name) for name in names)
    numbered = {int(match[1]): match[0] for match in found if match}
    if not numbered or max(numbered) - min(numbered) + 1 != len(numbered):
        raise InputError(
            f"expected columns p0, p1, … with none missing; it has {', '.join(table.header or ())}."
        )
    known = {*roles.values(), *numbered.values()}
    used = {name: at for at, name in reversed(list(enumerate(names))) if name in known}
    rows = table.frame.notna().to_numpy().any(1)
    if not rows.any():
        raise InputError("it has no draws.")
    given, targets = numbers.present.copy(), [used[name] for name in numbered.values()]
    given[targets] &= np.isfinite(numbers.values[targets])
    if len(lacking := np.argwhere((rows & ~given[list(used.values())]).T)):
        row, column = lacking[0]
        heading = (table.header or names)[list(used.values())[column]]
        raise InputError(f"{table.place(row)} lacks a number under {heading}.")
    columns = {name: numbers.values[at, rows] for name, at in used.items()}
    probs = np.stack([columns[numbered[n]] for n in sorted(numbered)], -1)
    return _by_thread(
        {role: columns[name] for role, name in roles.items()} | {"expected_probs": probs}
    )


def _by_thread(columns: dict[str, Any]) -> dict[str, Any]:
    """Turns one row for each draw into [steps, envs, agents]."""
    nothing = np.zeros(len(columns["actions"]))
    envs, agents, steps = (
        np.unique(columns.get(role, nothing), return_inverse=True)[1] for role in _POSITIONS
    )
    shape = (envs.max() + 1, agents.max() + 1)
    sizes = np.unique(envs * shape[1] + agents, return_counts=True)[1]
    if len(sizes) != shape[0] * shape[1] or sizes.min() != sizes.max():
        raise InputError("every agent of every environment needs the same number of draws.")
    order = np.lexsort((steps, agents, envs))
    return {
        name: np.moveaxis(values[order].reshape(*shape, -1, *values.shape[1:]), 2, 0)
        for name, values in columns.items()
        if name not in _POSITIONS
    }


def _masked(probs: NDArray[Any], mask: Any, draws: tuple[int, ...]) -> NDArray[Any]:
    if mask is None:
        return probs
    whole = (*draws, probs.shape[-1])
    pairs = zip(mask.shape[::-1], whole[::-1], strict=False)
    if mask.ndim > len(whole) or any(own not in (1, length) for own, length in pairs):
        raise InputError(f"mask is {list(mask.shape)}; expected {list(whole)}, or its last axes.")
    return np.asarray(probs * mask)


def _recording(arrays: dict[str, Any]) -> Recording:
    actions, probs = arrays["actions"], arrays.get("expected_probs")
    if probs is None:
        logits = arrays["logits"].astype(np.float64)
        probs = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
    if (
        actions.dtype.kind not in "iuf"
        or probs.dtype.kind not in "iuf"
        or not (actions.size and probs.size)
    ):
        raise InputError("actions and probs must hold numbers, and not be empty.")
    if actions.ndim == 4 and actions.shape[-1] == 1:
        actions = actions[..., 0]
    leading = actions.shape[actions.ndim - probs.ndim + 1 :] if probs.ndim > 1 else ()
    fits = 1 <= actions.ndim <= 3 and 1 <= probs.ndim <= actions.ndim + 1
    if not (fits and all(n in (1, m) for n, m in zip(probs.shape[:-1], leading, strict=True))):
        raise InputError(
            f"actions is {list(actions.shape)} and probs {list(probs.shape)}. Expected "
            "[steps, envs, agents], with probs [K], [envs, agents, K] or [steps, envs, agents, K]."
        )
    probs = _masked(probs.astype(np.float64), arrays.get("mask"), actions.shape)
    totals = probs.sum(-1, keepdims=True)
    if (bad := ~((probs >= 0).all(-1) & np.isfinite(totals[..., 0]) & (totals[..., 0] > 0))).any():
        row = f"target row {np.argwhere(bad)[0].tolist()}" if bad.ndim else "the target"
        raise InputError(f"{row} is negative, not finite or all zero. Save logits as 'logits'.")
    probs = (probs / totals).reshape((1,) * (actions.ndim + 1 - probs.ndim) + probs.shape)
    missing = tuple(range(actions.ndim, 3))
    actions, probs = np.expand_dims(actions, missing), np.expand_dims(probs, missing)
    probs = probs[:1] if (probs == probs[:1]).all() else probs
    log_probs = arrays.get("log_probabilities")
    if log_probs is not None and log_probs.size != actions.size:
        raise InputError(f"log_probs is {list(log_probs.shape)}; expected one for each action.")
    return Recording(
        actions,
        np.broadcast_to(probs, (len(probs), *actions.shape[1:], probs.shape[-1])),
        None if log_probs is None else log_probs.reshape(actions.shape),
    )
