"""Do runs of draws recur: within one thread, or between any two at any shift?

Every window of every thread is hashed, so this covers all pairs and all shifts at the cost of a
sort. A match is then checked draw by draw, and counts only if chance could not explain it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.statistics.streams import duplicate_finding, frozen_finding
from workbench.core.findings import Finding, Where
from workbench.core.snapshots import counted

Actions = NDArray[np.integer]

_MULTIPLIER = 0x9E3779B97F4A7C15
_WINDOW_NATS = 36  # enough that windows seldom agree by chance
_CANDIDATES = 200


def find_repeats(actions: Actions, likeliest: Floats, alpha: float) -> Finding | None:
    """`actions` is [draws, envs, agents]; `likeliest` is each thread's largest probability."""
    draws, envs, agents = actions.shape
    series = actions.reshape(draws, -1)
    nats = -np.log(likeliest.ravel())  # the least surprise of guessing one draw
    # Two positions and a length make a match. Four kinds share alpha.
    needed = math.log(4 * series.size**2 / alpha)

    stuck = (series == series[0]).all(0) & (nats * (draws - 1) >= math.log(4 * nats.size / alpha))
    if stuck.any():
        return frozen_finding(stuck.reshape(envs, agents), draws)
    lively = np.flatnonzero(nats * draws >= needed)
    if not len(lively):
        return None
    window = 2 ** math.ceil(math.log2(max(2, _WINDOW_NATS / float(np.median(nats[lively])))))
    window = min(window, 2 ** int(math.log2(draws)))
    matches = [
        (first, second, shift)
        for first, second, shift in _candidates(series[:, lively], window, lively)
        if _is_proved(series, first, second, shift, needed / nats[second])
    ]
    if cycles := [(abs(shift), first) for first, second, shift in matches if first == second]:
        return _cycle(*min(cycles), agents)
    if any(shift == 0 for *_, shift in matches):
        original = np.arange(nats.size)
        rows = np.ascontiguousarray(series[:, lively].T)
        whole = rows.view(f"V{rows[0].nbytes}").ravel()
        _, firsts, kinds = np.unique(whole, return_index=True, return_inverse=True)
        original[lively] = lively[firsts[kinds]]
        return duplicate_finding(original.reshape(envs, agents))
    return _shifted(*min(matches, key=lambda m: (abs(m[2]), m[0])), agents) if matches else None


def _candidates(
    series: Actions, window: int, threads: NDArray[np.intp]
) -> set[tuple[int, int, int]]:
    """Some (thread, other thread, shift) whose windows have the same hash."""
    hashes, length = series.astype(np.uint64), 1
    while length < window:
        hashes = hashes[:-length] * np.uint64(pow(_MULTIPLIER, length, 2**64)) + hashes[length:]
        length *= 2
    flat = hashes.T.ravel()
    ordered = np.sort(flat)
    if not (ordered[1:] == ordered[:-1]).any():
        return set()
    order = np.argsort(flat, kind="stable")
    equal = np.flatnonzero(ordered[1:] == ordered[:-1])
    chosen = equal[np.linspace(0, len(equal) - 1, min(len(equal), _CANDIDATES)).astype(int)]
    (first, early), (second, late) = (np.divmod(order[chosen + n], len(hashes)) for n in (0, 1))
    columns = (threads[first], threads[second], late - early)
    return set(zip(*(column.tolist() for column in columns), strict=True))


def _is_proved(series: Actions, first: int, second: int, shift: int, least: float) -> bool:
    """Whether the second thread repeats the first, `shift` draws later, wherever they overlap."""
    overlap = len(series) - abs(shift)
    earlier, later = (first, second) if shift >= 0 else (second, first)
    return overlap >= least and np.array_equal(series[:overlap, earlier], series[-overlap:, later])


def _cycle(period: int, thread: int, agents: int) -> Finding:
    env, agent = divmod(thread, agents)
    return Finding(
        "stream.serial",
        "error",
        f"The stream of environment {env}, agent {agent} repeats itself every {period:,} draws.",
        "Use a generator with a long period, and a counter that neither wraps nor is reset.",
        Where(index=(env, agent)),
        {"period": period},
    )


def _shifted(first: int, second: int, shift: int, agents: int) -> Finding:
    one, other = divmod(first, agents), divmod(second, agents)
    return Finding(
        "stream.shifted",
        "error",
        f"Thread {other} (environment, agent) draws the same actions as thread {one}, "
        f"{counted(abs(shift), 'draw')} {'later' if shift > 0 else 'earlier'}.",
        "Give each thread its own subsequence or key, not an offset into one stream.",
        Where(index=other),
        {"shift": shift, "other": one},
    )
