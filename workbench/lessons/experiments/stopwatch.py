"""Times our sampler against torch's with a learner's stopwatch, and then honestly."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from workbench.core.findings import Report
from workbench.cuda.backend import Backend
from workbench.lessons.experiments.outcome import Chart, Outcome, Trace
from workbench.lessons.experiments.settings import TIMED_ROWS, StopwatchSettings
from workbench.samplers.categorical import Sampler

CALLS, ROUNDS, ACTIONS = 8, 5, 4

Call = Callable[[], object]


def run(settings: StopwatchSettings, backend: Backend) -> Outcome:
    rows = int(settings.rows)
    contenders = _contenders(rows, settings.like_for_like, backend)
    for call in contenders if settings.warm_up else ():
        call()
    (ours, ours_done), (theirs, theirs_done) = (
        _stopwatch(call, settings.wait, backend) for call in contenders
    )
    cold = backend.seconds(_contenders(rows, True, backend)[0])
    honest = np.array([_medians(_contenders(size, True, backend), backend) for size in TIMED_ROWS])
    own, rival = honest[TIMED_ROWS.index(rows)]
    measures = {
        "claimed_speed_up": theirs / ours,
        "honest_speed_up": rival / own,
        "finished": (ours_done + theirs_done) / (2 * CALLS),
        "first_call": cold / own,
        "overhead": honest[0, 0] / own,
    }
    sizes = np.array(TIMED_ROWS)
    traces = (
        Trace("ours, honestly", sizes, 1e6 * honest[:, 0]),
        Trace("torch, honestly", sizes, 1e6 * honest[:, 1]),
        Trace("ours, by your stopwatch", np.array([rows]), np.array([1e6 * ours]), "dots"),
        Trace("torch, by yours", np.array([rows]), np.array([1e6 * theirs]), "dots"),
    )
    explain = (
        "Where a line is flat, the launch is all that is timed; honest dots lie on their line."
    )
    summary = "Other tabs' jobs keep running, so the figures vary from run to run."
    if backend.kind == "cpu" and not settings.wait:
        summary += " A CPU has no queue of launches, so a second thread stands in for a GPU's."
    chart = Chart("Time of one call", "rows", "µs", explain, traces, "xy", height=330)
    return Outcome(Report("lesson", "stopwatch", backend.kind), summary, measures, (chart,))


def _contenders(rows: int, like_for_like: bool, backend: Backend) -> tuple[Call, Call]:
    probs = torch.full((rows, ACTIONS), 1 / ACTIONS, device=backend.device)
    logits = probs.log()
    ours = partial(Sampler(0, backend.name).sample, probs)
    if like_for_like:
        return ours, partial(torch.multinomial, probs, 1)
    return ours, lambda: torch.distributions.Categorical(logits=logits).sample()


def _medians(calls: tuple[Call, ...], backend: Backend) -> list[float]:
    """Returns each call's median time, leaving out a first round that warms up."""
    rounds = [[backend.seconds(call) for call in calls] for _ in range(1 + ROUNDS)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def _stopwatch(call: Call, wait: bool, backend: Backend) -> tuple[float, int]:
    """Returns the seconds per call, and how many calls had finished by then."""
    backend.synchronize()
    with ThreadPoolExecutor(1) as queue:
        queue.submit(int).result()  # Its thread starts now, before the clock does.
        finished: list[Callable[[], bool]] = []
        start = time.perf_counter()
        for _ in range(CALLS):
            if wait:
                call()
            elif backend.kind == "cpu":
                finished.append(queue.submit(call).done)
            else:
                call()
                finished.append(torch.cuda.current_stream().record_event().query)
        if wait:
            backend.synchronize()
        seconds = time.perf_counter() - start
        return seconds / CALLS, CALLS if wait else sum(has() for has in finished)
