"""Changes to other people's classes and modules, all of which can be undone."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType, ModuleType
from typing import Any

import wrapt

Around = Callable[..., Any]
"""Called with the original function, and then the caller's arguments."""


class Wrapped:
    """Stands in for a function or a method."""

    def __init__(self, original: Callable[..., Any], around: Around, patches: "Patches") -> None:
        functools.update_wrapper(self, original)
        self._original, self._around, self._patches = original, around, patches

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling() or not self._patches.active:
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # `__code__`, `__globals__` and their kin, for those who inspect the function.
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled by value, for a subprocess or a checkpoint, goes unwatched."""
        return operator.getitem, ((self._original,), 0)


def compiling() -> bool:
    """Whether torch.compile is tracing the caller, which must then leave no mark."""
    return _is_compiling()


def _is_compiling() -> bool:
    return False


def ask_torch_about_compiling(is_compiling: Callable[[], bool]) -> None:
    global _is_compiling
    _is_compiling = is_compiling


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        if not isinstance(vars(owner)[name], Wrapped):
            self.replace(owner, name, Wrapped(vars(owner)[name], around, self))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        missing = object()
        before = vars(owner).get(name, missing)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # Somebody built on ours, which now only passes calls on.
            if before is missing:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.later(restore)

    def later(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def when_imported(self, name: str, hook: Callable[[ModuleType], object]) -> None:
        """Nothing is imported early: a script may first set variables that torch reads."""
        waiting = [hook]
        self.later(waiting.clear)
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            wrapt.register_post_import_hook(
                lambda module: self.active and [run(module) for run in waiting], name
            )

    def undo(self) -> None:
        self.active = False
        self._undo.close()
