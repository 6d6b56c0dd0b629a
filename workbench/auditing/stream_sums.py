"""The sums that the stream checks need, kept on the device that draws."""

import torch

from workbench.auditing.counting import ActionCounts
from workbench.auditing.statistics.sequential import ALPHA
from workbench.auditing.statistics.streams import LAGS, Streams, scores
from workbench.cuda.target import Target


class StreamSums:
    def __init__(self, target: Target, envs: int, agents: int, width: int) -> None:
        threads = envs * agents
        self._counts = ActionCounts(target, envs, agents, width)
        # Whole numbers keep the sums exact, so identical threads are told from similar ones.
        self._offset = width - 1
        self._unit = float(scores(width)[-1]) / (width - 1)
        self._pairs = torch.zeros(threads, threads, dtype=torch.float64, device=target.device)
        self._lags = self._pairs.new_zeros(LAGS, threads)
        self._recent = self._pairs.new_zeros(LAGS, threads)

    def add(self, actions: torch.Tensor) -> None:
        self._counts.add(actions)
        centred = (2 * actions.flatten(1).clamp(0, self._offset) - self._offset).double()
        self._pairs.addmm_(centred.T, centred)
        history = torch.cat([self._recent, centred])
        for lag in range(1, LAGS + 1):
            self._lags[lag - 1] += (centred * history[LAGS - lag : -lag]).sum(0)
        self._recent = history[-LAGS:].clone()

    def read(self, alpha: float = ALPHA) -> Streams:
        pairs, lags = ((sums * self._unit**2).cpu().numpy() for sums in (self._pairs, self._lags))
        return Streams(*self._counts.read(), pairs, lags, self._counts.draws, alpha)
