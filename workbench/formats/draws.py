"""Recorded draws with their target, from .npz, .pt or CSV."""

import csv
import io
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import InputError
from workbench.formats.text import read_text

MAX_ARRAY_BYTES = 1_000_000_000
MAX_CSV_BYTES = 200_000_000

_ACTIONS = ("actions", "action", "draws", "samples")
_PROBS = ("probs", "prob", "probabilities", "target", "p")
_LOG_PROBS = ("log_probs", "log_prob", "logprobs", "logprob", "logp", "actions_log_prob")
_ENVS = ("env", "environment", "env_id", "thread")
_AGENTS = ("agent", "agent_id")
_STEPS = ("step", "t", "time", "draw", "round")


@dataclass(frozen=True)
class Recording:
    actions: NDArray[Any]
    """[steps, envs, agents], as recorded: possibly out of range, or not whole."""
    probs: NDArray[np.float64]
    """[1 or steps, envs, agents, K], with rows that sum to 1."""
    log_probs: NDArray[Any] | None


def read_recording(path: Path) -> Recording:
    """The format is recognised from the content."""
    try:
        arrays = _from_archive(path) if zipfile.is_zipfile(path) else _from_csv(path)
        return _recording({name.lower(): array for name, array in arrays.items()})
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds code. Save a dictionary of plain tensors instead."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error


def _from_archive(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_ARRAY_BYTES:
        raise InputError(f"it unpacks to more than the limit of {MAX_ARRAY_BYTES:,} bytes.")
    if not any(member.filename.endswith("data.pkl") for member in members):
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    import torch  # Only here: the web server may use this package, and never imports torch.

    saved = torch.load(path, map_location="cpu", weights_only=True)
    tensors = (
        {k: v.detach() for k, v in saved.items() if torch.is_tensor(v)}
        if isinstance(saved, dict)
        else {}
    )
    return {
        str(k): (v.double() if v.is_floating_point() else v).numpy() for k, v in tensors.items()
    }


def _from_csv(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CSV_BYTES)
    header = re.search(r"(?im)^(?:.*[,;\t|])?[ \"]*actions?[ \"]*(?:[,;\t|].*)?$", text[:100_000])
    if not header:
        raise InputError(
            "expected an .npz or .pt file, or a CSV with the columns action, p0, p1, …"
        )
    delimiter = max(",;\t|", key=header.group().count)
    reader = csv.reader(
        io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True
    )
    names = [name.strip().lower() for name in next(reader)]
    numbered = {
        int(m[1]): n for n in names if (m := re.fullmatch(r"(?:p|probs?)[_ \[]?(\d+)\]?", n))
    }
    if not numbered or max(numbered) - min(numbered) + 1 != len(numbered):
        raise InputError(
            f"expected columns p0, p1, … with none missing; it has {', '.join(names)}."
        )
    known = (*_ACTIONS, *_ENVS, *_AGENTS, *_STEPS, *_LOG_PROBS, *numbered.values())
    used = {name: names.index(name) for name in names if name in known}
    rows, first_line = [], text.count("\n", 0, header.start())
    for cells in reader:
        # A comment or a Markdown fence, but not a spreadsheet's #N/A.
        if not any(cell.strip() for cell in cells) or re.match(r"```|#(?![A-Z/]{3})", cells[0]):
            continue
        try:
            rows.append([float(cells[at].replace(",", ".")) for at in used.values()])
        except (ValueError, IndexError):
            line = first_line + reader.line_num
            raise InputError(f"line {line} lacks a number in one of: {', '.join(used)}.") from None
    if not rows:
        raise InputError("it has no draws.")
    columns = dict(zip(used, np.array(rows).T, strict=True))
    columns["probs"] = np.stack([columns[numbered[n]] for n in sorted(numbered)], -1)
    return _by_thread(columns)


def _by_thread(columns: dict[str, Any]) -> dict[str, Any]:
    """From one row per draw to [steps, envs, agents]."""
    nothing = np.zeros(len(columns["probs"]))
    envs, agents, steps = (
        np.unique(_first(columns, names, nothing), return_inverse=True)[1]
        for names in (_ENVS, _AGENTS, _STEPS)
    )
    shape = (envs.max() + 1, agents.max() + 1)
    sizes = np.unique(envs * shape[1] + agents, return_counts=True)[1]
    if len(sizes) != shape[0] * shape[1] or sizes.min() != sizes.max():
        raise InputError("every agent of every environment needs the same number of draws.")
    order = np.lexsort((steps, agents, envs))
    return {
        name: np.moveaxis(values[order].reshape(*shape, -1, *values.shape[1:]), 2, 0)
        for name, values in columns.items()
        if name in (*_ACTIONS, "probs", *_LOG_PROBS)
    }


def _first(arrays: dict[str, Any], names: tuple[str, ...], otherwise: Any = None) -> Any:
    return next((arrays[name] for name in names if name in arrays), otherwise)


def _recording(arrays: dict[str, Any]) -> Recording:
    actions, probs, logits = _first(arrays, _ACTIONS), _first(arrays, _PROBS), arrays.get("logits")
    if probs is None and logits is not None:
        with np.errstate(invalid="ignore"):
            probs = np.exp(logits - logits.max(-1, keepdims=True).astype(np.float64))
    if actions is None or probs is None:
        raise InputError(
            f"expected arrays 'actions' and 'probs' or 'logits'; it has {list(arrays)}."
        )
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
    probs = probs.astype(np.float64) * arrays.get("mask", 1)
    totals = probs.sum(-1, keepdims=True)
    if (bad := ~((probs >= 0).all(-1) & np.isfinite(totals[..., 0]) & (totals[..., 0] > 0))).any():
        row = f"target row {np.argwhere(bad)[0].tolist()}" if bad.ndim else "the target"
        raise InputError(f"{row} is negative, not finite or all zero. Save logits as 'logits'.")
    probs = (probs / totals).reshape((1,) * (actions.ndim + 1 - probs.ndim) + probs.shape)
    missing = tuple(range(actions.ndim, 3))
    actions, probs = np.expand_dims(actions, missing), np.expand_dims(probs, missing)
    probs = probs[:1] if (probs == probs[:1]).all() else probs
    log_probs = _first(arrays, _LOG_PROBS)
    return Recording(
        actions,
        np.broadcast_to(probs, (len(probs), *actions.shape[1:], probs.shape[-1])),
        None if log_probs is None else log_probs.reshape(actions.shape),
    )
