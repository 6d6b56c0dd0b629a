"""Keeps torch.compile and the watcher apart, and notes what the compiler hid from it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.context import Context
from workbench.watching.coverage import COMPILED_STEP
from workbench.watching.events import Events, Operations, on
from workbench.watching.patches import ask_torch_about_compiling

_PACKAGE = "workbench.watching"


class Compiler:
    """Follows torch.compile: whether compiled code ran, and which optimisers stepped inside it."""

    def __init__(self, context: Context, tracer: Tracer) -> None:
        self._patches, self._findings, self._tracer = context.patches, context.findings, tracer
        self._graphs_before = private.compiled_graphs()
        self._called = False
        self._hidden: set[int] = set()
        """The ids of optimisers that the compiler has met since their last visible step."""
        ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
        self._patches.when_imported(private.DYNAMO, lambda module: _hide())
        self._patches.when_imported(private.DYNAMO_OPTIMISERS, self._on_dynamo)
        self._patches.when_imported(private.INDUCTOR_GRAPHS, self._on_inductor)
        context.events.subscribe(self)

    @property
    def ran(self) -> bool:
        """Whether compiled code ran under this watch. It may have been compiled earlier."""
        return self._called or private.compiled_graphs() > self._graphs_before

    def see_eager_step(self, optimiser: Any) -> None:
        if self._hidden:
            self._hidden.discard(id(optimiser))
            if not self._hidden:
                self._findings.doubts.pop("compiled", None)

    def _on_dynamo(self, module: ModuleType) -> None:
        if traced := private.traced_optimiser_class():
            self._patches.wrap(traced, "__init__", self._meet_optimiser)

    def _meet_optimiser(
        self, original: Callable[..., None], variable: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(variable, *args, **kwargs)
        with self._findings.guard("following torch.compile"):
            self._hidden.add(id(variable.value))
            self._findings.doubts["compiled"] = COMPILED_STEP

    def _on_inductor(self, module: ModuleType) -> None:
        if graph := private.compiled_graph_class():
            self._patches.wrap(graph, "__call__", self._run)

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

    @on(Operations)
    def _see_operations(self, event: Operations) -> None:
        """Other back ends than Inductor run their graph as a module."""
        if not self._called and private.compiled_graphs():
            kinds = {type(entry.site.module) for entry in event.entries}
            self._called = any(issubclass(kind, torch.fx.GraphModule) for kind in kinds)


def _hide() -> None:
    """Keeps the compiler off the watcher: after a graph break, it takes on every function."""
    # The script's functions, which the hooks call, are compiled as they would be unwatched.
    ours = [item for item in list(sys.modules.items()) if item[0].startswith(_PACKAGE)]
    codes = [code for name, module in ours for code in _codes(vars(module).values(), name)]
    private.never_compile(codes, with_callees=False)
    outermost = [Tracer.__torch_dispatch__.__code__, Events.emit.__code__]
    private.never_compile(outermost, with_callees=True)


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
