"""Follows torch.compile, and keeps it and the watcher apart.

Each graph that it compiles is wrapped, so that its shadow can run beside it.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.borders import Borders
from workbench.watching.backends.torch.hidden import Hidden, HiddenCode
from workbench.watching.backends.torch.hiding import ROOT, hide_from_compiler
from workbench.watching.backends.torch.models import all_optimisers
from workbench.watching.backends.torch.optimisers import weights_of
from workbench.watching.backends.torch.program import Program, UnrepeatableError, from_graph
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import Events
from workbench.watching.instances import instances_of, subclasses
from workbench.watching.patches import ask_torch_about_compiling
from workbench.watching.sites import site_of

_PACKAGE = f"{ROOT}.watching"

_programs: weakref.WeakKeyDictionary[Any, Program | str] = weakref.WeakKeyDictionary()
"""By compiled function, for later watches too: its graph, or why that cannot be repeated."""


class Compiler:
    """Hooks into dynamo once the script has loaded it, and hands its graphs to `HiddenCode`."""

    def __init__(self, context: Context, tracing: Tracing, hidden: HiddenCode) -> None:
        self._patches, self._events, self._hidden = context.patches, context.events, hidden
        self._context, self._tracing = context, tracing
        self._guard = context.findings.guard("following torch.compile")
        self._graphs_before = private.compiled_graphs()
        self._latest: Program | str | None = None
        """The graph that has just been compiled."""
        self._called = False
        ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
        self._patches.when_imported(private.DYNAMO, self._on_dynamo)

    @property
    def ran(self) -> bool:
        """Whether compiled code ran under this watch. It may have been compiled earlier."""
        return self._called or private.compiled_graphs() > self._graphs_before

    def _on_dynamo(self, module: ModuleType) -> None:
        _hide()
        if (parts := private.dynamo_parts()) is None:
            return
        self._events.set_compiler = private.compiler_setter()
        self._patches.wrap(parts.output, "call_user_compiler", self._compile)
        self._patches.wrap(parts.output, "install_global_unsafe", self._install)
        Borders(self._context, self._tracing, self._hidden, parts)
        earlier = cache(lambda: instances_of(subclasses(torch.fx.GraphModule)))
        for code, scope, name in private.compiled_functions():
            self._wrap(scope, name, partial(_find_again, earlier, code, name))

    def _compile(self, original: Callable[..., Any], output: Any, graph: Any, *rest: Any) -> Any:
        program = None
        with self._guard:  # First, since a back end may rewrite the graph.
            program = None if output.export else _read(graph)
        compiled = original(output, graph, *rest)
        self._latest = program
        return compiled

    def _install(self, original: Callable[..., Any], output: Any, name: str, value: Any) -> Any:
        result = original(output, name, value)
        with self._guard:
            if name.startswith(private.COMPILED_FUNCTION) and self._latest is not None:
                _programs[value], self._latest = self._latest, None
                self._wrap(output.global_scope, name, lambda arguments: _programs[value])
        return result

    def _wrap(self, scope: dict[str, Any], name: str, find: Callable[[int], Program | str]) -> None:
        """The script's rewritten code calls each compiled graph by a global name."""
        compiled = scope[name]
        real, code = getattr(compiled, "__wrapped__", compiled), None

        def run(*args: Any) -> Any:
            nonlocal code
            if code is None:
                with self._guard:
                    if not self._called:
                        _hide()  # Again, for the rules that have been loaded since.
                    self._called = True
                    program = _programs[compiled] = _programs.get(compiled) or find(len(args))
                    code = self._describe(program, args)
            return self._hidden.call(code, real, args, _modules_at) if code else real(*args)

        scope[name] = wrapper = torch.compiler.disable(run)
        ours, original = weakref.ref(wrapper), weakref.ref(compiled)
        del wrapper

        def restore() -> None:
            if name in scope and scope[name] is ours():
                scope[name] = original()

        self._patches.later(restore)

    def _describe(self, program: Program | str, args: Sequence[Any]) -> Hidden:
        code = self._hidden.describe(program)
        if isinstance(program, Program) and not self._hidden.is_in_step:
            code.optimisers = list(map(weakref.ref, _stepped_by(program, args)))
        return code


def _read(graph: torch.fx.GraphModule) -> Program | str:
    try:
        return from_graph(graph)
    except UnrepeatableError as error:
        return str(error)
    except Exception as error:  # An optimiser's graph loses its weights when that is dropped.
        return f"its graph cannot be read ({error!r})"


def _find_again(
    graphs: Callable[[], list[Any]], code: CodeType, name: str, arguments: int
) -> Program | str:
    """Looks for a graph that was compiled before any watch. Dynamo keeps most of them."""
    found = [_read(graph) for graph in graphs() if private.compiled_name(graph) == name]
    unnamed = (_read(graph) for graph in graphs() if private.compiled_name(graph) == "")
    found = found or [
        program
        for program in unnamed
        if isinstance(program, Program) and len(program.arguments) == arguments
        if any(
            s.places and s.places[0][::2] == (code.co_filename, code.co_name)
            for s in program.steps.values()
        )
    ]
    return found[0] if len(found) == 1 else "it was compiled before the watch began"


def _stepped_by(program: Program, args: Sequence[Any]) -> list[Any]:
    """The optimisers whose whole `step` is in the graph. Torch's own break it, and call hooks."""
    given = {id(value) for value in program.inputs(args).values() if torch.is_tensor(value)}
    places = {(file, name) for step in program.steps.values() for file, _, name in step.places}
    methods = {
        kind: getattr(inspect.unwrap(kind.step), "__code__", None)  # type: ignore[attr-defined]
        for kind in subclasses(torch.optim.Optimizer)
    }
    kinds = {
        k for k, code in methods.items() if code and (code.co_filename, code.co_name) in places
    }
    return [
        optimiser
        for optimiser in (all_optimisers() if kinds else ())
        if type(optimiser) in kinds and not given.isdisjoint(map(id, weights_of(optimiser)))
    ]


def _modules_at() -> Callable[[Any], Any]:
    """Finds modules by dynamo's expressions, which start from the calling frame's variables.

    One graph may serve several networks, so this is done at each call.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(
        (_PACKAGE, private.DYNAMO_FRAMES)
    ):
        frame = frame.f_back
    scope = {"L": frame.f_locals, "G": frame.f_globals} if frame else {}

    @cache
    def find(path: str | None) -> Any:
        found = around if path is None else private.module_at(path, scope)
        return found if isinstance(found, torch.nn.Module) else None

    around = site_of(frame, private.MODULE_CALL).module
    return find


def _hide() -> None:
    hide_from_compiler("watching")
    outermost = [Tracer.__torch_dispatch__.__code__, Events.emit.__code__]
    private.never_compile(outermost, with_callees=True)
