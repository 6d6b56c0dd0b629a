"""Checks actions, observations and rewards at each step, and finds the layer that spoiled them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import Any, Protocol

from workbench.watching.arrays import is_tensor, leaves, nonfinite, plainly_finite, plainly_whole
from workbench.watching.origins import Kind, Taint
from workbench.watching.backends.environments.origins import EnvBlame, SpoiledLayer, own_method
from workbench.watching.backends.environments.discovery import Discovery, has_own_subclass, is_transition
from workbench.watching.backends.environments.episodes import KEPT_ENDS, Episodes
from workbench.watching.backends.environments.origins import LineTracer
from workbench.watching.incidents import Incidents
from workbench.watching.findings import Findings
from workbench.watching.curves import Curves
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.patches import Patches
from workbench.watching.rules.growth import Growth
from workbench.watching.rules.saturation import Saturation
from workbench.watching.sites import here


class _Role(Enum):
    ENVIRONMENT = 1
    RELAY = 2
    """A wrapper with none of the user's code in it."""
    STRANGER = 3
    """An agent, a scheduler or a trainer that also has `step` and `reset`."""


class Torch(Protocol):
    """What this needs from the tracer, once the script has imported torch."""

    def blind(self) -> bool: ...
    def unobserved(self) -> AbstractContextManager[object]: ...
    def taint_of(self, value: Any, kind: Kind) -> Taint | None: ...
    def mark(self, value: Any, taint: Taint) -> None: ...


class _Call(threading.local):
    """One step of the outermost environment, through all its wrappers."""

    stepped = 0
    """Layers that have returned a step so far."""
    resets = 0
    spoiled_layer: SpoiledLayer | None = None
    placed: Taint | None = None
    """From the innermost layer with copies: a normaliser further out spoils them all."""
    traced = False
    warnings_before = 0

    def __init__(self) -> None:
        self.layers: list[Any] = []
        """Those that have been called and have not returned, outermost first."""


class EnvHooks:
    def __init__(
        self,
        patches: Patches,
        findings: Findings,
        incidents: Incidents,
        metrics: Curves,
        warnings: NumpyWarnings,
        growth: Growth,
        trace_from: int | None,
    ) -> None:
        self._patches, self._findings, self._incidents = patches, findings, incidents
        self._warnings, self._growth = warnings, growth
        self._guard = findings.guard("checking an environment")
        self.torch: Torch | None = None
        self.on_step: Callable[[], None] = lambda: None
        self.on_reset: Callable[[Any, Any], None] = lambda env, observation: None
        """Told of the innermost environments."""
        self.lines = LineTracer(findings)
        self.episodes = Episodes(metrics)
        self.saturation = Saturation(findings)
        self._blame = EnvBlame(findings, self.lines, warnings)
        self._call = _Call()
        self._trace_from = trace_from
        self._roles: dict[type, _Role] = {}
        self._outermost: set[type] = set()
        self._weighed: set[tuple[type, str]] = set()
        self.discovery = Discovery(patches, findings, self._adopt)

    def _adopt(self, owner: type, name: str) -> None:
        self._patches.wrap(owner, name, partial(self._around, owner, name))

    def _around(
        self, owner: type, name: str, method: Any, env: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call, steps = self._call, name != "reset"
        role, layers = self._roles.get(type(env)), call.layers
        outermost = not layers
        if role is _Role.STRANGER or (outermost and self.torch and self.torch.blind()):
            return method(env, *args, **kwargs)
        if name == "step_wait" and not outermost and env is layers[0]:  # the rest of its `step`
            return method(env, *args, **kwargs)
        if role is _Role.RELAY and not (outermost or call.traced):
            with self._guard:
                self._stand_back(owner, name)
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
                self.lines.stop()
        with self._guard:
            innermost = call.stepped == stepped
            if steps and (role or self._meet(method, env, result, innermost)):
                call.stepped += 1
                self._stepped(method, env, result, innermost, outermost)
            elif not steps:
                if not any(layer is env for layer in layers):
                    self.episodes.restart(env, _resets_some(args, kwargs))
                self._was_reset(method, env, result, call.resets == resets, outermost)
                call.resets += 1
        return result

    def _stand_back(self, owner: type, name: str) -> None:
        """A library's own wrappers are many and seldom at fault, so after the opening the hooks
        come off them, unless the user's subclasses rely on those or a trace is yet to come.
        """
        if (owner, name) not in self._weighed:
            self._weighed.add((owner, name))
            needed = owner in self._outermost or has_own_subclass(owner)
            if self._trace_from is None and not needed:
                self._patches.unwrap(owner, name)

    def _is_environment(self, env: Any) -> bool:
        return type(env) in self._roles or isinstance(env, self.discovery.bases)

    def _meet(self, method: Any, env: Any, result: Any, innermost: bool) -> bool:
        """At a class's first step. Returns whether it is an environment."""
        if is_transition(result):
            relays = not (innermost or hasattr(env, "num_envs")) and own_method(env, method) is None
            self._roles[type(env)] = _Role.RELAY if relays else _Role.ENVIRONMENT
            return True
        if not self._is_environment(env):
            self._roles[type(env)] = _Role.STRANGER
        return False

    def _quietly(self) -> AbstractContextManager[object]:
        """The watcher's own tensor operations stay off the tape."""
        return self.torch.unobserved() if self.torch else nullcontext()

    def _begin(self, steps: bool, owner: type, env: Any, action: Any) -> None:
        call = self._call
        call.spoiled_layer, call.stepped, call.warnings_before = None, 0, self._warnings.count
        call.placed, call.traced = None, False
        self._outermost.add(owner)
        if steps and not plainly_whole(action) and self._is_environment(env):
            with self._quietly():
                if kind := nonfinite(action):
                    taint = self.torch and self.torch.taint_of(action, kind)
                    taint = taint or Taint(self._blame.action(action, kind))
                    self._incidents.reached("the action", here(), kind, taint)
                else:
                    self.saturation.see(env, action)
        everything = self._trace_from is not None and self._clock.step >= self._trace_from
        call.traced = (everything or self.lines.events_left > 0) and self.lines.start()

    def _stepped(
        self, method: Any, env: Any, result: Any, innermost: bool, outermost: bool
    ) -> None:
        observation, reward = result[0], result[1]
        self._clock.env_steps += outermost
        count = self._clock.env_steps
        measures = outermost and count % (4 if count < 1000 else 64) == 1
        if not measures and plainly_finite(observation, reward):
            if innermost:
                self.episodes.add(env, result)
        else:
            parts = {"observation": observation, "reward": reward}
            with self._quietly():
                if innermost:
                    self.episodes.add(env, result)
                if measures:
                    self._growth.see_environment(parts)
                self._check(method, env, parts, True, outermost)
        if outermost:
            if count <= KEPT_ENDS:
                self.episodes.keep_ends(result)
            self.on_step()

    def _was_reset(
        self, method: Any, env: Any, result: Any, innermost: bool, outermost: bool
    ) -> None:
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        observation = result[0] if paired else result
        with self._quietly():
            self._check(method, env, {"observation": observation}, False, outermost)
            if innermost:
                self.on_reset(env, observation)

    def _check(
        self, method: Any, env: Any, parts: dict[str, Any], steps: bool, outermost: bool
    ) -> None:
        call = self._call
        # On a GPU each look is a wait, so tensors are looked at once; the tape has the rest.
        if not outermost and getattr(parts["observation"], "is_cuda", False):
            return
        for part, value in parts.items():
            kind = nonfinite(value)
            if kind is None:
                continue
            name, array = next(leaf for leaf in leaves(value, part) if nonfinite(leaf[1]) == kind)
            if call.spoiled_layer is None:
                warned = self._warnings.count > call.warnings_before
                call.spoiled_layer = self._blame.layer(env, method, kind, call.traced, warned)
            traced = self.torch.taint_of(array, kind) if self.torch and is_tensor(array) else None
            batched = hasattr(env, "num_envs") or getattr(parts.get("reward"), "ndim", 0) > 0
            batched |= (
                not (steps or hasattr(env, "observation_space")) and getattr(array, "ndim", 0) > 1
            )
            taint = call.placed or self._blame.taint(
                call.spoiled_layer, traced, name, array, batched, steps, outermost
            )
            call.placed = taint if batched else None
            self._incidents.outside_torch = taint.origin
            if outermost and self._is_environment(env):
                self._findings.checked |= {"value.nan", "value.inf"}
                if self.torch:
                    self.torch.mark(value, taint)
                self._incidents.reached(f"the {part}", here(), kind, taint)
            return


def _resets_some(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a vector is told which copies to reset. Gymnasium empties `options`."""
    return bool(args or kwargs.keys() - {"seed", "options"}) or kwargs.get("options") is not None
