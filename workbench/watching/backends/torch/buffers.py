"""Hooks into the rollout buffers of Stable-Baselines3 and rsl_rl."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.context import Context
from workbench.watching.events import BufferFilled
from workbench.watching.sites import here, site_at


def _of_sb3(buffer: Any, last_values: Any, dones: Any) -> dict[str, Any]:
    return {**vars(buffer), "last_values": last_values, "dones": dones}


def _of_rsl_rl(algorithm: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {**vars(algorithm.storage), "gamma": algorithm.gamma, "lam": algorithm.lam}


# Module, class, the method that fills the buffer, and how to read it afterwards.
_LIBRARIES: tuple[tuple[str, str, str, Callable[..., dict[str, Any]]], ...] = (
    ("stable_baselines3.common.buffers", "RolloutBuffer", "compute_returns_and_advantage", _of_sb3),
    ("rsl_rl.algorithms.ppo", "PPO", "compute_returns", _of_rsl_rl),
)


class BufferHooks:
    """Emits `BufferFilled` each time that one of those libraries has computed its advantages."""

    def __init__(self, context: Context) -> None:
        self._patches, self._emit = context.patches, context.events.emit
        self._guard = context.findings.guard("reading a rollout buffer")
        self._inside = False
        for module, owner, method, read in _LIBRARIES:
            self._patches.when_imported(module, partial(self._on_library, owner, method, read))

    def _on_library(self, owner: str, method: str, read: Any, module: ModuleType) -> None:
        def made(original: Callable[..., None], new: Any, /, *args: Any, **kwargs: Any) -> None:
            original(new, *args, **kwargs)
            with self._guard:  # A subclass may have a formula of its own.
                definer = next(kind for kind in type(new).__mro__ if method in vars(kind))
                self._patches.wrap(definer, method, partial(self._filled, read))

        self._patches.wrap(getattr(module, owner), "__init__", made)
        self._patches.wrap(getattr(module, owner), method, partial(self._filled, read))

    def _filled(self, read: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        outermost, self._inside = not self._inside, True
        try:
            result = original(*args, **kwargs)
        finally:
            self._inside = not outermost
        if outermost:
            with self._guard, unobserved():
                site = site_at(original.__code__.co_filename, original.__code__.co_firstlineno)
                self._emit(BufferFilled(read(*args, **kwargs), site if site.own else here()))
        return result
