"""What the Sampler and Randomness jobs share: drawing at a pace that the eye can follow."""

import time
from abc import abstractmethod

import numpy as np
import torch

from workbench.auditing.snapshots import PooledMap
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects import Subject
from workbench.core.findings import Finding, Report
from workbench.core.job import Job
from workbench.core.snapshots import Array, counted
from workbench.cuda.devices import Choice
from workbench.samplers.calling import MisbehavedError
from workbench.samplers.settings import DrawSettings

SLICE_SECONDS = 0.03
MAX_SLICE_DRAWS = 2**21
SLICE_BYTES = 48 * MAX_SLICE_DRAWS


class DrawingJob(Job):
    period = 0.2

    def __init__(
        self, settings: DrawSettings, choice: Choice, subject: Subject, probs: Floats
    ) -> None:
        self.settings = settings
        self.target, self.why_not_gpu = choice
        self.shape = (probs.shape[0], probs.shape[1], probs.shape[2])
        self.draws = 0
        self.subject, self._draw = subject, subject.bind(probs)
        self._affordable_rounds = 1
        self._findings: list[Finding] = []

    @abstractmethod
    def count(self, actions: torch.Tensor) -> list[Finding]:
        """Takes in [rounds, envs, agents], and returns the findings so far."""

    def advance(self) -> None:
        envs, agents, _ = self.shape
        # One draw, then half as many again each time: chance is seen to even out.
        most = min(self._affordable_rounds, MAX_SLICE_DRAWS // (envs * agents))
        rounds = max(1, min(self.draws // 2, int(most * self.share)))
        start = time.perf_counter()
        try:
            actions = self._draw(rounds)
        except MisbehavedError as error:
            self._findings, self.finished = [error.finding], True
            return
        self._affordable_rounds = int(rounds * SLICE_SECONDS / (time.perf_counter() - start))
        self.draws += rounds
        # A sequential test rejects for good: its alarm is not taken back.
        self._findings = list(map(self.subject.explain, self.count(actions))) or self._findings

    def close(self) -> None:
        self.subject.close()

    @property
    def effort(self) -> str:
        threads = self.shape[0] * self.shape[1]
        where = "one thread" if threads == 1 else f"each of {threads:,} threads"
        return f"After {counted(self.draws, 'draw')} on {where}"

    def report(self, command: str, codes: list[str], conclusive: bool) -> Report:
        return Report(
            command,
            self.settings.target_name,
            self.target.kind,
            [*self._findings, *self.subject.remarks()],
            checked=codes,
            reason="" if conclusive else "There are too few draws so far.",
        )


class History:
    """Rows that start with a number of draws, evenly spaced on a log axis, and the newest."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._rows: list[tuple[float, ...]] = []

    def add(self, *row: float) -> None:
        if len(self._rows) >= 2 and self._rows[-1][0] < 1.05 * self._rows[-2][0]:
            self._rows.pop()
        self._rows.append(row)

    def columns(self) -> Array:
        return np.array(self._rows, dtype=np.float64).reshape(-1, self._columns).T


def pool(matrix: Array, most: int) -> PooledMap:
    """At most `most` cells a side. Averaging would hide a single bad thread."""
    height, width = matrix.shape
    tall, wide = -(-height // most), -(-width // most)
    padded = np.pad(matrix.astype(np.float32), ((0, -height % tall), (0, -width % wide)))
    rows, columns = padded.shape[0] // tall, padded.shape[1] // wide
    blocks = padded.reshape(rows, tall, columns, wide).swapaxes(1, 2).reshape(rows, columns, -1)
    worst = np.abs(blocks).argmax(axis=-1)
    return PooledMap(
        shape=(height, width),
        block=(tall, wide),
        values=np.take_along_axis(blocks, worst[..., None], axis=-1)[..., 0],
        rows=np.arange(rows)[:, None] * tall + worst // wide,
        columns=np.arange(columns) * wide + worst % wide,
    )
