"""Hooks into each environment's `step` and `reset`, and checks what goes in and out for NaN."""

import inspect
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.core.common_checks import INF, NAN
from workbench.watching.arrays import (
    is_numpy,
    is_tensor,
    leaves,
    nonfinite,
    plainly_finite,
    plainly_whole,
    share_memory,
    snapshot,
)
from workbench.watching.backends.environments.discovery import (
    Discovery,
    has_own_subclass,
    is_transition,
)
from workbench.watching.backends.environments.episodes import Episodes
from workbench.watching.backends.environments.origins import (
    EnvOrigins,
    LineTracer,
    SpoiledLayer,
    own_method,
)
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.events import EnvReset, EnvStep, Tick, TorchLoaded, WindowOpened, on
from workbench.watching.incidents import Incidents, Sink
from workbench.watching.origins import Taint
from workbench.watching.sites import here

if TYPE_CHECKING:
    from workbench.watching.backends.torch.tracing import Tracing

_LINE_EVENTS_PER_WINDOW = 2000
_TICK = Tick(trains=False)
_AS_IT_IS = nullcontext()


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
        self._observations: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}
        """By the id of an outermost environment, while that lives: its latest one, and a copy."""
        self._patches.later(self._observations.clear)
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
        call, steps = self._call, name != "reset"
        role, layers = self._roles.get(type(env)), call.layers
        outermost = not layers
        if role is _Role.OTHER or (outermost and self._torch and self._torch.blind()):
            return method(env, *args, **kwargs)
        if name == "step_wait" and not outermost and env is layers[0]:  # the rest of its `step`
            return method(env, *args, **kwargs)
        if role is _Role.WRAPPER and not (outermost or call.traced):
            with self._guard:
                self._unhook(owner, name)
            return method(env, *args, **kwargs)
        if outermost:
            with self._guard:
                self._begin(
                    steps, owner, env, args[0] if args else next(iter(kwargs.values()), None)
                )
        stepped, resets = call.stepped, call.resets
        layers.append(env)
        try:
            result = method(env, *args, **kwargs)
        finally:
            layers.pop()
            if outermost and call.traced:
                self._lines.stop()
        with self._guard:
            innermost = call.stepped == stepped
            if steps and (role or self._classify(method, env, result, innermost)):
                call.stepped += 1
                self._stepped(method, env, result, innermost, outermost)
            elif not steps:
                if not any(layer is env for layer in layers):
                    self._episodes.restart(env, _resets_some(args, kwargs))
                self._was_reset(method, env, result, call.resets == resets, outermost)
                call.resets += 1
        return result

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
        if is_transition(result):
            passes_on = not (innermost or _is_vector(env)) and own_method(env, method) is None
            self._roles[type(env)] = _Role.WRAPPER if passes_on else _Role.ENVIRONMENT
            return True
        if not self._is_environment(env):
            self._roles[type(env)] = _Role.OTHER
        return False

    def _quietly(self) -> AbstractContextManager[object]:
        """The watcher's own tensor operations stay off the tape."""
        return self._torch.unobserved() if self._torch else _AS_IT_IS

    def _begin(self, steps: bool, owner: type, env: Any, action: Any) -> None:
        call = self._call
        call.spoiled_layer, call.stepped, call.warnings_before = None, 0, self._warnings.count
        call.placed, call.traced = None, False
        self._outermost.add(owner)
        call.action = action if type(action) is int else None
        if steps and call.action is None:
            with _AS_IT_IS if is_numpy(action) else self._quietly():
                call.action = snapshot(action)
                suspect = not plainly_whole(action) and self._is_environment(env)
                kind = nonfinite(action) if suspect else None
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
        observation, reward, clock = result[0], result[1], self._clock
        clock.env_steps += outermost
        plain = plainly_finite(observation, reward)
        with _AS_IT_IS if plain and not is_tensor(self._call.action) else self._quietly():
            if innermost:
                self._episodes.add(env, result)
            if not plain:
                parts = {Sink.OBSERVATION: observation, Sink.REWARD: reward}
                self._check(method, env, parts, True, outermost)
            if outermost:
                clock.rollout_step = clock.step
                before, after, overwrote = self._swap_observation(env, observation)
                flags = result[2], result[3] if len(result) == 5 else None
                info, action = result[-1] if len(result) > 3 else None, self._call.action
                self._emit(EnvStep(env, before, action, reward, after, *flags, info, overwrote))
        if outermost:
            self._emit(_TICK)

    def _swap_observation(self, env: Any, observation: Any) -> tuple[Any, Any, bool]:
        """Returns copies of the one before and of the new one, and whether they shared memory."""
        key, copy = id(env), snapshot(observation)
        reference, before, original = self._observations.get(key, (None, None, None))
        if reference is None:
            if not type(env).__weakrefoffset__:  # Its copy could never be freed.
                return None, copy, False
            reference = weakref.ref(env, lambda _: self._observations.pop(key, None))
        self._observations[key] = reference, copy, observation
        return before, copy, share_memory(original, observation)

    def _was_reset(
        self, method: Any, env: Any, result: Any, innermost: bool, outermost: bool
    ) -> None:
        paired = isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])
        observation = result[0] if paired else result
        with self._quietly():
            self._check(method, env, {Sink.OBSERVATION: observation}, False, outermost)
            if innermost:
                self._emit(EnvReset(env, observation))
            if outermost:
                self._swap_observation(env, observation)

    def _check(
        self, method: Any, env: Any, parts: dict[Sink, Any], steps: bool, outermost: bool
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
            batched = _is_vector(env) or getattr(parts.get(Sink.REWARD), "ndim", 0) > 0
            batched |= (
                not (steps or hasattr(env, "observation_space")) and getattr(array, "ndim", 0) > 1
            )
            taint = call.placed or self._origins.taint(
                call.spoiled_layer, traced, name, array, batched, steps, outermost
            )
            call.placed = taint if batched else None
            self._incidents.outside_torch = taint.origin
            if outermost and self._is_environment(env):
                self._findings.checked |= {NAN.code, INF.code}
                if self._torch:
                    self._torch.mark(value, taint)
                self._incidents.reached(part, here(), kind, taint)
            return


def _is_vector(env: Any) -> bool:
    """Not `hasattr`, at which Gymnasium 0.29's wrappers print a warning."""
    return inspect.getattr_static(env, "num_envs", None) is not None


def _resets_some(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a vector is told which environments to reset. Gymnasium empties `options`."""
    return bool(args or kwargs.keys() - {"seed", "options"}) or kwargs.get("options") is not None


def _is_info(value: Any) -> bool:
    """A dictionary, or one for each environment."""
    is_each = isinstance(value, list | tuple) or (is_numpy(value) and value.dtype == object)
    return isinstance(value, dict) or (
        is_each and bool(getattr(value, "ndim", 1) and len(value)) and isinstance(value[0], dict)
    )
