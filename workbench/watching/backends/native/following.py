"""Follows a few hundred calls after an address was taken, to see whether native code gets it.

Most addresses are only compared or hashed, and those reach none of the calls that count here:
ctypes' functions, casts and `from_address`, a bridge such as cffi, and an extension's functions.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.native.arguments import (
    Element,
    element_of,
    numbers_in,
    statement_before,
)
from workbench.watching.sites import Site

BRIDGES = {"cffi": "cffi", "pycuda": "PyCUDA", "warp": "Warp", "cupy": "CuPy", "numba": "Numba"}
# It ends after so many calls and returns: of the script, or in all with the watcher's.
_SCRIPT_EVENTS, _ALL_EVENTS = 600, 30_000
_NOT_EXTENSIONS = {*sys.stdlib_module_names, "torch", "numpy"}
_Function: Any = ctypes.CFUNCTYPE(None).__mro__[1]
_CAST = vars(ctypes).get("_cast")


class Reading(NamedTuple):
    """One call that was given an address."""

    through: str
    element: Element | None
    numbers: list[int]
    """Its other arguments."""


@dataclass(eq=False)
class Address:
    """The address of a tensor, what lies there, and what became of it. It holds no tensor."""

    value: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    itemsize: int
    is_packed: bool
    """Whether its elements lie side by side in the usual order, or as channels-last."""
    strided_at: Site | None
    converted_at: Site | None
    passed_at: Site
    callers: list[tuple[CodeType, int]]
    """The innermost frames that took it, with their places in the bytecode."""
    memory: Any
    """A weak reference to its storage, if it came straight from a tensor."""
    strides_read: bool
    readings: list[Reading] = field(default_factory=list)


def bridge_of(frame: FrameType) -> str | None:
    return BRIDGES.get(str(frame.f_globals.get("__name__")).partition(".")[0])


class Following:
    """One short stretch of one thread, under a profiler. Make it only if there is no other."""

    def __init__(self, guard: AbstractContextManager[object], on_end: Callable[[], None]) -> None:
        """`on_end` is called if it runs out in the script's own code."""
        self.addresses: list[Address] = []
        self.thread: int | None = get_ident()
        """None once it has ended."""
        self._guard, self._on_end = guard, on_end
        self._late: set[Address] = set()
        self._script_events, self._all_events = _SCRIPT_EVENTS, _ALL_EVENTS
        # A profiler is not told of ctypes' calls. Each library has a class for its functions.
        self._classes = [
            each for each in _Function.__subclasses__() if "__call__" not in vars(each)
        ]

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.thread == get_ident():
                with guard:
                    declared = element_of(args[2]) if function is _CAST else None
                    self._see_call("ctypes", args[:1] if function is _CAST else args, declared)
            return _Function.__call__(function, *args, **kwargs)

        for each in self._classes:
            each.__call__ = call
        sys.setprofile(self._see_event)

    def prolong(self) -> None:
        self._script_events, self._all_events = _SCRIPT_EVENTS, _ALL_EVENTS
        self._late.clear()

    def add(self, address: Address) -> None:
        self.addresses.append(address)
        if self._script_events < _SCRIPT_EVENTS // 2:
            self._late.add(address)

    def passed(self) -> list[Address]:
        """Those that reached native code, unless they came too late for all of that to be seen."""
        late = self._late if self._script_events < 0 else ()
        return [each for each in self.addresses if each.readings and each not in late]

    def end(self) -> None:
        classes, self._classes, self.thread = self._classes, [], None
        for each in classes:
            del each.__call__
        if sys.getprofile() == self._see_event:
            sys.setprofile(None)

    def _see_event(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            kind = FRAME_KINDS[frame.f_code.co_filename]
            self._all_events -= 1
            if self.thread is None or self._all_events < 0:
                self.end()
            elif kind is not FrameKind.INTERNAL:
                self._script_events -= 1
                if self._script_events < 0:
                    self.end()
                    self._on_end()
                elif kind is not FrameKind.TORCH:
                    self._see_script(frame, event, function)
        except Exception:
            self.end()
            with self._guard:
                raise

    def _see_script(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if (bridge := bridge_of(frame)) and not (frame.f_back and bridge_of(frame.f_back)):
                given = {name: value for name, value in frame.f_locals.items() if name != "self"}
                declared = element_of(given.pop("cdecl", None) or given.pop("dtype", None))
                self._see_call(bridge, given.values(), declared and declared._replace(length=None))
        elif event == "c_return" and function.__name__ == "from_address":
            # Its result is not shown, but is the youngest object of its class.
            young = (each for age in range(2) for each in reversed(gc.get_objects(age)))
            made = next((each for each in young if type(each) is function.__self__), None)
            if made is not None:
                count = None if isinstance(made, ctypes.Array) else 1
                element = element_of(type(made) if count is None else type(made) * count)
                self._see_call("ctypes", [ctypes.c_void_p(ctypes.addressof(made))], element)
        elif event == "c_call" and not bridge_of(frame) and (extension := _extension_of(function)):
            offsets, loaded = statement_before(frame)
            inline = [
                address.value
                for address in self.addresses
                if any(code is frame.f_code and at in offsets for code, at in address.callers)
            ]
            self._see_call(extension, [*inline, *loaded], None)

    def _see_call(self, through: str, arguments: Iterable[Any], declared: Element | None) -> None:
        arguments = list(arguments)
        found = [each for argument in arguments for each in numbers_in(argument)]
        numbers = [number for number, _ in found]
        for number, element in found:
            # A tensor and its first column have the same address, but not the same `int`.
            alike = [address for address in self.addresses if address.value == number]
            same = [address for address in alike if address.value is number]
            if any(number is argument for argument in arguments) and not same:
                alike = [address for address in alike if address.memory is None]
            for address in (same or alike)[-1:]:
                address.readings.append(Reading(through, declared or element, numbers))


def _extension_of(function: Any) -> str | None:
    """The name of the module in C that it belongs to, unless that is Python's, torch or NumPy."""
    owner = getattr(function, "__self__", None)
    if function.__module__:
        modules = [function.__module__]
    else:  # A method belongs to the class that defines it.
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        modules = [each.__module__ for each in classes if function.__name__ in vars(each)][-1:]
    package = str(modules[0]).partition(".")[0] if modules else "builtins"
    return None if package in _NOT_EXTENSIONS else package.replace("_cffi_backend", "cffi")
