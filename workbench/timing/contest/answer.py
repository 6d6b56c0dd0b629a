"""Puts timings into words that claim no more than was measured."""

import itertools
from collections.abc import Sequence

from workbench.core.snapshots import counted
from workbench.timing.results import CaseResult, Timing
from workbench.timing.settings import BY_ACTIONS, BY_COMPONENTS, BY_ENVS, BY_THREADS

SAME, NOISY = "about the same", "too noisy to compare"

_ALIKE = 1.15
"""Medians of one program differ by up to this much from run to run."""
_APART = 1.5
_MOST_CLAUSES = 3
_NOUNS = {
    BY_THREADS: "row",
    BY_ACTIONS: "action",
    BY_COMPONENTS: "component",
    BY_ENVS: "environment",
}


def judged(own: Timing, other: Timing) -> tuple[str, float]:
    """Returns "faster", "slower", `SAME` or `NOISY`, and the ratio of the medians, from 1 up."""
    fast, slow = sorted((own, other), key=lambda timing: timing.median)
    ratio = slow.median / max(fast.median, 1e-12)
    if fast.high >= slow.low:  # Their quartiles overlap.
        return SAME if ratio < _APART else NOISY, ratio
    return SAME if ratio < _ALIKE else "faster" if fast is own else "slower", ratio


def compared(own: Timing, other: Timing) -> str:
    word, ratio = judged(own, other)
    return word if word in (SAME, NOISY) else f"{_figure(ratio)}× {word}"


def sweep_sentence(
    results: Sequence[CaseResult], axes: Sequence[str], axis: str, rival: str, words: str
) -> str:
    """Compares the subject with one rival along one of the `axes`, from the largest size down.

    The result follows the subject's name. It is empty if nothing was timed on that axis.
    """
    swept = sorted((r for r in results if axis in r.sweeps), key=lambda r: -r.sweeps[axis])

    def word_of(result: CaseResult) -> str:
        return "" if result.untimed else judged(result.timings[0], result.of(rival))[0]

    stretches = [(word, list(group)) for word, group in itertools.groupby(swept, word_of) if word]
    clauses: list[str] = []
    for word, group in stretches[:_MOST_CLAUSES]:
        ratios = [judged(result.timings[0], result.of(rival))[1] for result in group]
        how, link = word, {SAME: "speed as", NOISY: "with"}.get(word, "than")
        if word not in (SAME, NOISY):
            ends = dict.fromkeys(map(_figure, (min(ratios), max(ratios))))
            how = f"{' to '.join(ends)} times {word}"
        sizes = _sizes(group[-1].sweeps[axis], group[0].sweeps[axis], _NOUNS[axis])
        if clauses:
            clauses.append(f"{how} {sizes}")
        else:
            clauses.append(f"is {how} {link} {words} {sizes}{_fixed(group[0], axes, axis)}")
    return ", ".join([*clauses[:-1], "and " * (len(clauses) > 1) + clauses[-1]]) if clauses else ""


def _figure(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:,.0f}"


def _sizes(low: int, high: int, noun: str) -> str:
    if low < high:
        return f"from {low:,} to {high:,} {noun}s"
    return f"at {counted(low, noun)}"


def _fixed(result: CaseResult, axes: Sequence[str], axis: str) -> str:
    """Names the other side of a sampler's input."""
    if axis == BY_ENVS:
        return ""
    envs, agents, width = result.size
    if axis == BY_THREADS:
        return f" of {counted(width, _NOUNS[axes[1]])}"
    return f" in {counted(envs * agents, 'row')}"
