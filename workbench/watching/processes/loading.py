"""Loads the watcher into any environment, without putting a folder on its path or taking a name.

Where `import workbench` would give this very package, it is imported as usual. Anywhere else it is
loaded as `_workbench`, so the script may have a module of its own called `workbench`.
"""

from __future__ import annotations

import builtins
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_PUBLIC, _PRIVATE = "workbench", "_workbench"
_HOME = os.path.realpath(os.path.join(os.path.dirname(__file__), "..", ".."))
_API = f"{_PUBLIC}.watching.api"

_asking: set[tuple[object, str]] = set()


def load(name: str, privately: bool = False) -> ModuleType:
    """Imports a module of the package. Give `privately` while `workbench` is being looked for."""
    if _PRIVATE not in sys.modules and (privately or not is_ours(_what_the_script_would_get())):
        sys.meta_path = [_Finder(), *sys.meta_path]
        import_module(_PRIVATE)
    return import_module(f"{_PRIVATE if _PRIVATE in sys.modules else _PUBLIC}.{name}")


def _what_the_script_would_get() -> ModuleSpec | None:
    """As Python starts, the script's own folder is still to be put on the path."""
    start = sys.argv[0] if sys.argv else ""
    folder = os.path.dirname(os.path.realpath(start)) if os.path.isfile(start) else start
    near = PathFinder.find_spec(_PUBLIC, [folder if os.path.isdir(folder) else os.getcwd()])
    if near and near.origin and not is_ours(near) and _PUBLIC not in sys.modules:
        return near
    return find_spec(_PUBLIC)


def is_ours(spec: ModuleSpec | None) -> bool:
    return bool(spec and spec.origin and os.path.dirname(os.path.realpath(spec.origin)) == _HOME)


def ask_others(asker: object, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Gives what the other finders make of a name. One of them may ask all the others in turn."""
    if (asker, name) in _asking:
        return None
    _asking.add((asker, name))
    try:
        finders = (f for f in sys.meta_path if f is not asker and hasattr(f, "find_spec"))
        return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
    finally:
        _asking.discard((asker, name))


class _Finder:
    """Finds the private package, and gives it to a script that has no other `workbench`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package == _PRIVATE:
            return _spec(name, path, _PrivateLoader)
        if name == _PUBLIC and (self, name) not in _asking:
            spec = ask_others(self, name, path, target)
            is_missing = spec is None or not (spec.origin or _has_python(spec))
            return _spec(name, path, _AliasLoader) if is_missing or is_ours(spec) else spec
        if package == _PUBLIC and sys.modules.get(_PUBLIC) is sys.modules.get(_PRIVATE):
            return _spec(name, path, _AliasLoader) if name != _PUBLIC else None
        if name == _API and PathFinder.find_spec(name, path):
            # Another release's `log` and `watch` would not reach this run.
            return _spec(name, [os.path.join(_HOME, "watching")], _AliasLoader)
        return None


def _has_python(spec: ModuleSpec) -> bool:
    """Whether a folder without an `__init__.py` is meant as a package, and not for data."""
    folders = spec.submodule_search_locations or ()
    return any(name.endswith(".py") for folder in folders for name in os.listdir(folder))


def _spec(name: str, path: Any, loader: type[SourceFileLoader]) -> ModuleSpec | None:
    if "." in name:
        spec = PathFinder.find_spec(name, path)
    else:
        spec = spec_from_file_location(name, os.path.join(_HOME, "__init__.py"))
    if spec and spec.origin:
        spec.loader = loader(name, spec.origin)
    return spec


class _PrivateLoader(SourceFileLoader):
    """Runs a module so that its own `import workbench.…` statements give the private package."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _BUILTINS
        super().exec_module(module)


def _import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    own = name.partition(".")[0] == _PUBLIC
    return builtins.__import__(f"_{name}" if own else name, *args, **kwargs)


_BUILTINS = vars(builtins) | {"__import__": _import}


class _AliasLoader(SourceFileLoader):
    """Puts a module of the private package under its public name too."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"_{module.__name__}")
