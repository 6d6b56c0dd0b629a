"""Keeps torch.compile off our own functions: after a graph break, it takes on every one."""

import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

import torch

from workbench.watching.backends.torch import private

ROOT = __name__.partition(".")[0]
"""The name under which the workbench was loaded. In another environment it is a private one."""


def hide_from_compiler(*packages: str) -> None:
    """Hides what has been loaded of these packages of ours.

    The script's functions, which the hooks call, are compiled as they would be without them.
    """
    starts = tuple(f"{ROOT}.{package}" for package in packages)
    ours = [item for item in list(sys.modules.items()) if item[0].startswith(starts)]
    codes = [code for name, module in ours for code in _codes(vars(module).values(), name)]
    # This one calls an optimiser's hooks around its step, which is compiled all the same.
    codes.append(torch.optim.Optimizer.profile_hook_step(print).__code__)
    private.never_compile(codes, with_callees=False)


def _codes(values: Iterable[Any], module: str) -> Iterator[CodeType]:
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _codes(value.co_consts, module)
        elif isinstance(value, property):
            yield from _codes([value.fget], module)
        elif isinstance(value, staticmethod | classmethod):
            yield from _codes([value.__func__], module)
        elif isinstance(value, cached_property):
            yield from _codes([value.func], module)
        elif isinstance(value, FunctionType | type) and value.__module__ == module:
            # A function's own attributes may hold what it wraps, as a context manager's do.
            parts = [*vars(value).values(), getattr(value, "__code__", None)]
            yield from _codes(parts, module)
