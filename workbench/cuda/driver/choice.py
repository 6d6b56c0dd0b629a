"""Chooses the launcher: the one that WORKBENCH_LAUNCHER names, or else the first that loads."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from workbench.core.errors import DeviceError, InputError
from workbench.cuda.driver.launcher import Launcher

PYCUDA, BINDINGS, CTYPES = "PyCUDA", "cuda-bindings", "ctypes"
PACKAGES = PYCUDA, BINDINGS
VARIABLE = "WORKBENCH_LAUNCHER"

_MODULES = {PYCUDA: "with_pycuda", BINDINGS: "with_bindings", CTYPES: "with_ctypes"}
_HOW_TO_INSTALL = {
    PYCUDA: "Run `make pycuda` in the project's folder, or `pip install pycuda` with the toolkit",
    BINDINGS: "Run `pip install cuda-bindings`, or `pip install 'cuda-bindings<13'` for CUDA 12",
}
_named: ContextVar[str] = ContextVar("launcher", default="")


class Loaded(NamedTuple):
    """A launcher whose library has been imported."""

    name: str
    open: type[Launcher]


def chosen_launcher() -> Loaded:
    if name := named_launcher():
        loaded = try_launcher(name)
        if isinstance(loaded, str):
            raise DeviceError(f"{loaded}. {_HOW_TO_INSTALL[name]}. Or unset {VARIABLE}.")
        return loaded
    return next(each for each in map(try_launcher, _MODULES) if isinstance(each, Loaded))


def named_launcher() -> str | None:
    """The launcher that was asked for, if one was."""
    text = _named.get() or os.environ.get(VARIABLE, "").strip()
    names = {name.lower(): name for name in _MODULES}
    if text.lower() not in ("", "auto", *names):
        raise InputError(f"{VARIABLE} must be auto, {', '.join(names)}; not {text!r}.")
    return names.get(text.lower())


def installed_launchers() -> list[str]:
    """The packages that can launch here, or ctypes if there is none."""
    packages = [name for name in PACKAGES if isinstance(try_launcher(name), Loaded)]
    return packages or [CTYPES]


@functools.cache
def try_launcher(name: str) -> Loaded | str:
    """Returns the launcher, or why its library does not load."""
    try:
        module = importlib.import_module(f"{__package__}.{_MODULES[name]}")
        return Loaded(name, module.Launcher)
    except Exception as error:  # A build for another CUDA or NumPy fails in many ways.
        return f"{name} did not load ({error})"


@contextmanager
def using_launcher(name: str) -> Iterator[None]:
    """Samplers and environments that are made inside launch through this one."""
    token = _named.set(name)
    try:
        yield
    finally:
        _named.reset(token)
