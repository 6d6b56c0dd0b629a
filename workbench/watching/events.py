"""What happens in a watched script, as events, and the dispatcher that hands them out.

The back ends emit them, and the rules listen. A listener runs at once, in the script's own thread,
so the run's clock is the event's time. It must change nothing that the event refers to.

For most of a run the hooks rest (`attention.py`), and the events of steps, draws and backward
passes come only now and then. A listener that needs each one asks `Attention` for that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

from workbench.watching.sites import Site, here

if TYPE_CHECKING:
    from workbench.watching.backends.native.following import Address
    from workbench.watching.backends.torch.backward import BackwardTrace
    from workbench.watching.backends.torch.graph import Graph
    from workbench.watching.backends.torch.models import Models
    from workbench.watching.backends.torch.optimisers import OptimiserRecord
    from workbench.watching.backends.torch.tape import Entry, Tape
    from workbench.watching.backends.torch.tracing import Tracing
    from workbench.watching.backends.torch.update import Update
    from workbench.watching.origins import Origin

_Method = TypeVar("_Method", bound=Callable[[Any, Any], None])
_LONGEST_WAIT_SECONDS = 5.0  # A finaliser may emit while it holds what a listener waits for.


def on(kind: type) -> Callable[[_Method], _Method]:
    """Marks a method as a listener: `Events.subscribe` has it called with each such event."""

    def mark(method: _Method) -> _Method:
        vars(method).setdefault("listens_to", []).append(kind)
        return method

    return mark


class Events:
    """Hands each event to its listeners. One that fails is reported, and the others still run.

    Threads take turns, so a listener need not expect to be run by two at once.
    """

    def __init__(self, guard: Callable[[str], AbstractContextManager[object]]) -> None:
        self._guard, self._lock = guard, threading.RLock()
        self._listeners: dict[type, tuple[Callable[[Any], None], ...]] = {}
        self.set_compiler: Callable[[Any], Any] | None = None
        """If torch cannot keep its compiler off the listeners: sets it, and gives the last one."""

    def subscribe(self, listener: object) -> None:
        """Adds all of an object's methods that are marked with `on`."""
        for name, method in vars(type(listener)).items():
            for kind in getattr(method, "listens_to", ()):
                self._listeners[kind] = (*self._listeners.get(kind, ()), getattr(listener, name))

    def wanted(self, kind: type) -> bool:
        """Whether anything listens to it. A back end installs no hook for an unwanted event."""
        return kind in self._listeners

    def emit(self, event: object) -> None:
        if not (listeners := self._listeners.get(type(event))):
            return
        set_compiler = self.set_compiler
        compiler = set_compiler(None) if set_compiler else None
        is_held = self._lock.acquire(timeout=_LONGEST_WAIT_SECONDS)
        try:
            for listener in listeners:
                try:
                    listener(event)
                except Exception:  # The guard is entered only now, since this runs at every step.
                    with self._guard(f"running {listener.__qualname__}"):
                        raise
        finally:
            if is_held:
                self._lock.release()
            if set_compiler:
                set_compiler(compiler)

    def close(self) -> None:
        """Lets go of the listeners, and so of all the script's objects that they hold."""
        self._listeners = {}


class _Frequent:
    """An event that comes so often that its line is looked up only on request."""

    __slots__ = ()

    @property
    def site(self) -> Site:
        """The script's line that caused it. Read it while listening, not later."""
        return here()


# Environments


@dataclass(slots=True)
class EnvReset(_Frequent):
    """The innermost environment, beneath all wrappers, has been reset."""

    env: Any
    observation: Any


class Share(Enum):
    """How much of one call of an environment an `EnvStep` is."""

    WHOLE = 0
    """Only then are the networks' latest outputs known to be the ones that chose its action."""
    AGENT = 1
    LAST_AGENT = 2
    ROWS = 3
    """The same rows of a pool each time. Other rows may have been acted on since."""
    ANY_ROWS = 4
    """Whichever rows of a pool were ready, so it follows from no earlier step."""


@dataclass(slots=True)
class EnvStep(_Frequent):
    """One transition, as the script saw it: outside all wrappers, and in the environment's own
    types. So each part is a number, a NumPy array, a tensor or a dictionary of them, with a row
    for each environment if `env` steps several. `arrays.as_numpy` converts any but the last.
    """

    env: Any
    observation: Any
    """A copy of what its last `reset` or `step` returned; None if neither was seen."""
    action: Any
    """A copy, from before the step. None if it was given apart, through `step_async`."""
    reward: Any
    next_observation: Any
    """A copy. Unless a reset comes, this very object is the next step's `observation`."""
    terminated: Any
    """With the older interface, `done`."""
    truncated: Any
    """None with the older interface."""
    info: Any = None
    overwrote: bool = False
    """Whether it returned the observation in the same memory as the one before."""
    share: Share = Share.WHOLE
    """For an agent or some rows, `env` is an object that stands for just those."""


@dataclass(slots=True)
class EpisodeEnd:
    """One or more episodes have ended."""

    returns: Any
    """A number or a NumPy array: sums of rewards, from before any wrapper scaled them."""


# Training in torch


@dataclass(slots=True)
class Draw(_Frequent):
    """A `Categorical` or a `Normal` of `torch.distributions` has been sampled."""

    distribution: Any
    sample: Any
    number: int
    """How many draws there have been. After the first few thousand, most have no event."""
    in_a_row: bool
    """Whether it is one of many consecutive draws that all have one."""


@dataclass(slots=True)
class Backward:
    """A backward pass is about to start."""

    loss: float | None
    """None if the pass starts from more than one number."""
    site: Site
    accumulates: bool
    """False for `torch.autograd.grad`, which leaves the weights' gradients alone."""
    scaled: bool
    """Whether a gradient scaler may have multiplied the loss."""
    rollout_steps: int
    """Environment steps since the last backward pass."""
    tape: Tape


@dataclass(slots=True)
class AfterBackward:
    """A backward pass has added to the weights' gradients."""

    roots: Any
    site: Site


@dataclass(slots=True)
class PassesCounted:
    """One line has made so many more backward passes. It also comes while the hooks rest."""

    site: Site
    passes: int


@dataclass(slots=True)
class OptimiserMade:
    """An optimiser has been constructed. A copied or unpickled one passes unseen."""

    optimiser: Any
    site: Site


@dataclass(slots=True)
class SchedulerMade:
    """A scheduler of the learning rate has been constructed."""

    scheduler: Any
    site: Site


@dataclass(slots=True)
class StateLoaded(_Frequent):
    """`load_state_dict` has filled a module from `state`."""

    module: Any
    state: Any
    assigns: bool
    """Whether the module took over the state's memory, and did not copy from it."""


@dataclass(slots=True)
class BeforeStep:
    """An optimiser is about to step, whatever its gradients are."""

    optimiser: Any
    record: OptimiserRecord
    loss: float
    """The latest one."""


@dataclass(slots=True)
class Gradients:
    """An optimiser steps with gradients that are finite."""

    record: OptimiserRecord
    loss: float
    models: Models
    operations: int
    """How many have been traced so far."""
    update: Update | None
    trace: BackwardTrace | None
    """The forward and the backward pass that made the gradients, if they were traced."""


@dataclass(slots=True)
class AfterStep:
    """An optimiser has stepped, and the clock has counted it."""

    record: OptimiserRecord


@dataclass(slots=True)
class AddressPassed:
    """Native code has been given the address of a tensor."""

    address: Address


@dataclass(slots=True)
class RestingStep:
    """An optimiser is about to step, or has stepped, while the hooks rest. Listening costs time."""

    record: OptimiserRecord
    is_done: bool


@dataclass(slots=True)
class OptimiserDropped:
    """The script has let go of an optimiser."""

    record: OptimiserRecord


# Only while the training loop is followed: for a few dozen updates after each new loss or optimiser


@dataclass(slots=True)
class BeforePass:
    """A backward pass is about to add to the weights' gradients."""


@dataclass(slots=True)
class AfterPass:
    """It has done so."""

    graph: Graph
    leaves: list[Any]
    """The tensors that it reached."""
    site: Site


@dataclass(slots=True)
class Cleared(_Frequent):
    """The `zero_grad` of an optimiser or a module has run."""


@dataclass(slots=True)
class Clipping(_Frequent):
    """One of torch's functions is about to clip these weights' gradients."""

    weights: list[Any]
    limit: float


@dataclass(slots=True)
class Replaying:
    """A CUDA graph is about to make gradients or to step, in an order that no hook sees."""


@dataclass(slots=True)
class NeverCleared:
    """Replay after replay has added to these weights' gradients, and stepped on the sum."""

    weights: list[Any]
    site: Site
    """Of the step."""


@dataclass(slots=True)
class LoopLeft:
    """The loop is no longer followed, so what is known of its gradients goes out of date."""


# Only inside traced windows


@dataclass(slots=True)
class WindowOpened:
    """Tracing starts again after a gap."""


@dataclass(slots=True)
class Operations:
    """A batch of torch's operations has run."""

    entries: list[Entry]
    tape: Tape


@dataclass(slots=True)
class Repeated:
    """These operations stand for compiled or captured code, whose statements did not run."""

    entries: list[Entry]


@dataclass(slots=True)
class RandomOperation:
    """An operation that draws random numbers has just run."""

    entry: Entry


@dataclass(slots=True)
class TracedUpdate:
    """A backward pass is about to start from a loss whose computation is on the tape."""

    update: Update


@dataclass(slots=True)
class AfterTracedBackward:
    """A traced backward pass has ended."""

    update: Update | None
    """None if the rules were not given this one, as `TracedUpdate`."""
    trace: BackwardTrace
    accumulates: bool


# The watcher's own


@dataclass(slots=True)
class TorchLoaded:
    """The script has imported torch. Parts that also work without it get its tracer here."""

    tracing: Tracing


@dataclass(slots=True)
class Measurement:
    """A point for one of the watcher's own curves."""

    name: str
    step: int
    value: float


@dataclass(slots=True)
class TargetNetwork:
    """A frozen twin of a learning network has been found."""

    memories: set[int]
    """Those of its weights, as `memory_of` gives them."""
    use: str = "unknown"
    """The event comes again once this is known to be "target" or "reference"."""
    bare: Sequence[Any] = ()
    """Its weights, if they are not a module's parameters."""


@dataclass(slots=True)
class CallsHidden:
    """A network has acted in compiled code that had no shadow, so hooks on modules missed it."""


@dataclass(slots=True)
class Alarm:
    """Something is going wrong, so what follows should be traced."""


@dataclass(slots=True)
class FirstNonFinite:
    """For the first time, a NaN or an infinity has reached something that matters."""

    origin: Origin


@dataclass(slots=True)
class Tick:
    """A hook is done and the script is about to go on: a safe moment to write, trace or stop."""

    trains: bool
    """True after a backward pass, an optimiser step or `log`; false after an environment's step."""


@dataclass(slots=True)
class MayEnd:
    """The script has closed an environment or looked up C's `exit`, so it may soon be gone."""


@dataclass(slots=True)
class Review:
    """The process may end without `Finish`, as through C's `_exit`. Report what `Finish` would.

    Such findings are kept apart, and count only if it does. Change nothing that matters later.
    """


@dataclass(slots=True)
class Finishing:
    """The run has ended, or may be about to, and back ends hand over what they still hold."""


@dataclass(slots=True)
class Finish:
    """The run has ended. This is the last chance to report."""
