"""Tells whether a weight has moved by more than rounding, from a sample of it."""

import torch

from workbench.watching.tracing.measure import values_of

_SAMPLE = 4096


class Probe:
    def __init__(self, weight: torch.Tensor) -> None:
        self.weight, self._moved = weight, False
        self._start = self._sample().clone()

    def _sample(self) -> torch.Tensor:
        values = values_of(self.weight)
        assert values is not None
        return values.detach().flatten()[:: max(1, values.numel() // _SAMPLE)].float().cpu()

    def moved(self, steps: int) -> bool:
        # Averaging a weight with itself can shift it by a rounding error each time.
        drift = min(1.2e-7 * steps, 1e-3) * self._start.norm()
        self._moved = self._moved or not (self._sample() - self._start).norm() <= drift
        return self._moved
