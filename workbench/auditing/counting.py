"""Counts of each thread's actions, kept on the device that draws them."""

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.cuda.launch import Launch
from workbench.cuda.signature import ITEMS, KERNEL_FOLDER, Array, Kernel, Scalar
from workbench.cuda.target import Target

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
    def __init__(self, target: Target, envs: int, agents: int, width: int) -> None:
        self._target = target
        self._counts = torch.zeros(envs, agents, width + 1, dtype=torch.int64, device=target.device)
        self.draws = 0

    def add(self, actions: torch.Tensor) -> None:
        rounds, envs, agents = actions.shape
        sizes = {"rounds": rounds, "threads": envs * agents, "bins": self._counts.shape[-1]}
        Launch(TALLY, self._target, [envs, agents], **sizes)(actions, self._counts)
        self.draws += rounds

    def read(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Counts [envs, agents, K], and draws outside the range [envs, agents]."""
        counts = self._counts.cpu().numpy()
        return counts[..., :-1], counts[..., -1]
