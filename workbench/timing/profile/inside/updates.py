"""Times backward passes and optimiser steps, also those that a CUDA graph replays."""

import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from workbench.timing.profile.records import ACTING, BACKWARD, LEARNING, OPTIMISING, RESETTING
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.hiding import hide_from_compiler
from workbench.watching.patches import ask_torch_about_compiling

if TYPE_CHECKING:
    from workbench.timing.profile.inside.session import Session

_GRAPHED = (
    "A CUDA graph replays environment steps together with whatever else it captured, such as the "
    "policy. The host only launches it, and that counts as environment."
)


class _Work(NamedTuple):
    """What a CUDA graph holds, by the counts of a track."""

    env_steps: int
    transitions: int
    optimiser_steps: int
    backward_passes: int


class Updates:
    """The hooks in torch. None is on a module or an operation, so the policy runs untouched."""

    def __init__(self, session: "Session") -> None:
        self._session, self._here, patches = session, session.here, session.patches
        self._graphs: weakref.WeakKeyDictionary[Any, _Work] = weakref.WeakKeyDictionary()
        self.is_capturing = False
        self._has_device = False
        ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
        patches.when_imported(private.DYNAMO, self._on_dynamo)
        patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimiser)
        patches.later(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.later(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        if private.RUN_BACKWARD in vars(torch.autograd):
            patches.wrap(torch.autograd, private.RUN_BACKWARD, self._backward, packed=True)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay, packed=True)

    def _on_dynamo(self, module: ModuleType) -> None:
        hide_from_compiler("watching", "timing.profile")
        hooks = [Updates._before_step.__code__, Updates._after_step.__code__]
        private.never_compile(hooks, with_callees=True)  # They call nothing of the script's.
        self._session.set_compiler = private.set_compiler

    def _make_optimiser(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._session.see_optimiser()

    def _backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if private.graph_task() >= 0 or private.is_compiling():
            return original(*args, **kwargs)
        track = self._here.track
        if track.state <= RESETTING:  # A simulator may differentiate its energy.
            return original(*args, **kwargs)
        track.begin(BACKWARD)
        try:
            return original(*args, **kwargs)
        finally:
            track.backward_passes += 1
            if self._session.has_optimiser:
                track.move(LEARNING)
            else:
                track.end_update()

    def _before_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            track = self._here.track
            if track.state > RESETTING:
                self._here.is_optimising = True
                track.begin(OPTIMISING)

    def _after_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        """One optimiser's step may call another's, and the two count once."""
        if not torch.compiler.is_dynamo_compiling() and self._here.is_optimising:
            track, self._here.is_optimising = self._here.track, False
            track.optimiser_steps += 1
            if not self._has_device:
                self.note_device(optimiser)
            if track.is_in_window:
                self._session.windows.see_optimiser_step(optimiser)
            track.end_update()

    def note_device(self, optimiser: Any = None) -> None:
        """Names the device of the optimiser's weights, or else a GPU that the script has used."""
        with self._session.apart("naming the device"):
            if self._has_device:
                return
            groups = optimiser.param_groups if optimiser else ()
            device = next((p.device for group in groups for p in group["params"]), None)
            if device is None and torch.cuda.is_initialized():
                device = torch.device("cuda", torch.cuda.current_device())
            if device is not None:
                self._has_device = True
                hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
                self._session.write(device={"name": str(device), "hardware": hardware})

    def _counts(self) -> _Work:
        return _Work(*(getattr(self._here.track, name) for name in _Work._fields))

    def _begin_capture(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
        """No window may be open meanwhile: starting or ending a trace waits for the device."""
        self._session.windows.abandon(self._here.track)
        self._graphs[graph] = self._counts()
        original(graph, *args, **kwargs)
        self.is_capturing = True

    def _end_capture(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
        self.is_capturing = False
        if before := self._graphs.pop(graph, None):
            work = _Work(*(now - then for now, then in zip(self._counts(), before, strict=True)))
            if any(work):
                self._graphs[graph] = work
            if work.env_steps:
                self._session.write(note=_GRAPHED)
        original(graph, *args, **kwargs)

    def _replay(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        track, work = self._here.track, self._graphs.get(args[0])
        if not work or track.state <= RESETTING or track.state == BACKWARD:
            return original(*args, **kwargs)
        if work.env_steps:
            track.begin_env_step()
        else:
            track.begin(OPTIMISING if work.optimiser_steps else BACKWARD)
        try:
            return original(*args, **kwargs)
        finally:
            for name, count in work._asdict().items():
                setattr(track, name, getattr(track, name) + count)
            if work.env_steps:
                track.move(ACTING)
            else:
                track.end_update()
