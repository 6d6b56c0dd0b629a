"""Makes the modules that host code imports, and refuses by name whatever they lack."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from workbench.auditing.subjects.hosted.host import Host


def running_host() -> Host:
    if Host.current is None:
        raise RuntimeError("A GPU is emulated only while the workbench calls your code.")
    return Host.current


def public_names(*sources: ModuleType) -> dict[str, Any]:
    """Returns what these modules of ours define, or import from one another."""
    return {
        name: value
        for source in sources
        for name, value in vars(source).items()
        if not name.startswith("_") and not isinstance(value, ModuleType) and _is_ours(value)
    }


def stand_in(
    name: str, contents: Mapping[str, Any], more: Callable[[str], Any] = lambda _: None
) -> ModuleType:
    """Returns a module with these contents. `more` may supply a name that is not among them."""

    def missing(attribute: str) -> Any:
        if attribute.startswith("_") or (found := more(attribute)) is None:
            _lacks(name, attribute)
        setattr(module, attribute, found)
        return found

    module = ModuleType(name)
    spec = ModuleSpec(name, None, is_package=True)
    vars(module).update(contents, __getattr__=missing, __path__=[], __spec__=spec)
    return module


class Partial:
    """A stand-in for a class that has more to it on a GPU."""

    def __getattr__(self, attribute: str) -> Any:
        _lacks(type(self).__name__, attribute)


class Lacking(Partial):
    """A kind of kernel that is not emulated. Host code may define one, but not call it."""

    def __init__(self, name: str, is_defined: bool = False) -> None:
        self._name, self._is_defined = name, is_defined

    def __call__(self, *args: Any, **kwargs: Any) -> "Lacking":
        is_decorating = len(args) == 1 and callable(args[0])
        if self._is_defined and not is_decorating:
            running_host().refuse(self._name)
        return Lacking(self._name, is_defined=True)

    def __getitem__(self, _: Any) -> NoReturn:
        running_host().refuse(self._name)


def ignored(*_: Any, **__: Any) -> None:
    """Stands for a call that has no effect here: every launch has ended before it returns."""


def _lacks(owner: str, attribute: str) -> NoReturn:
    """Refuses host code. Other code may only be asking whether the attribute is there."""
    host, frame = Host.current, sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    if host and not attribute.startswith("_") and host.is_host_code(frame):
        host.refuse(f"{owner}.{attribute}")
    raise AttributeError(f"{owner} has no attribute {attribute!r}")


def _is_ours(value: Any) -> bool:
    """Whether it is no function or class that was imported from another package."""
    return not callable(value) or not hasattr(value, "__name__") or ".hosted." in value.__module__
