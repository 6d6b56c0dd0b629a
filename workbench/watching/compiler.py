"""Keeps torch.compile off the watcher: after a graph break it compiles every function it meets."""

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from workbench.watching.patches import Patches, ask_torch_about_compiling
from workbench.watching.rules.rollouts import Rollouts
from workbench.watching.tracing.tracer import Tracer

_PACKAGE = __name__.rpartition(".")[0]


def hide_from_compiler(patches: Patches) -> None:
    ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
    patches.when_imported("torch._dynamo", lambda module: _hide())


def _hide() -> None:
    frames = torch._C._dynamo.eval_frame
    skip, as_usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    # The script's functions, which the hooks call, are compiled as they would be unwatched.
    for name, module in list(sys.modules.items()):
        for code in _codes(vars(module).values(), name) if name.startswith(_PACKAGE) else ():
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, as_usual))
    for function in (Tracer.__torch_dispatch__, Rollouts._check):  # with all that they call
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _codes(values: Iterable[Any], module: str) -> Iterator[CodeType]:
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _codes(value.co_consts, module)
        elif isinstance(value, property):
            yield from _codes([value.fget], module)
        elif isinstance(value, FunctionType | type) and value.__module__ == module:
            parts = vars(value).values() if isinstance(value, type) else [value.__code__]
            yield from _codes(parts, module)
