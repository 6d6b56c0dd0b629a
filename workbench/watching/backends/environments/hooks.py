"""Hooks into each environment's `step` and `reset`, and checks what goes in and out for NaN."""

import threading
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.core.common_checks import INF, NAN
from workbench.envs.conventions import Convention, Start, convention_of, recognise
from workbench.watching.arrays import (
    is_numpy,
    is_tensor,
    leaves,
    nonfinite,
    plainly_finite,
    plainly_whole,
    snapshot,
)
from workbench.watching.backends.environments.discovery import Discovery, has_own_subclass
from workbench.watching.backends.environments.episodes import Episodes
from workbench.watching.backends.environments.origins import (
    EnvOrigins,
    LineTracer,
    SpoiledLayer,
    own_method,
)
from workbench.watching.backends.environments.transitions import Transitions
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.events import EnvReset, Tick, TorchLoaded, WindowOpened, on
from workbench.watching.incidents import Incidents, Sink
from workbench.watching.origins import Taint
from workbench.watching.sites import here

if TYPE_CHECKING:
    from workbench.watching.backends.torch.tracing import Tracing

_LINE_EVENTS_PER_WINDOW = 2000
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


class _Call(threading.local):
    """One step of the outermost environment, through all its wrappers."""

    stepped = 0
    """Layers that have returned a step so far."""
    resets = 0
    spoiled_layer: SpoiledLayer | None = None
    placed: Taint | None = None
    """From the innermost batched layer: a normaliser further out spoils every row."""
    traced = False
    warnings_before = 0
    action: Any = None

    def __init__(self) -> None:
        self.layers: list[Any] = []
        """Those that have been called and have not returned, outermost first."""


class EnvHooks:
    """Emits `EnvReset` and `EnvStep`, and finds the layer that returned a non-finite value.

    It hooks every layer, since a wrapper may spoil a value that was sound, or mend a spoiled one.
    """

    def __init__(self, context: Context, incidents: Incidents, warnings: NumpyWarnings) -> None:
        self._patches, self._findings, self._clock = (
            context.patches,
            context.findings,
            context.clock,
        )
        self._emit, self._incidents, self._warnings = context.events.emit, incidents, warnings
        self._guard = context.findings.guard("checking an environment")
        self._torch: Tracing | None = None
        self._lines = LineTracer(context.findings)
        self._episodes = Episodes(context.events)
        self._origins = EnvOrigins(context.clock, self._lines, warnings)
        self._call = _Call()
        self._trace_from = context.options.trace_from
        self._roles: dict[type, _Role] = {}
        self._outermost: set[type] = set()
        self._weighed: set[tuple[type, str]] = set()
        self._conventions: dict[type, Convention] = {}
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
        self._patches.wrap(owner, name, partial(self._around, owner, name))

    def _around(
        self, owner: type, name: str, method: Any, env: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call, steps = self._call, name not in ("reset", "async_reset")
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
        some = False
        with self._guard:
            some = name == "reset" and self._convention(env).resets_some(env, args, kwargs)
            if outermost and name != "recv":  # That one finishes what its `send` began.
                self._begin(steps, owner, env, args, kwargs)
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
                    self._was_reset(method, env, start, True, outermost)
            elif steps:
                if role or self._classify(method, env, result, innermost):
                    call.stepped += 1
                    self._stepped(method, env, result, innermost, outermost)
            else:
                if not any(layer is env for layer in layers):
                    self._episodes.restart(env, some)
                with self._quietly():
                    start = self._convention(env).start(env, result)
                self._was_reset(method, env, start, call.resets == resets, outermost)
                call.resets += 1
        return result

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
                self._patches.unwrap(owner, name)

    def _is_environment(self, env: Any) -> bool:
        return type(env) in self._roles or isinstance(env, self._discovery.bases)

    def _classify(self, method: Any, env: Any, result: Any, innermost: bool) -> bool:
        """At a class's first step. Returns whether it is an environment."""
        with self._quietly():
            convention = recognise(env, result)
        if convention:
            self._conventions[type(env)] = convention
            is_vector = convention.num_envs(env) is not None
            passes_on = not (innermost or is_vector) and own_method(env, method) is None
            self._roles[type(env)] = _Role.WRAPPER if passes_on else _Role.ENVIRONMENT
            return True
        if not self._is_environment(env):
            self._roles[type(env)] = _Role.OTHER
        return False

    def _quietly(self) -> AbstractContextManager[object]:
        """The watcher's own tensor operations stay off the tape."""
        return self._torch.unobserved() if self._torch else _AS_IT_IS

    def _begin(
        self, steps: bool, owner: type, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        call, convention = self._call, self._convention(env)
        with self._quietly() if convention.computes else _AS_IT_IS:
            action = convention.action(env, args, kwargs) if steps else None
        call.spoiled_layer, call.stepped, call.warnings_before = None, 0, self._warnings.count
        call.placed, call.traced = None, False
        self._outermost.add(owner)
        call.action = action if type(action) is int else None
        if steps and (call.action is None or convention.is_pool):
            with _AS_IT_IS if is_numpy(action) else self._quietly():
                call.action = snapshot(action)
                suspect = not plainly_whole(action) and self._is_environment(env)
                kind = nonfinite(action) if suspect else None
                if convention.is_pool:
                    rows = convention.addressed(env, args, kwargs)
                    self._transitions.sent(env, call.action, rows)
                    call.action = None
            if kind:
                with self._quietly():  # Explaining even a NumPy action may compute with tensors.
                    taint = self._torch and self._torch.taint_of(action, kind)
                    taint = taint or Taint(self._origins.action(action, kind))
                    self._incidents.reached(Sink.ACTION, here(), kind, taint)
        everything = self._trace_from is not None and self._clock.step >= self._trace_from
        call.traced = (everything or self._lines.events_left > 0) and self._lines.start()

    def _stepped(
        self, method: Any, env: Any, result: Any, innermost: bool, outermost: bool
    ) -> None:
        convention, clock = self._convention(env), self._clock
        with self._quietly() if convention.computes else _AS_IT_IS:
            outcome = convention.outcome(env, result)
        clock.env_steps += outermost
        plain = plainly_finite(outcome.observation, outcome.reward)
        with _AS_IT_IS if plain and not is_tensor(self._call.action) else self._quietly():
            if innermost:
                self._episodes.add(env, convention.pooled(env, outcome))
            if not plain:
                parts = {Sink.OBSERVATION: outcome.observation, Sink.REWARD: outcome.reward}
                self._check(method, env, parts, outcome.rows, True, outermost)
            if outermost:
                clock.rollout_step = clock.step
                self._transitions.stepped(env, convention, self._call.action, outcome)
        if outermost:
            self._call.action, self._call.stepped = None, 0  # `recv` may come again at once.
            self._emit(_TICK)

    def _was_reset(
        self, method: Any, env: Any, start: Start, innermost: bool, outermost: bool
    ) -> None:
        with self._quietly():
            parts = {Sink.OBSERVATION: start.observation}
            self._check(method, env, parts, start.rows, False, outermost)
            if innermost:
                self._emit(EnvReset(env, start.observation))
            if outermost:
                self._transitions.started(env, start)

    def _check(
        self, method: Any, env: Any, parts: dict[Sink, Any], rows: Any, steps: bool, outermost: bool
    ) -> None:
        call = self._call
        # On a GPU each look is a wait, so tensors are looked at once; the tape has the rest.
        if not outermost and getattr(parts[Sink.OBSERVATION], "is_cuda", False):
            return
        for part, value in parts.items():
            kind = nonfinite(value)
            if kind is None:
                continue
            name, array = next(
                leaf for leaf in leaves(value, part.value) if nonfinite(leaf[1]) == kind
            )
            if call.spoiled_layer is None:
                warned = self._warnings.count > call.warnings_before
                call.spoiled_layer = self._origins.layer(env, method, kind, call.traced, warned)
            traced = self._torch.taint_of(array, kind) if self._torch and is_tensor(array) else None
            batched = self._convention(env).has_rows(env, array, parts.get(Sink.REWARD))
            taint = call.placed or self._origins.taint(
                call.spoiled_layer, traced, name, array, batched, rows, steps, outermost
            )
            call.placed = taint if batched else None
            self._incidents.outside_torch = taint.origin
            if outermost and self._is_environment(env):
                self._findings.checked |= {NAN.code, INF.code}
                if self._torch:
                    self._torch.mark(value, taint)
                self._incidents.reached(part, here(), kind, taint)
            return
