"""A graph of torch's operations that can be run eagerly, with each one standing at its line.

torch.compile's graphs and captured CUDA graphs both become one of these.
"""

import copy
import linecache
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching import sites
from workbench.watching.backends.torch import private

Place = tuple[str, int, str]
"""A frame's file, line and function."""

_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (.*)$')
_PURE_NAMESPACES = {"aten", "prims", "profiler"}
# Higher-order operators that only call the graphs that they are given, or that compute.
_CALLING = {"tag_activation_checkpoint", "wrap"}
_PURE = {"autograd_function_apply", "flex_attention", "while_loop", "map_impl", "scan"}
_CHANGING_GRADIENTS = {"backward", "register_hook", "retain_grad", "accumulate_grad_"}


class UnrepeatableError(Exception):
    """A graph cannot be run a second time without the script noticing. The text says why."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a value: an input, or the result of a step."""

    index: int


@dataclass(slots=True)
class Step:
    """One call, whose arguments may hold slots."""

    run: Callable[..., Any]
    args: Any
    kwargs: Any
    places: tuple[Place, ...] = ()
    """The frames that made the call, outermost first."""
    modules: tuple[tuple[str, Any], ...] = ()
    """The calls of modules that it is part of, outermost first: each one's key, and its module."""

    @property
    def reads(self) -> list[int]:
        return slots_in((self.args, self.kwargs))


@dataclass(eq=False)
class Program:
    """Steps in order. Its values are numbered as they are added, inputs and results alike."""

    size: int = 0
    arguments: list[int] = field(default_factory=list)
    """The slots that a caller fills."""
    constants: dict[int, Any] = field(default_factory=dict)
    """By slot: the inputs that it holds itself."""
    steps: dict[int, Step] = field(default_factory=dict)
    """By the slot of the result."""
    outputs: Any = ()

    def add(self, step: Step | None = None) -> Slot:
        if step:
            self.steps[self.size] = step
        self.size += 1
        return Slot(self.size - 1)

    def hold(self, value: Any) -> Slot:
        self.constants[self.size] = value
        return self.add()

    def inputs(self, args: Sequence[Any]) -> dict[int, Any]:
        return self.constants | dict(zip(self.arguments, args, strict=True))

    @cached_property
    def last_reader(self) -> dict[int, int]:
        return {read: slot for slot, step in self.steps.items() for read in step.reads}

    def following(self, slots: Iterable[int], but: Container[int] = ()) -> set[int]:
        """These slots and all that are computed from them, other than by way of `but`."""
        found = set(slots)
        for slot, step in self.steps.items():
            if slot in but:
                found.discard(slot)
            elif not found.isdisjoint(step.reads):
                found.add(slot)
        return found

    @cached_property
    def _last_read(self) -> dict[int, list[int]]:
        """By step: the values that are not needed after it."""
        last = self.last_reader
        kept, found = set(slots_in(self.outputs)), {slot: [] for slot in self.steps}  # type: ignore[var-annotated]
        for read in last.keys() - kept:
            found[last[read]].append(read)
        return found

    def run(
        self,
        inputs: dict[int, Any],
        perform: Callable[[int, Step, Any, Any], Any] | None = None,
    ) -> Any:
        """`perform` is given each step's slot, the step and its arguments, and gives its result."""
        values = dict(inputs)

        def filled(arguments: Any) -> Any:
            return replaced(arguments, Slot, lambda slot: values[slot.index])

        for slot, step in self.steps.items():
            # The script's own code would find a cached cast, and lose its gradient with ours.
            torch.set_autocast_cache_enabled(False)
            args, kwargs = filled(step.args), filled(step.kwargs)
            values[slot] = standing_at(
                step.places,
                partial(perform, slot, step, args, kwargs)
                if perform
                else partial(step.run, *args, **kwargs),
            )
            for read in self._last_read[slot]:
                del values[read]
        return filled(self.outputs)


def places_of(site: sites.Site) -> tuple[Place, ...]:
    """Frames that give the same site."""
    places = [(*line, "<captured>") for line in (site.own, site.library) if line]
    if through := site.through:
        places.append((through.co_filename, through.co_firstlineno, through.co_name))
    return tuple(places)


def standing_at(places: Sequence[Place], call: Callable[[], Any]) -> Any:
    """Makes the call from frames at these places, so that it is seen to happen there."""
    for place in reversed(places):
        call = partial(_frame_at(*place), call)
    return call()


def replaced(arguments: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested arguments, with each value of that kind changed."""
    return map_aggregate(
        arguments, lambda value: change(value) if isinstance(value, kind) else value
    )


def slots_in(arguments: Any) -> list[int]:
    found: list[int] = []
    replaced(arguments, Slot, lambda slot: found.append(slot.index))
    return found


def from_graph(root: fx.GraphModule) -> Program:
    """Copies a graph of dynamo's. Each module is given by the expression that finds it."""
    program, slots = Program(), dict[fx.Node, Any]()
    for node in root.graph.nodes:
        args, kwargs = (fx.map_arg(part, slots.__getitem__) for part in (node.args, node.kwargs))
        if node.op == "placeholder":
            slots[node] = program.add()
            program.arguments.append(slots[node].index)
        elif node.op == "output":
            program.outputs = args[0]
        elif node.op == "get_attr":
            held = _attribute(root, node.target)
            slots[node] = program.hold(held) if isinstance(held, torch.Tensor) else held
        else:
            if node.op == "call_module":
                module = _attribute(root, node.target)
                own = [program.hold(t) for t in (*module.parameters(), *module.buffers())]
                run, args = _forward, (module, own, *args)
            else:
                run, args = _callable_of(node, args)
            slots[node] = program.add(Step(run, args, kwargs, *_origin_of(node)))
    return program


def _attribute(root: Any, path: str) -> Any:
    for name in path.split("."):
        root = getattr(root, name)
    return root


def _origin_of(node: fx.Node) -> tuple[tuple[Place, ...], tuple[tuple[str, Any], ...]]:
    places = [(file, int(n), name) for file, n, name in _FRAME.findall(node.stack_trace or "")]
    stack = node.meta.get("nn_module_stack", {})
    if stack and getattr(list(stack.values())[-1][1], "__module__", "").startswith("torch.nn."):
        places.append((nn.modules.module.__file__, 1, private.MODULE_CALLS[1]))  # left out of it
    return tuple(places), tuple((key, path) for key, (path, _) in stack.items())


def _callable_of(node: fx.Node, args: Any) -> tuple[Callable[..., Any], Any]:
    target = node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "").split(".")[0]
    if name in _CHANGING_GRADIENTS or target is torch.autograd.grad:
        raise UnrepeatableError(f"it calls {name} inside the graph")
    if isinstance(target, str):
        return partial(_call_method, target), args
    if private.is_higher_order(target):
        inner = [from_graph(a) if isinstance(a, fx.GraphModule) else a for a in args]
        if name in _PURE:
            return target, args
        if name in _CALLING or name == "cond":
            return _choose if name == "cond" else _call_program, inner
        raise UnrepeatableError(f"it has {name}, which may write anywhere")
    code = getattr(target, "__code__", None)
    if code and FRAME_KINDS[code.co_filename] is FrameKind.USER:
        raise UnrepeatableError(f"it calls {name} unread, which may do more than compute")
    require_pure(target)
    return target, args


def require_pure(operator: Any) -> None:
    """Refuses custom operators and collectives, which may step a simulator or wait for a rank."""
    namespace = private.namespace_of(operator)
    if namespace and namespace not in _PURE_NAMESPACES:
        raise UnrepeatableError(f"it calls {operator}, which may do more than compute")


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _call_program(program: Program, /, *args: Any, **options: Any) -> Any:
    return program.run(program.inputs(args))


def _choose(condition: Any, one: Program, other: Program, operands: Sequence[Any]) -> Any:
    return _call_program(one if condition else other, *operands)


def _forward(module: nn.Module, tensors: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module without its hooks, and with these in place of its weights and buffers."""
    own = (*module.parameters(), *module.buffers())
    others = {id(old): new for old, new in zip(own, tensors, strict=True) if new is not old}
    return (_twin(module, others) if others else module).forward(*args, **kwargs)


def _twin(module: nn.Module, others: dict[int, Any]) -> nn.Module:
    twin = copy.copy(module)
    for table in (private.PARAMETERS, private.BUFFERS):
        vars(twin)[table] = {name: others.get(id(t), t) for name, t in vars(module)[table].items()}
    children = private.own_children(module).items()
    vars(twin)[private.CHILDREN] = {name: m and _twin(m, others) for name, m in children}
    return twin


@cache
def _frame_at(file: str, line: int, name: str) -> Callable[[Callable[[], Any]], Any]:
    """A function that only makes a call, and whose frame seems to be at that place."""
    blank = (lambda call: call()).__code__
    code = blank.replace(co_filename=file, co_firstlineno=line, co_name=name)
    around = [c for c in _codes_of(file) if c.co_name == name and c.co_firstlineno <= line]
    sites.stands_for[id(code)] = max(around, key=lambda c: c.co_firstlineno, default=code)
    return FunctionType(code, {})


@lru_cache(maxsize=64)
def _codes_of(file: str) -> list[CodeType]:
    if FRAME_KINDS[file] is FrameKind.USER:
        with suppress(SyntaxError, ValueError):
            source = "".join(linecache.getlines(file))
            return list(_nested(compile(source, file, "exec", dont_inherit=True)))
    return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)
