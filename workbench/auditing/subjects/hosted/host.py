"""Stands in for a GPU while the user's host code runs, and at no other time."""

import builtins
import importlib
import itertools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, NoReturn, TypeVar

import torch

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.imports import modules_used_by, namespaces_used_by
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.memory import MEMORY
from workbench.auditing.subjects.hosted.tensors import CardTensors
from workbench.auditing.subjects.kernel.faults import dropping_new
from workbench.auditing.subjects.numbers import RandomNumbers
from workbench.core.checks import Check
from workbench.core.findings import Finding, Where
from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.cuda.eager import without_compiling
from workbench.samplers.checks import EMULATED, NOT_EMULATED, UNWRITTEN_OUTPUT
from workbench.samplers.loading import calling_line, users_line

_LIBRARIES = {
    "numba.cuda": "numba.library:Numba",
    "triton": "triton.library:Triton",
    "pycuda": "cuda_c.pycuda.library:PyCuda",
    "cupy": "cuda_c.cupy.library:CuPy",
}
"""For each module that host code may import, the `Library` that emulates it, in this package."""
_TORCH_CUDA = str(Path(torch.cuda.__file__).parent)
_ONLY_ON_A_GPU = re.compile(
    r"Could not run '(.+?)' with arguments from the 'CPU' backend"
    r"""|"(\w+)" not implemented for '(?:Half|BFloat16)'"""
)
_ABSENT = object()
_Result = TypeVar("_Result")


class Library:
    """The emulation of one way of writing kernels. It is made when host code first imports it.

    Its `__init__` tells the host what to `replace`. Its kernels call the host's `launching`.
    """

    name: ClassVar[str]
    """As a report shows it."""
    has_states: ClassVar[bool] = True
    """Whether its generators keep a state for each thread, which host code must allocate."""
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

    `timeout` is the CPU time that one block, or Triton's program, may take. `callers` names
    modules of ours that hand tensors to host code, and so must see them as it does.
    """

    current: ClassVar["Host | None"] = None
    """The one that is running."""

    def __init__(self, timeout: float, callers: Collection[str] = ()) -> None:
        self.timeout, self._callers = timeout, callers
        self.memory, self.numbers = MEMORY, RandomNumbers()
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
        self._namespaces: list[dict[str, Any]] = []
        self._tensors = CardTensors(self.memory, self.is_host_code, self._on_tensor_sent)
        self._replacements: list[tuple[Any, str, Any]] = [self._tensors.default_device()]
        self._replaced: list[tuple[Any, str, Any]] = []
        self._undo: ExitStack | None = None
        self._stop: MisbehavedError | None = None

    # For the libraries.

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute, or a key of a dictionary, whenever host code runs from now on."""
        self._replacements.append((owner, name, value))
        if self._undo:
            self._replaced.append(_swap(owner, name, value))

    def replace_imported(self, module: Any, name: str, value: Any) -> None:
        """Replaces a module's attribute, also where adopted code has imported it by name."""
        real = getattr(module, name)
        self.replace(module, name, value)
        for namespace in self._namespaces:
            for alias in [alias for alias, bound in namespace.items() if bound is real]:
                self.replace(namespace, alias, value)

    def library(self, module: str) -> Library:
        """Returns a module's emulation. An object from an earlier host may need it, unimported."""
        if module not in self._libraries:
            self._start([module])
            self._pose()
        return self._libraries[module]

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
        self.stop(not_emulated(what, where or calling_line()))

    def is_host_code(self, frame: FrameType) -> bool:
        """Whether it is the user's, or an installed package's that has imported a library."""
        return self._undo is not None and (
            FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER
            or _package(frame.f_globals) in self._importers
            or frame.f_globals.get("__name__") in self._callers
        )

    # For whoever runs the host code.

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Does `work` while `running`, and starts it again if it turns out to need a GPU.

        Posing slows every torch call and may send code down another path, so plain torch code
        first runs as it would anywhere.
        """
        try:
            with self.running():
                return work()
        except Exception as error:
            if self.poses or not any(map(_speaks_of_cuda, _causes(error))):
                raise
        self._pose()
        with self.running():
            return work()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Emulates a GPU inside. Raises MisbehavedError if a kernel fails, or is not emulated."""
        try:
            with ExitStack() as self._undo:
                self._undo.callback(self._restore)
                hook = (builtins, "__import__", self._importing(builtins.__import__))
                swaps = [(Host, "current", self), hook, *self._replacements]
                self._replaced.extend(itertools.starmap(_swap, swaps))
                if self.poses:
                    self._undo.enter_context(without_compiling())  # It would build for the CPU.
                    self._undo.enter_context(self._tensors)
                yield
        except _Unwinding:
            pass
        except Exception as error:
            self._stop = self._stop or _refusal_by_torch(error, self.poses)
            if not self._stop:
                raise
        finally:
            stop, self._stop, self._undo = self._stop, None, None
            self.memory.recent.clear()
        if stop:
            raise stop

    def adopt(self, code: object) -> None:
        """Starts the libraries that a function or an object imported before this host was there."""
        self._namespaces += namespaces_used_by(code)
        if self._start(modules_used_by(code)):
            self._pose()

    @property
    def may_keep_states(self) -> bool:
        return bool(self._libraries) and all(each.has_states for each in self._libraries.values())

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

    def coverage(self) -> tuple[list[Check], dict[Check, str]]:
        """Returns the `kernel.*` checks that all launches have had, and why others were not."""
        unwatched = {check: why for each in self.launched for check, why in each.unwatched.items()}
        # Whoever runs the host code looks at its results with `is_unwritten`.
        made = ((*each.watched, UNWRITTEN_OUTPUT) for each in self.launched)
        watched = dict.fromkeys(check for checks in made for check in checks)
        return [check for check in watched if check not in unwatched], unwatched

    def ignoring_warnings(self) -> AbstractContextManager[None]:
        return dropping_new(self.warnings)

    def close(self) -> None:
        for library in self._libraries.values():
            library.close()

    def _restore(self) -> None:
        while self._replaced:
            _swap(*self._replaced.pop())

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
        wanted = libraries_among(modules)
        for key in wanted:
            if key not in self._libraries:
                module, _, kind = _LIBRARIES[key].partition(":")
                # While the library itself is being imported, its parts may import it again.
                if made := getattr(importlib.import_module(f"{__package__}.{module}"), kind, None):
                    self._libraries[key] = made(self)
        return bool(wanted)

    def _on_tensor_sent(self) -> None:
        self._sent_tensors = True
        self._pose()

    def _pose(self) -> None:
        if not self.poses:
            self.poses = True
            from workbench.auditing.subjects.hosted import torch_cuda  # It imports this module.

            for replacement in self._tensors.stand_ins(torch_cuda.stand_ins()):
                self.replace(*replacement)
            if self._undo:
                self._undo.enter_context(self._tensors)


_PACKAGES = {key.partition(".")[0] for key in _LIBRARIES}


def host_for(device: str, timeout: float, callers: Collection[str] = ()) -> Host | None:
    """Returns a host, unless there is a GPU and the `device` setting allows it."""
    return Host(timeout, callers) if device == "cpu" or not torch.cuda.is_available() else None


def libraries_among(modules: Iterable[str]) -> list[str]:
    """Names the libraries of kernels that these modules belong to."""
    names = [f"{module}." for module in modules]
    return [key for key in _LIBRARIES if any(name.startswith(f"{key}.") for name in names)]


def not_emulated(what: str, where: Where) -> NotEmulatedError:
    message = f"Without a GPU, {what} cannot be emulated."
    return NotEmulatedError(NOT_EMULATED.note(message, "Run the check on a GPU.", where))


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from _causes(error.__cause__)


def _speaks_of_cuda(error: BaseException) -> bool:
    complains = isinstance(error, RuntimeError | AssertionError) and "cuda" in str(error).lower()
    return complains or isinstance(error, NotEmulatedError)


def _refusal_by_torch(error: BaseException, is_for_a_gpu: bool) -> NotEmulatedError | None:
    """Names the part of torch that raised this for want of a GPU, if one did."""
    for cause in _causes(error):
        if is_for_a_gpu and (found := _ONLY_ON_A_GPU.match(str(cause))):
            return not_emulated(f"the operator {found[1] or found[2]}", users_line(cause))
        for frame in traceback.extract_tb(cause.__traceback__):
            if frame.filename.startswith(_TORCH_CUDA):
                is_public = not frame.name.startswith("_")
                what = f"torch.cuda.{frame.name}" if is_public else "this use of torch's CUDA"
                return not_emulated(what, users_line(cause))
    return None


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _swap(owner: Any, name: str, value: Any) -> tuple[Any, str, Any]:
    """Sets or removes an attribute, or a key of a dictionary. Returns the swap that undoes that."""
    is_dict = isinstance(owner, dict)
    before = (owner if is_dict else vars(owner)).get(name, _ABSENT)
    if value is not _ABSENT:
        (operator.setitem if is_dict else setattr)(owner, name, value)
    elif before is not _ABSENT:
        (operator.delitem if is_dict else delattr)(owner, name)
    return owner, name, before
