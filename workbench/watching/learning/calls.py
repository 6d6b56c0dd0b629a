"""What the script's networks were given, and what they answered, while it acted."""

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import dropwhile
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.module_hooks import ModuleHooks
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import capturing, dense, in_backward, unobserved
from workbench.watching.context import Context
from workbench.watching.events import CallsHidden, on
from workbench.watching.learning.keys import Keys, keys_of
from workbench.watching.sites import Line, Site, stands_for

Stack = tuple[tuple[CodeType, Line], ...]
"""The user's frames, innermost first."""

_WIDEST_HEAD = 64
_LARGEST_INPUT = 8_000_000
_UNSETTLED_BYTES = 16_000_000
_KEPT_ROWS = 2_000_000
_KEPT_CALLS = 40_000
_MOST_IN_A_STEP = 64
_DEEPEST_STACK = 8


@dataclass(slots=True, eq=False)
class Call:
    """One forward pass: the input of its first layer, and the outputs of its narrow layers."""

    given: torch.Tensor | None
    """[rows, width], until `settle` has made the keys."""
    rows: int
    width: int
    stack: Stack
    index: int
    """Where the tape stood just after the first layer."""
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the memory of the layer's weight: each single value, and the last wider output."""
    keys: Keys | None = None
    edges: list[Keys] = field(default_factory=list)
    """Of its first and its last columns, as many as an observation has, if it is wider."""
    thread: int = field(default_factory=threading.get_ident)

    def part(self, first: int, count: int) -> "Call":
        """As if it had been made for only those rows."""
        rows = slice(first, first + count)
        given, keys = (None if whole is None else whole[rows] for whole in (self.given, self.keys))
        outputs = {head: out.reshape(self.rows, -1)[rows] for head, out in self.outputs.items()}
        return Call(given, count, self.width, self.stack, self.index, outputs, keys)  # type: ignore[arg-type]


_settling = threading.RLock()


def settle(calls: Iterable[Call], observed: int = 0) -> None:
    """Replaces their inputs by keys, a width at a time. `observed` is an observation's width."""
    with _settling:  # An acting and a learning thread may both come here.
        alike: dict[Any, list[Call]] = {}
        for call in calls:
            if call.given is not None:
                alike.setdefault((call.width, call.given.device, call.given.dtype), []).append(call)
        for group in alike.values():
            rows = torch.cat([call.given for call in group if call.given is not None])
            edges = (
                [rows[:, :observed], rows[:, -observed:]] if 1 < observed < rows.shape[1] else []
            )
            keys = torch.stack([keys_of(part) for part in (rows, *edges)]).cpu().numpy()
            start = 0
            for call in group:
                call.keys, *call.edges = keys[:, start : start + call.rows]
                call.given, start = None, start + call.rows


def users_stack() -> Stack:
    found: list[tuple[CodeType, Line]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(found) < _DEEPEST_STACK:
        if FRAME_KINDS[(code := frame.f_code).co_filename] is FrameKind.USER:
            found.append((stands_for.get(id(code), code), Line(code.co_filename, frame.f_lineno)))
        frame = frame.f_back
    return tuple(found)


class _Pass(threading.local):
    """One thread's latest calls. A learner's must not be taken for those that chose an action."""

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        """Of the outputs in the present pass. A layer that takes one of them is no first layer."""
        self.acting: list[Call] = []
        self.last: Call | None = None
        self.last_wide: int | None = None


class Calls:
    """A hook on all modules, which costs some microseconds for each, and so can be switched off."""

    def __init__(self, context: Context, hooks: ModuleHooks, tape_index: Callable[[], int]) -> None:
        self._clock, self._tape_index = context.clock, tape_index
        self._guard = context.findings.guard("following a network's calls")
        self._hooks = hooks
        self._hook: Any = None
        self._feature_axes: dict[type, int | None] = {}
        self._methods: set[CodeType] = set()
        """Those of the modules that have been called."""
        self._first_layers: set[int] = set()
        self._pass = _Pass()
        self._by_step: dict[int, list[Call]] = {}
        self._bytes = self._rows = 0
        context.patches.later(lambda: self.switch(False))
        context.events.subscribe(self)

    @property
    def is_on(self) -> bool:
        return self._hook is not None

    def switch(self, on: bool) -> None:
        if on and self._hook is None:
            self._hook = self._hooks.add(self._after_forward, "after")
        elif not on and self._hook is not None:
            self._hook.remove()
            self._hook, self._pass, self._by_step = None, _Pass(), {}

    @on(CallsHidden)
    def _give_up(self, event: CallsHidden) -> None:
        self.switch(False)

    def take_acting(self) -> list[Call]:
        """Those since this was last asked: since the last environment step or backward pass."""
        calls, self._pass.acting, self._pass.last = self._pass.acting, [], None
        return calls

    def made_at(self, step: int) -> list[Call]:
        """Those at that optimiser step, if it is the present one or that of the last rollout."""
        return self._by_step.get(step, [])

    def present(self) -> list[Call]:
        """This thread's since the last optimiser step."""
        thread = threading.get_ident()
        return [call for call in self.made_at(self._clock.step) if call.thread == thread]

    def latest(self) -> list[Call]:
        return self.present()[-_MOST_IN_A_STEP:]

    def caller_of(
        self, layer: Entry, joined_at: Entry | None = None, loss: Site | None = None
    ) -> Site:
        """The line that gave a network its input, and not the one inside that called a layer.

        `joined_at` joined that input to an action, and `loss` is a line that is in no network.
        """
        if (call := self._with_layer(layer)) is None:
            return (joined_at or layer).site
        outside = self._outside_networks(call, loss or Site())
        inside = [code for code, _ in call.stack[: len(call.stack) - len(outside)]]
        if joined_at and not any(_has_line(code, joined_at.site) for code in inside):
            return joined_at.site
        return layer.site._replace(own=outside[0][1]) if outside else layer.site

    def line_apart(self, layer: Entry, other: Entry) -> Site | None:
        """For two passes through one helper: the line that asked it for the first of them."""
        one, two = self._with_layer(layer), self._with_layer(other)
        if one is None or two is None:
            return None
        return next((Site(frame[1]) for frame in one.stack if frame not in two.stack), None)

    def _with_layer(self, layer: Entry) -> Call | None:
        calls = [call for step in self._by_step.values() for call in step[-_MOST_IN_A_STEP:]]
        call = next((c for c in calls if 0 < c.index - layer.index <= 3), None)
        # A recurrent cell is many operations, all on the line that calls it.
        later = (c for c in calls if c.index > layer.index and c.stack)
        return call or next((c for c in later if c.stack[0][1] == layer.site.own), None)

    def site_of(self, call: Call, loss: Site) -> Site:
        return Site(next((line for _, line in self._outside_networks(call, loss)), None))

    def _outside_networks(self, call: Call, loss: Site) -> Stack:
        """Its frames from the first that is no module's method, or that computes the loss too."""

        def is_inside(frame: tuple[CodeType, Line]) -> bool:
            is_comprehension = frame[0].co_name.startswith("<") and frame[0].co_name != "<module>"
            return (frame[0] in self._methods or is_comprehension) and not _has_line(frame[0], loss)

        return tuple(dropwhile(is_inside, call.stack))

    def _after_forward(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        try:
            axes = self._feature_axes.get(type(module), -1)
            if axes == -1:
                functions = (f for kind in type(module).__mro__ for f in vars(kind).values())
                self._methods.update(f.__code__ for f in functions if isinstance(f, FunctionType))
                axes = self._feature_axes[type(module)] = _feature_axes(module)
            if axes is not None and args:
                self._see_layer(module, axes, args[0], output)
        except Exception:
            with self._guard:
                raise

    def _see_layer(self, module: nn.Module, axes: int, given: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if type(given) is not torch.Tensor or type(output) is not torch.Tensor or not output.dim():
            return
        weight = private.own_parameters(module).get("weight")
        if private.in_functorch():  # One network may be mapped over several batches.
            given, output = private.whole_batch(given), private.whole_batch(output)
            if not (dense(weight) and dense(given) and dense(output)):
                self._pass.last = None
                return
        cut = max(0, given.dim() - axes)
        width = given.shape[cut:].numel()
        last = self._pass.last
        if last is None or id(module) in self._first_layers or width not in self._pass.sizes:
            if last is None and not self._pass.acting:
                self._first_layers.add(id(module))
            last = self._pass.last = self._begin(given, width)
            self._pass.sizes, self._pass.last_wide = set(), None
        if last is None:
            return
        size = output.shape[cut:].numel()
        self._pass.sizes.add(size)
        if size <= _WIDEST_HEAD and output.numel() == size * last.rows and dense(weight):
            if output.requires_grad:
                with unobserved():
                    output = output.detach()
            if size > 1:
                last.outputs.pop(self._pass.last_wide, None)  # type: ignore[arg-type]
                self._pass.last_wide = memory_of(weight)
            last.outputs[memory_of(weight)] = output

    def _begin(self, given: torch.Tensor, width: int) -> Call | None:
        readable = dense(given) and 0 < given.numel() <= _LARGEST_INPUT and not given.is_complex()
        if not readable or in_backward() or capturing():
            return None
        with unobserved():
            copy = given.detach().reshape(-1, width).clone()
            call = Call(copy, len(copy), width, users_stack(), self._tape_index())
            self._keep(call)
            self._bytes += copy.nbytes
            if self._bytes > _UNSETTLED_BYTES:
                self._bytes = 0
                settle(
                    [*(c for calls in self._by_step.values() for c in calls), *self._pass.acting]
                )
        if len(self._pass.acting) < _MOST_IN_A_STEP:
            self._pass.acting.append(call)
        return call

    def _keep(self, call: Call) -> None:
        step, kept = self._clock.step, self._by_step
        if step not in kept:  # A new dictionary, since another thread may be reading this one.
            kept = {s: calls for s, calls in kept.items() if s == self._clock.rollout_step}
            self._by_step, self._rows = (kept := kept | {step: []}), 0
        self._rows += call.rows
        if self._rows <= _KEPT_ROWS and len(kept[step]) < _KEPT_CALLS:
            kept[step].append(call)


def _has_line(code: CodeType, site: Site) -> bool:
    if site.own is None or site.own.file != code.co_filename:
        return False
    return any(line == site.own.line for _, _, line in code.co_lines())


def _feature_axes(module: nn.Module) -> int | None:
    """How many of its input's last axes make one row; None for a module that is no layer."""
    if isinstance(module, nn.Embedding):
        return 0
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return 1
    weights = [w for w in private.own_parameters(module).values() if w is not None and w.dim() > 1]
    return weights[0].dim() - 1 if weights and not private.own_children(module) else None
