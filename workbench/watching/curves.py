"""The curves of a watched run: the script's own, its TensorBoard scalars, and the watcher's."""

import math
import threading
from collections import deque
from typing import Any

from workbench.runs.writer import RunWriter
from workbench.watching.backends.environments.episodes import SERIES
from workbench.watching.context import Context
from workbench.watching.events import Measurement, on
from workbench.watching.returns import Returns

MAX_SERIES = 2000
# The watcher's own curves keep this many points, then every second for as long again, and so on.
DENSE_POINTS = 2000


class Curves:
    """Writes points to the run folder, and keeps a summary of each series for the report.

    It takes the watcher's own points once it is subscribed to the events.
    """

    def __init__(self, context: Context, writer: RunWriter) -> None:
        self.series: dict[str, dict[str, Any]] = {}
        self._writer = writer
        self._guard = context.findings.guard("writing curves")
        self._offered: dict[str, int] = {}
        self._waiting: deque[tuple[int, dict[str, float]]] = deque()
        self._lock = threading.RLock()
        self._clock, self._returns = context.clock, Returns()
        context.events.subscribe(self._returns)

    def trend(self) -> dict[str, Any] | None:
        """Gives the figures of the return's course, or None if no return was seen."""
        samples = self.series.get(SERIES, {}).get("last_step", 0)
        return self._returns.figures(environments=samples / max(self._clock.env_steps, 1))

    def add(self, step: int, values: dict[str, float]) -> None:
        # `step` is the name of the x axis in the file.
        named = {"step_" if name == "step" else name: value for name, value in values.items()}
        self._waiting.append((step, named))
        self.flush()

    @on(Measurement)
    def _add_thinned(self, point: Measurement) -> None:
        """The watcher's own curves would fill the disk, so they are thinned, and written later."""
        name, step, value = point.name, point.step, point.value
        offered = self._offered[name] = self._offered.get(name, -1) + 1
        if offered % (1 << (offered // DENSE_POINTS).bit_length()) == 0 or not math.isfinite(value):
            self._waiting.append((step, {name: value}))
            if len(self._waiting) > DENSE_POINTS:
                self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        with self._guard, self._lock:
            records: list[dict[str, float]] = []
            while self._waiting:
                step, values = self._waiting.popleft()
                kept = {name: v for name, v in values.items() if self._count(name, step, v)}
                if records and records[-1]["step"] == step and not kept.keys() & records[-1].keys():
                    records[-1] |= kept
                elif kept:
                    records.append({"step": step} | kept)
            self._writer.add_points(records)

    def _count(self, name: str, step: int, value: float) -> bool:
        if name not in self.series:
            if len(self.series) >= MAX_SERIES:
                return False
            self.series[name] = {"count": 0, "nonfinite": 0}
            if "@" not in name:  # The watcher's own curves are named after their places.
                self._returns.consider(name)
        if logged := self._returns.logged.get(name):
            logged.add(value)
        series = self.series[name]
        series["count"] += 1
        series["nonfinite"] += not math.isfinite(value)
        series["last"], series["last_step"] = value, step
        return True
