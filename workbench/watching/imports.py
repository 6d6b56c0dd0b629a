"""Calls a function once the script has imported a module, without importing it early."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]

_waiting: dict[str, list[Hook]] = {}


def after_import(name: str, hook: Hook) -> None:
    """Calls `hook` with the module, once: now if it is loaded, and else when its code has run."""
    if module := sys.modules.get(name):
        hook(module)
        return
    _waiting.setdefault(name, []).append(hook)
    _FINDER.go_first()


class _Finder:
    """Lets the other finders find each awaited module, and stands in for its loader."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def go_first(self) -> None:
        if sys.meta_path[0] is not self:
            sys.meta_path[:] = [self, *(other for other in sys.meta_path if other is not self)]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        self.go_first()  # A finder that has since been put ahead might answer for torch.
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)  # Another finder may, like this one, ask all the others.
        try:
            finders = (other for other in sys.meta_path if hasattr(other, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module by its real loader, which is the only one that the module sees."""

    def __init__(self, real: Any, name: str) -> None:
        self._real, self._name = real, name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and isinstance(module.__spec__.loader, _Loader):
            module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for hook in _waiting.pop(self._name, ()):
            hook(sys.modules.get(self._name, module))  # Some modules put another in their place.


_FINDER = _Finder()
