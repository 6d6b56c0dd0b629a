"""Finds out, in a worker, which of the user's files its job reads."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any

import platformdirs

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.cuda.cache import cache_folder
from workbench.engine.input_files import MAX_FILES, InputFiles, Stamp, stamp_of
from workbench.runs.folder import runs_folder


class FileRecorder:
    """Records the files of a worker that serves one job, from Python's audit events.

    It takes the user's modules, native libraries and CUDA headers, what is opened while the job
    starts, and what the user's code opens later. A file that the job writes is no input.
    """

    def __init__(self) -> None:
        self.starting = False
        self._stamps: dict[str, Stamp] = {}
        self._reported: set[str] = set()
        self._written: set[str] = set()
        self._ran_code = False
        # Other processes rewrite these as they work.
        places = cache_folder(), platformdirs.user_cache_dir(), runs_folder(), "/proc", "/sys"
        self._ignored = tuple(f"{Path(place).absolute()}{os.sep}" for place in places)
        sys.addaudithook(self._on_event)

    def begin(self, named: tuple[str, ...]) -> None:
        """Starts on a new job. Modules are not run again, so their stamps have to stay."""
        if not self._ran_code:
            self._stamps, self._reported = {}, set()
        self._stamps |= {path: stamp_of(path) for path in named}
        self._reported |= set(named)
        self.starting = True

    def files(self) -> InputFiles:
        self.starting = False
        # A file that came and went within one request was a temporary one.
        for path in self._stamps.keys() - self._reported:
            if stamp_of(path) is None:
                self._stamps.pop(path, None)
        self._reported = set(self._stamps)
        return InputFiles(dict(self._stamps), self._ran_code)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._wrote(arguments[0])
            elif self.starting or _in_users_code():
                self._read(arguments[0])
        elif event == "os.rename":
            self._wrote(arguments[1])
        elif event == "exec":
            self._read(getattr(arguments[0], "co_filename", None), is_code=True)
        elif event == "ctypes.dlopen":
            self._read(arguments[0], is_code=True)
        elif event == "import":  # It names a file only for an extension module.
            self._read(arguments[1], is_code=True)
        elif event == "workbench.text":  # The user's Python, from no file.
            self._ran_code = True
        elif event == "workbench.include":
            self._read(arguments[0])

    def _wrote(self, name: object) -> None:
        if path := _absolute(name):
            self._written.add(path)
            self._stamps.pop(path, None)

    def _read(self, name: object, is_code: bool = False) -> None:
        path = _absolute(name)
        if not path or FRAME_KINDS[path] is not FrameKind.USER or not os.path.isfile(path):  # noqa: PTH113
            return
        if path.startswith(self._ignored) or path.endswith(".pyc") or ".scratch/" in path:
            return
        self._ran_code |= is_code
        if path not in self._written and len(self._stamps) < MAX_FILES:
            self._stamps.setdefault(path, stamp_of(path))


def _absolute(name: object) -> str:
    """The absolute path of what was opened, or an empty string for a file descriptor."""
    is_path = isinstance(name, str | bytes | os.PathLike)
    return os.path.abspath(os.fsdecode(name)) if is_path else ""  # type: ignore[arg-type]  # noqa: PTH100


def _in_users_code() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER for frame, _ in frames)
