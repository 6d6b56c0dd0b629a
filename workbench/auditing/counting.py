"""Counts and sums of each thread's actions, kept on the device that draws them."""

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.statistics.sequential import ALPHA
from workbench.auditing.statistics.streams import LAGS, Streams, scores
from workbench.cuda.backend import Backend
from workbench.cuda.launch import Launch
from workbench.cuda.signature import ITEMS, KERNEL_FOLDER, Array, Kernel, Scalar

TALLY = Kernel(
    KERNEL_FOLDER / "tally.cu",
    "tally",
    (
        Scalar("rounds", torch.int64),
        Scalar("threads", torch.int64),
        Scalar("bins", torch.int32),
        Array("actions", torch.int32, ("rounds", ITEMS)),
        Array("counts", torch.int64, (ITEMS, "bins"), writes=True),
    ),
    work_per_item=16,
)


class ActionCounts:
    """How often each thread has drawn each action, counted by a kernel."""

    def __init__(self, backend: Backend, envs: int, agents: int, width: int) -> None:
        self._backend = backend
        self._counts = torch.zeros(
            envs, agents, width + 1, dtype=torch.int64, device=backend.device
        )
        self.draws = 0

    def add(self, actions: torch.Tensor) -> None:
        rounds, envs, agents = actions.shape
        sizes = {"rounds": rounds, "threads": envs * agents, "bins": self._counts.shape[-1]}
        Launch(TALLY, self._backend, [envs, agents], **sizes)(actions, self._counts)
        self.draws += rounds

    def read(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Counts [envs, agents, K], and draws outside the range [envs, agents]."""
        counts = self._counts.cpu().numpy()
        return counts[..., :-1], counts[..., -1]


class StreamSums:
    """The running sums from which `Streams` judges pairs of threads and lags."""

    def __init__(self, backend: Backend, envs: int, agents: int, width: int) -> None:
        threads = envs * agents
        self._counts = ActionCounts(backend, envs, agents, width)
        # Whole numbers keep the sums exact, so identical threads are told from similar ones.
        self._offset = width - 1
        self._unit = float(scores(width)[-1]) / (width - 1)
        self._pairs = torch.zeros(threads, threads, dtype=torch.float64, device=backend.device)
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
