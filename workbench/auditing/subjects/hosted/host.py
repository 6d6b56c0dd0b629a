"""Stands in for a GPU while the user's host code runs, and at no other time."""

import builtins
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, ClassVar, NoReturn

import torch

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.memory import Memory
from workbench.auditing.subjects.hosted.numbers import RandomNumbers
from workbench.auditing.subjects.hosted.tensors import CardTensors
from workbench.core.checks import Check
from workbench.core.findings import Finding, Where
from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.samplers.checks import EMULATED, NOT_EMULATED
from workbench.samplers.loading import innermost_own_line, users_line

_LIBRARIES = {
    "numba.cuda": "numba.library:Numba",
    "triton": "triton.library:Triton",
    "pycuda": "cuda_c.pycuda:PyCuda",
    "cupy": "cuda_c.cupy:CuPy",
}
"""For each module that host code may import, the `Library` that emulates it, in this package."""
_TORCH_CUDA = str(Path(torch.cuda.__file__).parent)
_ABSENT = object()


class Library:
    """The emulation of one way of writing kernels. It is made when host code first imports it.

    Its `__init__` tells the host what to `replace`. Its kernels call the host's `launching`.
    """

    name: ClassVar[str]
    """As a report shows it."""
    watched: tuple[Check, ...] = ()
    """The `kernel.*` checks that its launches have had."""
    unwatched: Mapping[Check, str] = {}
    """Those that apply and were not made, with the reason."""

    def __init__(self, host: "Host") -> None:
        self.host = host

    def explain(self, finding: Finding) -> Finding:
        """Adds the line and the cause to a `stream.*` finding, from how generators were used."""
        return finding

    def close(self) -> None:
        """Ends any process that it has started. A later launch starts it again."""


class NotEmulatedError(MisbehavedError):
    """The host code needs a real GPU. That is our limit, and no fault of the user's."""


class _Unwinding(BaseException):
    """Ends the host code. It is no Exception, or a fallback could catch it and be judged."""


class Host:
    """The emulated GPU of one piece of host code, from its loading to its last call.

    `timeout` is the CPU time that one block, or Triton's program, may take.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.memory, self.numbers = Memory(), RandomNumbers()
        self.careful = True
        """Whether launches should also be searched for races, which is slower."""
        self.warnings: dict[str, Finding] = {}
        """The first of each kind."""
        self.launched: list[Library] = []
        self.last_launch: KernelLaunch | None = None
        self.poses = False
        """Whether host code is told that there is a GPU. Plain torch code is not."""
        self._sent_tensors = False
        self._libraries: dict[str, Library] = {}
        self._importers: set[str] = set()
        self._tensors = CardTensors(self.memory, self.is_host_code, self._on_tensor_sent)
        self._redirections = list(self._tensors.redirections())
        self._replacements: list[tuple[dict[str, Any] | Any, str, Any]] = []
        self._undo: ExitStack | None = None
        self._redirecting = False
        self._stop: MisbehavedError | None = None

    # For the libraries.

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute, or a key of a dictionary, whenever host code runs from now on."""
        self._replacements.append((owner, name, value))
        if self._undo:
            _put(self._undo, owner, name, value)

    def launching(self, library: Library, launch: KernelLaunch) -> None:
        self.last_launch = launch
        if library not in self.launched:
            self.launched.append(library)
            self._pose()

    def stop(self, error: MisbehavedError) -> NoReturn:
        """Ends this call of the host code. `running` then raises the error."""
        self._stop = self._stop or error
        raise _Unwinding

    def refuse(self, what: str, where: Where | None = None) -> NoReturn:
        """Stops at something that is not emulated, by default on the line that called for it."""
        self.stop(_not_emulated(what, where or self.calling_line()))

    def calling_line(self) -> Where:
        frames = traceback.walk_stack(sys._getframe())
        return innermost_own_line((frame.f_code.co_filename, line) for frame, line in frames)

    def is_host_code(self, frame: FrameType) -> bool:
        """Whether it is the user's, or an installed package's that has imported a library."""
        return self._undo is not None and (
            FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER
            or _package(frame.f_globals) in self._importers
        )

    # For whoever runs the host code.

    @contextmanager
    def running(self, redirect: bool = False) -> Iterator[None]:
        """Emulates a GPU inside. Raises MisbehavedError if a kernel fails, or cannot be emulated.

        Redirecting tensors slows every torch call, so until host code has shown that it is written
        for a GPU, that is done only with `redirect`.
        """
        try:
            with ExitStack() as self._undo:
                _put(self._undo, builtins, "__import__", self._importing(builtins.__import__))
                for replacement in self._replacements:
                    _put(self._undo, *replacement)
                if redirect or self.poses:
                    self._redirect()
                yield
        except _Unwinding:
            pass
        except Exception as error:
            if not self._stop and not (self.poses and self._met_no_gpu(error)):
                raise
        finally:
            stop, self._stop, self._undo, self._redirecting = self._stop, None, None, False
        if stop:
            raise stop

    def adopt(self, function: Callable[..., Any]) -> None:
        """Starts the libraries that a function's module imported before this host was there."""
        inner = inspect.unwrap(getattr(function, "func", function))
        inner = inner if inspect.isroutine(inner) else type(inner).__call__
        values = [*getattr(inner, "__globals__", {}).values()]
        for cell in getattr(inner, "__closure__", None) or ():
            values += [cell.cell_contents] if cell != type(cell)() else []
        names = [v.__name__ if isinstance(v, ModuleType) else type(v).__module__ for v in values]
        if self._start(map(str, names)):
            self._pose()

    def send(self, tensors: Iterable[Any]) -> None:
        """Counts these as on the card, as the arguments of host code would be."""
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                self.memory.add(tensor)

    def remarks(self) -> list[Finding]:
        """Returns the kernels' warnings, and a note of what was emulated."""
        names = " and ".join(library.name for library in self.launched)
        said = [f"Its {names} kernels were emulated on the CPU."] * bool(names)
        if self._sent_tensors:
            said.append('Tensors that it sent to "cuda" stayed on the CPU.')
        if self._libraries and self.poses and not names:
            said.append("It launched no kernel.")
        evidence = {"libraries": [library.name for library in self.launched]}
        notes = [EMULATED.note(" ".join(said), evidence=evidence)] if said else []
        return [*self.warnings.values(), *notes]

    def close(self) -> None:
        for library in self._libraries.values():
            library.close()

    def _importing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def hook(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if not level and name.partition(".")[0] in _PACKAGES and self._undo:
                self._on_import(sys._getframe(1), [name, *(f"{name}.{n}" for n in fromlist or ())])
            return real(name, globals, locals, fromlist, level)

        return hook

    def _on_import(self, frame: FrameType, names: list[str]) -> None:
        package = _package(frame.f_globals)
        if FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER:
            if self._start(names):
                self._pose()
        # Many packages try CuPy only to learn whether there is a GPU.
        elif package not in ("torch", "workbench", *_PACKAGES) and "cupy" not in names[0]:
            self._importers |= {package} if self._start(names) else set()

    def _start(self, modules: Iterable[str]) -> bool:
        """Starts the libraries that these modules belong to. Returns whether there are any."""
        names = [f"{module}." for module in modules]
        wanted = [key for key in _LIBRARIES if any(name.startswith(f"{key}.") for name in names)]
        for key in wanted:
            if key not in self._libraries:
                module, _, kind = _LIBRARIES[key].partition(":")
                made = getattr(importlib.import_module(f"{__package__}.{module}"), kind)
                self._libraries[key] = made(self)
        return bool(wanted)

    def _on_tensor_sent(self) -> None:
        self._sent_tensors = True
        self._pose()

    def _pose(self) -> None:
        if not self.poses:
            self.poses = True
            for replacement in self._tensors.stand_ins():
                self.replace(*replacement)
            self._redirect()

    def _redirect(self) -> None:
        if self._undo and not self._redirecting:
            self._redirecting = True
            for replacement in self._redirections:
                _put(self._undo, *replacement)
            self._undo.enter_context(self._tensors)

    def _met_no_gpu(self, error: Exception) -> bool:
        """Whether torch raised this for want of a GPU. If so, it becomes the reason to stop."""
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if frame.filename.startswith(_TORCH_CUDA)]
        if inside:
            name = inside[0].name
            what = "this use of torch.cuda" if name.startswith("_") else f"torch.cuda.{name}"
            self._stop = _not_emulated(what, users_line(error))
        return bool(inside)


_PACKAGES = {key.partition(".")[0] for key in _LIBRARIES}


def emulates(device: str) -> bool:
    """Whether host code needs a `Host` with this setting: there is no GPU, or none is wanted."""
    return device == "cpu" or not torch.cuda.is_available()


def _not_emulated(what: str, where: Where) -> NotEmulatedError:
    message = f"Without a GPU, {what} cannot be emulated."
    return NotEmulatedError(NOT_EMULATED.note(message, "Run the check on a GPU.", where))


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _put(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        before = owner.get(name, _ABSENT)
        owner[name] = value
        if before is _ABSENT:
            undo.callback(owner.pop, name, None)
        else:
            undo.callback(owner.__setitem__, name, before)
        return
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if before is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)
