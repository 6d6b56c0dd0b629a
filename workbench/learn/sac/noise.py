"""SAC's randomness: Philox streams, so the same on every device, and saved as two integers."""

import torch
from torch import Tensor

from workbench.cuda.backend import Backend
from workbench.cuda.devices import RANDOM_WORDS
from workbench.cuda.launch import Control, Launch, LaunchCache
from workbench.samplers.gaussian import gaussian_kernel

EXPLORING, UPDATING, WARMING_UP, PROBING = 21, 22, 23, 24
"""Philox purposes."""

_PLAIN = {"low": -1.0, "high": 1.0, "keep": 0.0, "log_root_dt": 0.0}


class Noise:
    """One random stream, of normal numbers or of indices."""

    def __init__(self, backend: Backend, seed: int, purpose: int) -> None:
        self._backend, self._control = backend, Control(backend, seed, purpose)
        self._normal, self._words = LaunchCache(), LaunchCache()

    def mark_unseeded(self) -> None:
        """Records that the system chose the seed, so that a worker process takes a new one."""
        self._control.seed.unseeded = True

    def normal(self, shape: torch.Size) -> Tensor:
        if shape not in self._normal:
            zeros, unused = self._new(shape), self._new(shape)
            fixed = {"mean": zeros, "log_std": zeros, "log_probs": unused, **_PLAIN}
            kernel = gaussian_kernel(None, False)
            self._normal.clear()
            self._normal[shape] = Launch(kernel, self._backend, shape, self._control, **fixed)
        draws = self._new(shape)
        self._normal[shape](draws)
        return draws

    def below(self, limit: int, count: int) -> Tensor:
        """Whole numbers from 0 to limit − 1, for a limit under 2³¹."""
        words = torch.empty(count, dtype=torch.int32, device=self._backend.device)
        if count not in self._words:
            self._words[count] = Launch(RANDOM_WORDS, self._backend, [count], self._control)
        self._words[count](words)
        return ((words.long() & 0xFFFFFFFF) * limit) >> 32

    def state_dict(self) -> dict[str, int]:
        return self._control.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._control.load_state_dict(state)

    def _new(self, shape: torch.Size) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._backend.device)
