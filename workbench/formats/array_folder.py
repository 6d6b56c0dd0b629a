"""Every file of tensors in a folder and below it, as one set of arrays."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.errors import InputError
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents, Source, unused_name
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.log_folder import files_under
from workbench.formats.readers.registry import read_file
from workbench.formats.stored import Array


def read_array_folder(folder: Path, resources: ExitStack) -> Contents:
    contents, opener = Contents("folder of arrays"), _Opener(resources.enter_context(ExitStack()))
    for path in files_under(folder):
        stem = path.relative_to(folder).with_suffix("").as_posix()
        found = opener.contents(path)
        for key, array in found.arrays.items():
            name = unused_name(stem if key == path.stem else f"{stem}/{key}", contents.arrays)
            contents.arrays[name] = replace(array, read=partial(opener.read, path, key))
        contents.notes += [replace(n, message=f"{path.name}: {n.message}") for n in found.notes]
        require_at_most(len(contents.arrays), MAX_NAMES, "it holds at least {} arrays")
    if not contents.arrays:
        raise InputError("it is a folder with no logs or tensors in it.")
    return contents


class _Opener:
    """Keeps one file open at a time, for a process may have as few as 256."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._open: dict[Path, Contents] = {}

    def contents(self, path: Path) -> Contents:
        if path not in self._open:
            self._open = {}
            self._resources.close()
            with blaming(path.name):
                source = Source(path, self._resources)
                found = read_file(source, "tensors") if source.size else None
            self._open = {path: found or Contents("other")}
        return self._open[path]

    def read(self, path: Path, key: str, start: int, stop: int) -> Array:
        if (array := self.contents(path).arrays.get(key)) is None or array.size < stop:
            raise InputError(f"{path.name} changed while it was being read.")
        return array.read(start, stop)
