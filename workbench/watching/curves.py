"""The curves of a watched run: the script's own, those of its loggers, and the watcher's."""

import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from workbench.watching.backends.environments.episodes import SERIES
from workbench.watching.context import Context
from workbench.watching.events import Finish, Measurement, on
from workbench.watching.processes.member import Member
from workbench.watching.returns import Returns
from workbench.watching.scalars import InFlight, Scalar

MAX_SERIES = 2000
# The watcher's own curves keep this many points, then every second for as long again, and so on.
DENSE_POINTS = 2000
# So many calls in one period are written at once. Further ones wait for its end.
PROMPT_WRITES, PERIOD_SECONDS = 16, 1.0


class Curves:
    """Writes points to the run folder, and keeps a summary of each series for the report.

    It takes the watcher's own points once it is subscribed to the events.
    """

    def __init__(self, context: Context, writer: Member) -> None:
        self.series: dict[str, dict[str, Any]] = {}
        self._writer = writer
        self._guard = context.findings.guard("writing curves")
        self._offered: dict[str, int] = {}
        self._logged: deque[tuple[int, Mapping[str, Scalar], str]] = deque()
        self._measured: deque[tuple[int, dict[str, float]]] = deque()
        self._latest: dict[str, tuple[float, set[str]]] = {}
        """By curve: its last value, and the loggers that have given it."""
        self._period_ends, self._writes = 0.0, 0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._clock, self._returns = context.clock, Returns()
        context.events.subscribe(self._returns)

    def trend(self) -> dict[str, Any] | None:
        """Gives the figures of the return's course, or None if no return was seen."""
        samples = self.series.get(SERIES, {}).get("last_step", 0)
        with self._lock:
            return self._returns.figures(environments=samples / max(self._clock.env_steps, 1))

    def add(self, step: int, values: Mapping[str, Scalar], logger: str = "workbench") -> None:
        """A value that another logger has just given to the same curve is not added again."""
        if (now := time.monotonic()) >= self._period_ends:
            self._period_ends, self._writes = now + PERIOD_SECONDS, 0
        self._writes += 1
        with self._lock:  # A flush in another thread forgets all the points that were kept.
            self._logged.append((step, values, logger))
            if self._writes <= PROMPT_WRITES or len(self._logged) % DENSE_POINTS == 0:
                self.flush()
                return
            for name, value in values.items():
                if not isinstance(value, InFlight):
                    self._writer.keep_point(step, name, value)
        if self._timer is None:  # The script may now be silent for a long time.
            self._timer = timer = threading.Timer(PERIOD_SECONDS, self._flush_late)
            timer.daemon = True
            timer.start()

    @on(Measurement)
    def _add_thinned(self, point: Measurement) -> None:
        """The watcher's own curves would fill the disk, so they are thinned, and written later."""
        name, step, value = point.name, point.step, point.value
        offered = self._offered[name] = self._offered.get(name, -1) + 1
        if offered % (1 << (offered // DENSE_POINTS).bit_length()) == 0 or not math.isfinite(value):
            with self._lock:
                self._measured.append((step, {name: value}))
                self._writer.keep_point(step, name, value)
            if len(self._measured) > DENSE_POINTS:
                self.flush()

    @on(Finish)
    def _finish(self, event: Finish) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        for _, values, _ in list(self._logged):
            for value in values.values():
                float(value)  # waits for the device

    def _flush_late(self) -> None:
        self._timer = None
        self.flush(asks_device=False)  # The script's thread may be capturing a CUDA graph.

    def flush(self, asks_device: bool = True) -> None:
        """Writes all but the points from the first that is still on its way from a device."""
        with self._guard, self._lock:
            points = [self._measured.popleft() for _ in range(len(self._measured))]
            while self._logged and _has_arrived(self._logged[0][1], asks_device):
                step, values, logger = self._logged.popleft()
                # `step` is the name of the x axis in the file.
                named = {"step_" if k == "step" else k: float(v) for k, v in values.items()}
                points.append(
                    (step, {k: v for k, v in named.items() if self._is_new(k, v, logger)})
                )
            records: list[dict[str, float]] = []
            for step, numbers in points:
                kept = {name: v for name, v in numbers.items() if self._count(name, step, v)}
                if records and records[-1]["step"] == step and not kept.keys() & records[-1].keys():
                    records[-1] |= kept
                elif kept:
                    records.append({"step": step} | kept)
            self._writer.add_points(records)

    def _is_new(self, name: str, value: float, logger: str) -> bool:
        last, loggers = self._latest.get(name) or (value, {logger})
        # TensorBoard rounds to single precision.
        if logger not in loggers and (
            math.isclose(value, last, rel_tol=2e-7) or (math.isnan(value) and math.isnan(last))
        ):
            loggers.add(logger)
            return False
        if name in self._latest or len(self._latest) < MAX_SERIES:
            self._latest[name] = value, {logger}
        return True

    def _count(self, name: str, step: int, value: float) -> bool:
        if name not in self.series:
            if len(self.series) >= MAX_SERIES:
                return False
            self.series[name] = {"count": 0, "nonfinite": 0}
            if "@" not in name:  # The watcher's own curves are named after their places.
                self._returns.consider(name)
        if logged := self._returns.logged.get(name):
            logged.add([value])
        series = self.series[name]
        series["count"] += 1
        series["nonfinite"] += not math.isfinite(value)
        series["last"], series["last_step"] = value, step
        return True


def _has_arrived(values: Mapping[str, Scalar], asks_device: bool) -> bool:
    waiting = (value for value in values.values() if isinstance(value, InFlight))
    return all(value.has_arrived(asks_device) for value in waiting)
