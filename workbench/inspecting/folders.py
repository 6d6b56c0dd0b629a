"""A folder and all below it: its logs as series, and its other files as arrays."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from workbench.core.common_checks import SKIPPED
from workbench.core.errors import InputError
from workbench.formats.blame import blaming
from workbench.formats.contents import SETTINGS, Contents, ForeignError, Source, unused_name
from workbench.formats.datasets.minari import holds_tables
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.log_folder import LogFolder, files_under
from workbench.formats.readers.registry import read_file
from workbench.formats.stored import Array
from workbench.inspecting.logs.metrics import has_metrics
from workbench.inspecting.rollouts.discovery import is_rollout_table

_LONGEST_SETTING = 8


def read_folder(folder: Path, resources: ExitStack) -> Contents:
    """Returns what its files hold. Each file that is not read is listed, with the reason."""
    logs, opener = LogFolder(folder), _Opener(resources.enter_context(ExitStack()))
    logs.catch_up()
    contents = logs.contents() or Contents("folder of arrays")
    contents.is_folder, refusal = True, None
    for path in files_under(folder, contents.unread):
        name, log = path.relative_to(folder).as_posix(), logs.files.get(path)
        if log and log.format == "damaged":
            continue
        is_log = name in contents.data.get("files", ())
        try:
            with blaming(name):
                found = log if log and log.format != "NumPy archive" else opener.contents(path)
        except InputError as error:
            refusal = refusal or error
            _refuse(contents, name, error)
            continue
        stem = path.relative_to(folder).with_suffix("").as_posix()
        contents.settings |= {f"{stem}/{key}": value for key, value in found.settings.items()}
        if not is_log and _holds_settings(found):
            scalars = {key: a.whole() for key, a in found.arrays.items() if not a.shape}
            contents.settings |= {f"{stem}/{key}": value for key, value in scalars.items()}
            contents.unread[name] = SETTINGS
            continue
        # A log's table only repeats its series, unless it is a rollout or a plain matrix.
        repeats = is_log and (found.is_log or has_metrics(found.series or {}))
        for key, array in found.arrays.items():
            if not (repeats and array.columns) or is_rollout_table(array.columns):
                full = unused_name(stem if key == path.stem else f"{stem}/{key}", contents.arrays)
                read = array.read if array.from_text else partial(opener.read, path, key)
                contents.arrays[full] = replace(array, read=read)
        if not is_log:
            contents.notes += [replace(n, message=f"{name}: {n.message}") for n in found.notes]
            contents.unread |= {f"{name}: {key}": why for key, why in found.unread.items()}
            if features := found.data.get("features"):
                contents.data.setdefault("features", {}).update(features)
            elif not (found.arrays or found.unread or found.notes):
                contents.unread[name] = found.format
        require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
    if not (contents.arrays or contents.data):
        datasets = (name for name in contents.unread if holds_tables(folder / name))
        cause = f" {refusal}" if refusal else ""
        if dataset := next(datasets, None):
            cause += f" To check the Minari dataset in it, name {folder / dataset}."
        raise InputError(f"it is a folder with no logs or tensors that can be read.{cause}")
    if contents.arrays and contents.series is not None:
        contents.format = "folder of logs and arrays"
    return contents


def _refuse(contents: Contents, name: str, error: InputError) -> None:
    if isinstance(error.__cause__, ForeignError):
        contents.unread[name] = str(error.__cause__).partition(". ")[0].rstrip(".")
    else:
        contents.notes.append(SKIPPED.warning(str(error), evidence={"file": name}))


def _holds_settings(found: Contents) -> bool:
    """Whether a JSON file has only single values and short lists, and no NaN among the former."""
    if not found.format.startswith("JSON"):
        return False
    small = (a for a in found.arrays.values() if not a.columns or a.shape[0] > 1)
    if any(array.size > _LONGEST_SETTING for array in small):
        return False
    spoilt = [key for key, a in found.arrays.items() if np.isnan(a.whole()).any()]
    # A list of settings may hold null, as a shape does.
    return not (has_metrics([*spoilt]) or any(found.arrays[key].columns for key in spoilt))


class _Opener:
    """An opener keeps one file open at a time, since a process may have as few as 256."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._open: dict[Path, Contents] = {}

    def contents(self, path: Path) -> Contents:
        if path not in self._open:
            self._open = {}
            self._resources.close()
            source = Source(path, self._resources)
            self._open = {path: _read(source) if source.size else Contents("empty")}
        return self._open[path]

    def read(self, path: Path, key: str, start: int, stop: int) -> Array:
        with blaming(path.name):
            array = self.contents(path).arrays.get(key)
        if array is None or array.size < stop:
            raise InputError(f"{path.name} changed while it was being read.")
        return array.read(start, stop)


def _read(source: Source) -> Contents:
    if found := read_file(source, "tensors", "records"):
        return found
    try:
        return read_file(source, "logs") or Contents("no log or tensors")
    except InputError:  # Most text in a folder is no table, and none the worse for it.
        return Contents("text that is no table")
