"""Keeps torch.compile and the watcher apart, and notes what the compiler hid from it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from workbench.watching.coverage import COMPILED_STEP
from workbench.watching.findings import Findings
from workbench.watching.patches import Patches, ask_torch_about_compiling
from workbench.watching.rules.rollouts import Rollouts
from workbench.watching.backends.torch.tape import Entry, memory_of, tensors_in
from workbench.watching.backends.torch.tracer import Tracer

_PACKAGE = __name__.rpartition(".")[0]


class Compiler:
    def __init__(self, patches: Patches, findings: Findings, tracer: Tracer) -> None:
        self._patches, self._findings, self._tracer = patches, findings, tracer
        self._graphs_before = _graphs()
        self._called = False
        self._hidden: set[int] = set()
        """The ids of optimisers that the compiler has met since their last visible step."""
        ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
        patches.when_imported("torch._dynamo", lambda module: _hide())
        patches.when_imported("torch._dynamo.variables.optimizer", self._on_dynamo)
        patches.when_imported("torch._inductor.output_code", self._on_inductor)
        tracer.on_batch.append(self._see_entries)

    @property
    def ran(self) -> bool:
        """Whether compiled code ran under this watch. It may have been compiled earlier."""
        return self._called or _graphs() > self._graphs_before

    def see_eager_step(self, optimiser: Any) -> None:
        if self._hidden:
            self._hidden.discard(id(optimiser))
            if not self._hidden:
                self._findings.doubts.pop("compiled", None)

    def _on_dynamo(self, module: ModuleType) -> None:
        self._patches.wrap(module.OptimizerVariable, "__init__", self._meet_optimiser)

    def _meet_optimiser(
        self, original: Callable[..., None], variable: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(variable, *args, **kwargs)
        with self._findings.guard("following torch.compile"):
            self._hidden.add(id(variable.value))
            self._findings.doubts["compiled"] = COMPILED_STEP

    def _on_inductor(self, module: ModuleType) -> None:
        self._patches.wrap(module.CompiledFxGraph, "__call__", self._run)

    def _run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Inductor reuses its buffers, and with CUDA graphs raises if one of them is kept alive."""
        self._called, tracer = True, self._tracer
        if not tracer.recording:
            return original(*args, **kwargs)
        owner, given = tracer.owner, set()
        with tracer.guard:  # It returns those that the backward pass needs, and empties the list.
            given = set(map(memory_of, tensors_in(args)))
        tracer.mute()
        try:
            results = original(*args, **kwargs)
        finally:
            tracer.owner = owner
        with tracer.guard:
            tracer.tape.borrow([t for t in tensors_in([results]) if memory_of(t) not in given])
        return results

    def _see_entries(self, entries: list[Entry]) -> None:
        """Other back ends than Inductor run their graph as a module."""
        if not self._called and _graphs():
            kinds = {type(entry.site.module) for entry in entries}
            self._called = any(issubclass(kind, torch.fx.GraphModule) for kind in kinds)


def _graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def _hide() -> None:
    """After a graph break, the compiler takes on every function that it meets."""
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
