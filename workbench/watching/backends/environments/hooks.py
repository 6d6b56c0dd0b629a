"""Hooks into each environment's `step` and `reset`, and tells its layers apart."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from numbers import Real
from types import FunctionType
from typing import TYPE_CHECKING, Any

from workbench.envs.conventions import Convention, Start, convention_of, recognise
from workbench.watching.arrays import (
    is_tensor,
    plainly_finite,
    plainly_whole,
    snapshot,
)
from workbench.watching.attention import ENV_STRIDE
from workbench.watching.backends.environments.discovery import Discovery, has_own_subclass
from workbench.watching.backends.environments.episodes import Episodes
from workbench.watching.backends.environments.origins import (
    LineTracer,
    own_method,
)
from workbench.watching.backends.environments.transitions import Transitions
from workbench.watching.backends.environments.values import EnvValues, Layer
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.events import EnvReset, MayEnd, Tick, TorchLoaded, WindowOpened, on
from workbench.watching.incidents import Incidents, Sink

if TYPE_CHECKING:
    from workbench.watching.backends.torch.tracing import Tracing

_OPENING_STEPS = 1000
"""Without torch, so many of the first steps all have their events."""
_LINE_EVENTS_PER_WINDOW = 2000
_TICKS_APART = 8
_TICK = Tick(trains=False)
_AS_IT_IS = nullcontext()
_HALVES = ("step_wait", "send", "recv", "async_reset")
"""Inside a call of the same environment, these are only a part of that."""


class _Role(Enum):
    """What a class turned out to be at its first step."""

    ENVIRONMENT = 1
    WRAPPER = 2
    """A wrapper with none of the user's code in it."""
    OTHER = 3
    """An agent, a scheduler or a trainer that also has `step` and `reset`."""


@dataclass(slots=True)
class _Call:
    """One step of the outermost environment, through all its wrappers."""

    layers: list[Any] = field(default_factory=list)
    """Those that have been called and have not returned, outermost first."""
    stepped: int = 0
    """Layers that have returned a step so far."""
    resets: int = 0
    rests: bool = False
    """Whether it is only checked for NaN and counted, and has no event."""
    innermost: Any = None
    """The ids of the last innermost step's observation and reward, and its number in the call."""
    is_begun: bool = False
    """Whether `EnvValues` has been told of it."""
    traced: bool = False
    warnings_before: int = 0
    action: Any = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call = _Call()


class EnvHooks:
    """Emits `EnvReset` and `EnvStep`, and has what each layer returns checked.

    It hooks every layer, since a wrapper may spoil a value that was sound, or mend a spoiled one.
    """

    def __init__(self, context: Context, incidents: Incidents, warnings: NumpyWarnings) -> None:
        self._patches, self._findings, self._clock = (
            context.patches,
            context.findings,
            context.clock,
        )
        self._emit, self._warnings = context.events.emit, warnings
        self._attention, self._attentive = context.attention, context.attention.on_environments
        self._attention.ask(self, environments=True)
        self._guard = context.findings.guard("checking an environment")
        self._torch: Tracing | None = None
        self._lines = LineTracer(context.findings)
        if context.is_child:  # There may be dozens of workers, each with an opening of its own.
            self._lines.events_left /= 4
        self._episodes = Episodes(context)
        self._values = EnvValues(context, incidents, warnings, self._lines, self._is_environment)
        self._thread = _Thread()
        self._owners: dict[Any, type] = {}
        """The class that has each hooked `step` or `reset`."""
        self._trace_from = context.options.trace_from
        self._roles: dict[type, _Role] = {}
        self._outermost: set[type] = set()
        self._weighed: set[tuple[type, str]] = set()
        self._conventions: dict[type, Convention] = {}
        self._plain: dict[type, bool] = {}
        """The classes whose `step` returns Gymnasium's tuple or Gym's, and which the hook at rest
        can take: true for an innermost single environment, false for a layer around others."""
        self._passing_on: dict[type, bool] = {}
        """For each class of a library's wrappers: whether it has so far always returned the
        very observation and reward of one step of the innermost."""
        self._suspended: list[Callable[[], None]] = []
        self._has_transitions = True
        """Whether `Transitions` remembers anything."""
        self._starting: set[int] = set()
        """The ids of the pools whose `recv` brings first observations."""
        self._transitions = Transitions(context.events)
        self._patches.later(self._transitions.forget)
        self._discovery = Discovery(context, self._adopt)
        context.events.subscribe(self)

    @on(TorchLoaded)
    def _see_torch(self, event: TorchLoaded) -> None:
        self._torch = event.tracing

    @on(WindowOpened)
    def _follow_lines_again(self, event: WindowOpened) -> None:
        self._lines.events_left = max(self._lines.events_left, _LINE_EVENTS_PER_WINDOW)

    def _adopt(self, owner: type, name: str) -> None:
        if quick := {"step": self._step, "reset": self._reset}.get(name):
            self._owners.setdefault(vars(owner)[name], owner)
            self._patches.wrap(owner, name, quick, packed=True)
        else:
            self._patches.wrap(owner, name, partial(self._around, owner, name))

    def _step(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Does what `_around` does at rest, for the usual small NumPy step, in far less time.

        That counts where the networks are so small that a step takes a fraction of a millisecond.
        """
        if kwargs or len(args) != 2:
            return self._around(self._owners[method], "step", method, *args, **kwargs)
        env, action = args
        call, clock, is_single = self._thread.call, self._clock, self._plain.get(type(env))
        layers = call.layers
        if is_single is None:
            is_usual = False
        elif layers:
            is_usual = call.rests and (is_single or type(env) not in self._passing_on)
        elif is_usual := not (self._attentive or self._has_transitions):
            is_usual = clock.env_steps % ENV_STRIDE != 0
            is_usual = is_usual and (type(action) is int or plainly_finite(action, 0.0))
            call.rests, call.warnings_before = True, self._warnings.count
        if not is_usual:
            return self._around(self._owners[method], "step", method, env, action)
        layers.append(env)
        try:
            result = method(env, action)
        finally:
            layers.pop()
        try:
            if not plainly_finite(result[0], result[1]):
                call.stepped, call.action = call.stepped + 1, None
                self._stepped(Layer(env, method, not layers), result, bool(is_single))
                return result
            if is_single:
                self._episodes.add_one(env, result[1], result[2] or (len(result) > 4 and result[3]))
            if layers:
                call.stepped += 1
                return result
            clock.env_steps = steps = clock.env_steps + 1
            clock.rollout_step = clock.step
            if not is_single:
                call.is_begun = False
            if not steps % _TICKS_APART and self._attention.tick_is_due():
                self._emit(_TICK)
        except Exception:  # The guard is entered only now, since this runs at every step.
            with self._guard:
                raise
        return result

    def _reset(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The same for the reset of a single environment, whose episodes may be very short."""
        call, env = self._thread.call, args[0] if args else None
        rests = call.rests if call.layers else not (self._attentive or self._has_transitions)
        if not (rests and self._plain.get(type(env))):
            return self._around(self._owners[method], "reset", method, *args, **kwargs)
        warnings_before, result = self._warnings.count, method(*args, **kwargs)
        if result is not None:  # A base class returns nothing.
            with self._guard:
                self._episodes.restart(env, False)
                if not (type(result) is tuple and plainly_finite(result[0], 0.0)):
                    call.rests, call.warnings_before = True, warnings_before
                    start = self._convention(env).start(env, result)
                    self._was_reset(Layer(env, method, not call.layers), start, True)
        return result

    def _around(
        self, owner: type, name: str, method: Any, env: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call, steps = self._thread.call, name not in ("reset", "async_reset")
        role, layers = self._roles.get(type(env)), call.layers
        outermost = not layers
        if role is _Role.OTHER or (outermost and self._torch and self._torch.blind()):
            return method(env, *args, **kwargs)
        if name in _HALVES and not outermost and env is layers[0 if name == "step_wait" else -1]:
            return method(env, *args, **kwargs)
        if role is _Role.WRAPPER and not (outermost or call.traced):
            with self._guard:
                self._unhook(owner, name)
            return method(env, *args, **kwargs)
        some, layer = False, Layer(env, method, outermost)
        with self._guard:
            some = name == "reset" and self._convention(env).resets_some(env, args, kwargs)
            if outermost and name != "recv":  # That one finishes what its `send` began.
                self._begin(steps, owner, layer, args, kwargs)
        stepped, resets = (0, call.resets) if outermost else (call.stepped, call.resets)
        layers.append(env)
        try:
            result = method(env, *args, **kwargs)
        finally:
            layers.pop()
            if outermost and call.traced:
                self._lines.stop()
        with self._guard:
            innermost = call.stepped == stepped
            if name == "send":
                self._starting.discard(id(env))
            elif name == "async_reset":
                self._starting.add(id(env))
                self._episodes.restart(env, False)
            elif name == "recv" and id(env) in self._starting:
                if convention := recognise(env, result):
                    first = convention.outcome(env, result)
                    start = Start(first.observation, first.info, first.rows)
                    self._was_reset(layer, start, True)
            elif steps:
                if role or self._classify(method, env, result, innermost):
                    call.stepped += 1
                    self._stepped(layer, result, innermost)
            else:
                if not any(outer is env for outer in layers):
                    with self._quietly():
                        self._episodes.restart(env, some)
                with self._quietly():
                    start = self._convention(env).start(env, result)
                self._was_reset(layer, start, call.resets == resets)
                call.resets += 1
        return result

    def _close(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A simulator is closed next, if not now, and that may end the process from C."""
        self._emit(MayEnd())
        return method(*args, **kwargs)

    def _convention(self, env: Any) -> Convention:
        return self._conventions.get(type(env)) or convention_of(env)

    def _unhook(self, owner: type, name: str) -> None:
        """A library's own wrappers are many and seldom at fault, so after the opening the hooks
        come off them, unless the user's subclasses rely on those or a trace is yet to come.
        """
        if (owner, name) not in self._weighed:
            self._weighed.add((owner, name))
            needed = owner in self._outermost or has_own_subclass(owner)
            if self._trace_from is None and not needed:
                self._patches.suspend(owner, name)

    def _is_environment(self, env: Any) -> bool:
        return type(env) in self._roles or isinstance(env, self._discovery.bases)

    def _classify(self, method: Any, env: Any, result: Any, innermost: bool) -> bool:
        """At a class's first step. Returns whether it is an environment."""
        with self._quietly():
            convention = recognise(env, result)
        if convention:
            self._conventions[type(env)] = convention
            for owner in type(env).__mro__:
                if isinstance(vars(owner).get("close"), FunctionType):
                    self._patches.wrap(owner, "close", self._close)
                    break
            is_vector = convention.num_envs(env) is not None
            passes_on = not (innermost or is_vector) and own_method(env, method) is None
            self._roles[type(env)] = _Role.WRAPPER if passes_on else _Role.ENVIRONMENT
            if passes_on:
                self._passing_on[type(env)] = True
            if type(convention) is Convention:
                # A subclass that passes `step` on to its base is two layers of one class.
                is_nested = any(outer is env for outer in self._thread.call.layers)
                if not innermost or (isinstance(result[1], Real) and not is_nested):
                    self._plain[type(env)] = innermost
            return True
        if not self._is_environment(env):
            self._roles[type(env)] = _Role.OTHER
        return False

    def _quietly(self) -> AbstractContextManager[object]:
        """The watcher's own tensor operations stay off the tape."""
        return self._torch.unobserved() if self._torch else _AS_IT_IS

    def _begin(
        self, steps: bool, owner: type, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        call, env, clock = self._thread.call, layer.env, self._clock
        convention = self._convention(env)
        call.stepped, call.traced, call.action = 0, False, None
        call.warnings_before, call.is_begun = self._warnings.count, False
        call.rests = not self._attentive and bool(clock.env_steps % ENV_STRIDE)
        if not self._suspended:
            self._outermost.add(owner)
        elif self._attentive:  # This call has come past the wrappers unseen.
            call.rests = True
            while self._suspended:
                self._suspended.pop()()
        if call.rests and self._has_transitions:
            self._rest()
        if steps:
            with self._quietly() if convention.computes else _AS_IT_IS:
                action = convention.action(env, args, kwargs)
            if type(action) is int and not convention.is_pool:
                call.action = action
            else:
                with self._quietly():  # Explaining even a NumPy action may compute with tensors.
                    if not plainly_whole(action) and self._is_environment(env):
                        self._values.check_action(layer, action)
                    call.action = None if call.rests else snapshot(action)
                    if convention.is_pool and not call.rests:
                        rows = convention.addressed(env, args, kwargs)
                        self._transitions.sent(env, call.action, rows)
                        call.action = None
        if self._attentive and not call.rests:
            everything = self._trace_from is not None and clock.step >= self._trace_from
            call.traced = (everything or self._lines.events_left > 0) and self._lines.start()
            # With torch, the opening lasts for as long as the tracer and the log want it to.
            is_early = not self._torch and (call.traced or clock.env_steps < _OPENING_STEPS)
            self._attention.ask(self, environments=is_early or self._trace_from is not None)

    def _rest(self) -> None:
        self._has_transitions = False
        self._transitions.forget()
        if not (self._attentive or self._suspended):
            self._suspended = [
                self._patches.suspend(owner, name)
                for owner, passes_on in list(self._passing_on.items())
                if passes_on and not owner.__subclasses__()
                for name in ("step", "reset")
            ]

    def _stepped(self, layer: Layer, result: Any, innermost: bool) -> None:
        call, clock, (env, _, outermost) = self._thread.call, self._clock, layer
        convention = self._convention(env)
        with self._quietly() if convention.computes else _AS_IT_IS:
            outcome = convention.outcome(env, result)
        clock.env_steps += outermost
        if innermost:
            call.innermost = id(outcome.observation), id(outcome.reward), call.stepped
        elif outermost and self._passing_on.get(type(env)):
            own = id(outcome.observation), id(outcome.reward), 1
            self._passing_on[type(env)] = call.innermost == own
        plain = plainly_finite(outcome.observation, outcome.reward)
        with _AS_IT_IS if plain and not is_tensor(call.action) else self._quietly():
            if innermost:
                self._episodes.add(env, convention.pooled(env, outcome))
            if not plain:
                parts = {Sink.OBSERVATION: outcome.observation, Sink.REWARD: outcome.reward}
                self._check(layer, parts, outcome.rows, True)
            if outermost:
                clock.rollout_step = clock.step
                if not call.rests:
                    self._has_transitions = True
                    self._transitions.stepped(env, convention, call.action, outcome)
        if outermost:
            call.action, call.stepped = None, 0  # `recv` may come again at once.
            if not call.rests or self._attention.tick_is_due():
                self._emit(_TICK)

    def _check(self, layer: Layer, parts: dict[Sink, Any], rows: Any, is_step: bool) -> None:
        if not (call := self._thread.call).is_begun:
            self._values.begin(call.traced and not call.rests, call.warnings_before)
        self._values.check(layer, parts, rows, is_step)
        call.is_begun = not layer.is_outermost

    def _was_reset(self, layer: Layer, start: Start, innermost: bool) -> None:
        if self._thread.call.rests and plainly_finite(start.observation, 0.0):
            return
        with self._quietly():
            self._check(layer, {Sink.OBSERVATION: start.observation}, start.rows, False)
            if innermost and not self._thread.call.rests:
                self._emit(EnvReset(layer.env, start.observation))
            if layer.is_outermost and not self._thread.call.rests:
                self._has_transitions = True
                self._transitions.started(layer.env, start)
