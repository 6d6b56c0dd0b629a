"""Changes to other people's classes and modules, all of which can be undone."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from workbench.watching.imports import after_import

Around = Callable[..., Any]
"""Called with the original function, and then the caller's arguments."""

_compiling: Callable[[], bool] = bool
"""Whether torch.compile is tracing the caller, which must then leave no mark."""


class _Switch:
    """A wrapper's only tie to the watcher. Pickling cuts it, so that a class which is sent to a
    subprocess or saved in a checkpoint goes unwatched, and loads without the workbench.
    """

    def __init__(self, around: Around) -> None:
        self.around: Around | None = around

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"around": None}


def ask_torch_about_compiling(is_compiling: Callable[[], bool]) -> None:
    global _compiling
    _compiling = is_compiling


class Patches:
    """Wraps and replaces attributes, and remembers how to put each one back."""

    def __init__(self, guard: Callable[[str], AbstractContextManager[object]]) -> None:
        """`guard` keeps a failure in the named part from reaching the script."""
        self._guard = guard
        self.active = True
        self._undo = ExitStack()
        self._wrappers: set[Callable[..., Any]] = set()

    def wrap(self, owner: Any, name: str, around: Around, packed: bool = False) -> None:
        """If `packed`, `around` gets the arguments as a tuple and a dictionary. That is for the
        hooks at every step: Python calls a function several times faster without `*` and `**`.
        """
        original, switch = vars(owner)[name], _Switch(around)
        if isinstance(original, FunctionType) and original in self._wrappers:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _compiling() or (hook := wrapper.switch.around) is None:  # type: ignore[attr-defined]
                return original(*args, **kwargs)
            return hook(original, args, kwargs) if packed else hook(original, *args, **kwargs)

        # Not in its closure, where the compiler would meet it and break its graph.
        wrapper.switch = switch  # type: ignore[attr-defined]
        self._wrappers.add(wrapper)
        self.replace(owner, name, wrapper)
        self.later(lambda: setattr(switch, "around", None))

    def suspend(self, owner: Any, name: str) -> Callable[[], None]:
        """Takes a wrapper off, and returns what puts it back."""
        wrapper = vars(owner).get(name)
        if wrapper not in self._wrappers:
            return lambda: None
        setattr(owner, name, wrapper.__wrapped__)

        def resume() -> None:
            if self.active and vars(owner).get(name) is wrapper.__wrapped__:
                setattr(owner, name, wrapper)

        return resume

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

        def run(module: ModuleType) -> None:
            for each in waiting if self.active else ():
                with self._guard(f"hooking into {name}"):
                    each(module)

        after_import(name, run)

    def undo(self) -> None:
        self.active = False
        with self._guard("taking the hooks out"):
            self._undo.close()
