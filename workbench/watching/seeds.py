"""Records the seeds that a script left to chance, so that a replay can start from them."""

import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.watching.context import Context

MAX_ENTROPY_DRAWS = 10_000


class Seeds:
    """Records the generators' first states or, in a replay, restores them.

    Recording only reads the generators. A script's own seeding comes later, and wins.
    """

    def __init__(self, context: Context) -> None:
        patches, replayed = context.patches, context.options.seeds
        self._patches, self._replayed = patches, replayed
        self._guard = context.findings.guard("recording seeds")
        self._recorded: dict[str, Any] = {"python": random.getstate(), "numpy_entropy": []}
        if replayed:
            version, state, spare = replayed["python"]
            random.setstate((version, tuple(state), spare))
        patches.when_imported("numpy.random", self._on_numpy)
        patches.when_imported("torch", self._on_torch)

    def recorded(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")
        if "torch" in self._recorded and torch and torch.cuda.is_initialized():
            self._recorded["torch_cuda"] = torch.cuda.initial_seed()
        return self._recorded

    def _on_numpy(self, module: ModuleType) -> None:
        with self._guard:
            self._recorded["numpy"] = module.get_state()
            if self._replayed and "numpy" in self._replayed:
                module.set_state(tuple(self._replayed["numpy"]))
            # Where `default_rng()`, and so an unseeded Gymnasium environment, gets its seed.
            self._patches.wrap(module.bit_generator, "randbits", self._entropy)

    def _entropy(self, original: Callable[[int], int], bits: int) -> int:
        drawn = self._recorded["numpy_entropy"]
        earlier = (self._replayed or {}).get("numpy_entropy", [])
        value = int(earlier[len(drawn)], 16) if len(drawn) < len(earlier) else original(bits)
        if len(drawn) < MAX_ENTROPY_DRAWS:
            drawn.append(f"{value:x}")
        return value

    def _on_torch(self, torch: ModuleType) -> None:
        with self._guard:
            self._recorded["torch"] = torch.initial_seed()
            if self._replayed and "torch" in self._replayed:
                torch.default_generator.manual_seed(self._replayed["torch"])
            if self._replayed and "torch_cuda" in self._replayed:
                torch.cuda.manual_seed_all(self._replayed["torch_cuda"])
