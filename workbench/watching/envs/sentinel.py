"""Checks actions, observations and rewards at each step, and finds the layer that spoiled them."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from workbench.watching.arrays import is_array, is_tensor, leaves, nonfinite
from workbench.watching.births import Kind, Trail
from workbench.watching.envs.blame import EnvBlame, Spoilt
from workbench.watching.envs.discovery import Discovery
from workbench.watching.envs.episodes import Episodes
from workbench.watching.envs.lines import LineTracer
from workbench.watching.incidents import Incidents
from workbench.watching.ledger import Ledger
from workbench.watching.metrics import Metrics
from workbench.watching.numpy_warnings import NumpyWarnings
from workbench.watching.patches import Patches
from workbench.watching.rules.growth import Growth
from workbench.watching.rules.saturation import Saturation
from workbench.watching.sites import here


class Torch(Protocol):
    """What this needs from the tracer, once the script has imported torch."""

    def unobserved(self) -> AbstractContextManager[object]: ...
    def trail_of(self, value: Any, kind: Kind) -> Trail | None: ...
    def mark(self, value: Any, trail: Trail) -> None: ...
    def on_env_step(self) -> None: ...
    def traces_everything(self) -> bool: ...


class _Call(threading.local):
    """One step of the outermost environment, through all its wrappers."""

    depth = 0
    stepped = 0
    """Layers that have returned a step so far."""
    spoilt: Spoilt | None = None
    traced = False
    warnings_before = 0


class EnvSentinel:
    def __init__(
        self,
        patches: Patches,
        ledger: Ledger,
        incidents: Incidents,
        metrics: Metrics,
        warnings: NumpyWarnings,
        growth: Growth,
    ) -> None:
        self._patches, self._ledger, self._incidents = patches, ledger, incidents
        self._warnings, self._growth = warnings, growth
        self._guard = ledger.guard("checking an environment")
        self.torch: Torch | None = None
        self.on_step: Callable[[], None] = lambda: None
        self.lines = LineTracer(ledger)
        self.episodes = Episodes(metrics)
        self.saturation = Saturation(ledger)
        self._blame = EnvBlame(ledger, self.lines, warnings)
        self._call = _Call()
        self._environments: set[type] = set()
        self._strangers: set[type] = set()
        self.discovery = Discovery(patches, ledger, self._adopt)

    def _adopt(self, owner: type, name: str) -> None:
        self._patches.wrap(owner, name, partial(self._around, name != "reset"))

    def _around(
        self, steps: bool, original: Callable[..., Any], env: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = self._call
        if type(env) in self._strangers:
            return original(env, *args, **kwargs)
        outermost = call.depth == 0
        if outermost:
            with self._guard:
                self._begin(steps, env, args[0] if args else next(iter(kwargs.values()), None))
        stepped = call.stepped
        call.depth += 1
        try:
            result = original(env, *args, **kwargs)
        finally:
            call.depth -= 1
            if outermost and call.traced:
                self.lines.stop()
        with self._guard:
            self._returned(steps, original, env, result, call.stepped == stepped, outermost)
        return result

    def _is_environment(self, env: Any) -> bool:
        return type(env) in self._environments or isinstance(env, self.discovery.bases)

    def _quietly(self, value: Any) -> AbstractContextManager[object]:
        """The watcher's own tensor operations stay off the tape."""
        plain = type(value).__module__ in ("numpy", "builtins") and type(value) is not dict
        return nullcontext() if plain or not self.torch else self.torch.unobserved()

    def _begin(self, steps: bool, env: Any, action: Any) -> None:
        call = self._call
        call.spoilt, call.stepped, call.warnings_before = None, 0, self._warnings.count
        call.traced = False
        if steps and self._is_environment(env):
            with self._quietly(action):
                if kind := nonfinite(action):
                    trail = self.torch and self.torch.trail_of(action, kind)
                    trail = trail or Trail(self._blame.action(action, kind))
                    self._incidents.reached("the action", here(), kind, trail)
                else:
                    self.saturation.see(env, action)
        call.traced = self.lines.start(bool(self.torch and self.torch.traces_everything()))

    def _returned(
        self, steps: bool, method: Any, env: Any, result: Any, innermost: bool, outermost: bool
    ) -> None:
        call = self._call
        if steps and type(env) not in self._environments:
            if _is_transition(result):
                self._environments.add(type(env))
            elif self._is_environment(env):
                return
            else:  # An agent, a scheduler or a trainer that also has `step` and `reset`.
                self._strangers.add(type(env))
                return
        if steps:
            call.stepped += 1
            parts = {"observation": result[0], "reward": result[1]}
        else:
            self.episodes.restart(env)
            paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
            parts = {"observation": result[0] if paired else result}
        with self._quietly(parts["observation"]):
            if steps and innermost:
                self.episodes.add(env, result)
            if steps and outermost:
                self._ledger.env_steps += 1
                self._growth.see_environment(parts)
            # On a GPU each look is a wait, so tensors are looked at once; the tape has the rest.
            if outermost or not (is_tensor(parts["observation"]) and parts["observation"].is_cuda):
                self._check(method, env, parts, steps, outermost)
        if steps and outermost:
            if self.torch:
                self.torch.on_env_step()
            self.on_step()

    def _check(
        self, method: Any, env: Any, parts: dict[str, Any], steps: bool, outermost: bool
    ) -> None:
        call = self._call
        for part, value in parts.items():
            kind = nonfinite(value)
            if kind is None:
                continue
            name, array = next(leaf for leaf in leaves(value, part) if nonfinite(leaf[1]) == kind)
            if call.spoilt is None:
                warned = self._warnings.count > call.warnings_before
                call.spoilt = self._blame.layer(env, method, kind, call.traced, warned)
            traced = self.torch.trail_of(array, kind) if self.torch and is_tensor(array) else None
            batched = hasattr(env, "num_envs") or getattr(parts.get("reward"), "ndim", 0) > 0
            trail = self._blame.trail(call.spoilt, traced, name, array, batched, steps, outermost)
            self._incidents.outside_torch = trail.birth
            if outermost and self._is_environment(env):
                self._ledger.checked |= {"value.nan", "value.inf"}
                if self.torch:
                    self.torch.mark(value, trail)
                self._incidents.reached(f"the {part}", here(), kind, trail)
            return


def _is_transition(result: Any) -> bool:
    """An observation, a reward, and then flags: not a trainer's losses."""
    if not (isinstance(result, tuple) and 3 <= len(result) <= 5):
        return False
    observation, reward, ended = result[:3]
    dtype = str(getattr(ended, "dtype", ""))
    flags = isinstance(ended, bool | Mapping) or "bool" in dtype or "int" in dtype
    if not flags and is_array(ended) and ended.ndim:
        flags = bool(((ended == 0) | (ended == 1)).all())
    rewards = hasattr(reward, "__float__") or isinstance(reward, Mapping | list)
    return flags and rewards and observation is not None
