"""Timing contenders side by side."""

from collections.abc import Generator, Sequence

import numpy as np

from workbench.timing.cases import Contender
from workbench.timing.results import Timing

BATCH_SECONDS = 0.005


def measure(contenders: list[Contender], rounds: int) -> Generator[None, None, tuple[Timing, ...]]:
    """Yields wherever it may be paused.

    The first call, which compiles and loads, is reported apart. A warm-up then sizes a batch.
    Rounds are interleaved, each starting with another contender, so that drift hits all alike.
    """
    first_calls, batch_sizes = [], []
    for contender in contenders:
        first_calls.append(_per_call(contender, 1))
        calls = 1
        while _per_call(contender, calls) * calls < BATCH_SECONDS:
            calls *= 2
        batch_sizes.append(calls)
        yield
    samples: list[list[float]] = [[] for _ in contenders]
    for round_ in range(rounds):
        for turn in range(len(contenders)):
            index = (round_ + turn) % len(contenders)
            samples[index].append(_per_call(contenders[index], batch_sizes[index]))
            yield
    return tuple(
        summarise(contender.name, contender.target.label, seconds, first)
        for contender, seconds, first in zip(contenders, samples, first_calls, strict=True)
    )


def summarise(name: str, device: str, seconds: Sequence[float], first: float) -> Timing:
    low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
    return Timing(name, device, median, low, high, first)


def _per_call(contender: Contender, calls: int) -> float:
    call = contender.call

    def batch() -> None:
        for _ in range(calls):
            call()

    return contender.target.seconds(batch) / calls
