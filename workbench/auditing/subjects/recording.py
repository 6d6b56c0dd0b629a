"""A file of draws as a subject. It cannot be probed, so the statistics judge what it holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.evidence import Evidence
from workbench.auditing.log_probs.judging import check_log_probs
from workbench.auditing.statistics.frequencies import (
    Frequencies,
    Pooled,
    pool_by,
    worst_index,
)
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.statistics.streams import SYMBOLS, check_streams, to_symbols
from workbench.core.findings import Finding, Report, Where
from workbench.cuda.devices import cpu_backend
from workbench.cuda.memory import require_memory
from workbench.formats.draws import read_recording
from workbench.samplers.checks import (
    BAD_INPUT,
    BIAS,
    FREQUENCY_CHECKS,
    IMPOSSIBLE_ACTION,
    LAYOUT,
    LOG_PROB,
    OUT_OF_RANGE,
    TAIL,
)

_STREAM_DRAWS = 2**22
_MAX_KINDS = 16
_RARE = 0.001


def audit_recording(path: Path, alpha: float) -> Report:
    recording = read_recording(path)
    probs, width = recording.probs, recording.probs.shape[-1]
    require_memory(cpu_backend(), 60 * recording.actions.size + 40 * probs.size, str(path), "own")
    evidence, share = Evidence(draws=recording.actions.size), alpha / 5
    recorded = recording.actions
    valid = (recorded >= 0) & (recorded < width) & (recorded == np.round(recorded))
    actions = np.where(valid, recorded, 0).astype(np.int32)
    own = np.take_along_axis(probs, actions[..., None], -1)[..., 0]

    evidence.add(FREQUENCY_CHECKS, *_invalid(recorded, valid, own, width))
    evidence.draws_with_zeros = int((probs == 0).any(-1).sum()) * (len(actions) // len(probs))
    pooled, by_thread = _frequencies(actions, probs, share)
    evidence.smallest_bias = pooled.smallest_bias()
    evidence.add([], pooled.finding(name_cause=len(probs) == 1 and width <= 64), by_thread)
    _check_rare(evidence, probs, own, share)

    steps = max(1, _STREAM_DRAWS // actions[0].size)
    ends = np.take_along_axis(probs[:steps].cumsum(-1), actions[:steps, ..., None], -1)[..., 0]
    symbols = to_symbols(ends - own[:steps], own[:steps])
    # A changing row is more certain at some steps, so a repeat gets half its mean surprise.
    likeliest = (
        probs[0].max(-1)
        if len(probs) == 1
        else np.exp(np.log(probs[:steps].max(-1)).mean(0)) ** 0.5
    )
    verdict = check_streams(actions[:steps], likeliest, symbols, SYMBOLS, share)
    evidence.add_streams(verdict, sets_power=True)

    if recording.log_probs is None:
        evidence.skip("the file has nothing named log_probs.", LOG_PROB)
    else:
        right = np.log(np.where(valid & (own > 0), own, np.nan))
        given = [np.moveaxis(x, 0, -1) for x in (recording.log_probs.astype(np.float64), right)]
        evidence.add([LOG_PROB], check_log_probs(given[0], given[1:], [], 5e-3))
    evidence.skip("it needs the sampler itself.", LAYOUT, BAD_INPUT)
    data = {"alpha": alpha, "shape": actions.shape}
    read_as = {"read_as": recording.read_as} if recording.read_as else {}
    return evidence.report(str(path), "cpu", True, data | read_as)


def _invalid(recorded: Floats, valid: NDArray[np.bool_], own: Floats, width: int) -> list[Finding]:
    faults = {
        OUT_OF_RANGE: (
            ~valid,
            f"is none of 0 to {width - 1}",
            "Count actions from 0, also in Fortran.",
        ),
        IMPOSSIBLE_ACTION: (
            valid & (own == 0),
            "has probability 0",
            "Scale the uniform by the row's sum.",
        ),
    }
    findings = []
    for check, (wrong, problem, fix) in faults.items():
        if wrong.any():
            step, env, agent = at = worst_index(wrong)
            message = (
                f"At step {step}, environment {env}, agent {agent} drew {recorded[at]:g}, which "
                f"{problem}. There are {int(wrong.sum()):,} such draws."
            )
            findings.append(check.error(message, fix, Where(step=step, index=(env, agent))))
    return findings


def _frequencies(
    actions: NDArray[np.int32], probs: Floats, alpha: float
) -> tuple[Pooled, Finding | None]:
    """Counts each thread's actions. Changing rows are judged by their mean, which is cautious."""
    steps, envs, agents = actions.shape
    expected_probs = probs.mean(0)
    cells = np.arange(envs * agents).reshape(envs, agents) * expected_probs.shape[-1] + actions
    counts = np.bincount(cells.ravel(), minlength=expected_probs.size).reshape(expected_probs.shape)
    by_thread = Frequencies(
        counts, np.zeros((envs, agents), np.int64), expected_probs, steps, alpha
    )
    flat = expected_probs.reshape(envs * agents, -1)
    kinds, groups = np.unique(flat, axis=0, return_inverse=True)
    groups = groups.ravel() if len(kinds) <= _MAX_KINDS else np.zeros(len(flat), np.intp)
    pooled = pool_by(groups, counts.reshape(flat.shape), flat, alpha)
    return pooled, by_thread.bias()


def _check_rare(evidence: Evidence, probs: Floats, own: Floats, alpha: float) -> None:
    """Pools by probability, not by action: a temperature hides in averages over many rows."""
    edges = np.array([_RARE, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9])
    levels = len(edges) + 1
    wanted = np.bincount(edges.searchsorted(probs.ravel()), probs.ravel(), levels)
    seen = np.bincount(edges.searchsorted(own[own > 0]), minlength=levels)
    pooled = Pooled(seen[None], wanted[None] / wanted.sum(), alpha)
    if wanted[0]:
        evidence.add([TAIL])
    else:
        evidence.skip(f"no action is rarer than {_RARE}.", TAIL)
    if finding := pooled.finding(name_cause=False):
        level = int(pooled.deviations.argmax())
        low, high = [0, *edges, 1][level : level + 2]
        message = (
            f"Actions of probability {low:g} to {high:g} get {pooled.seen[0, level]:.4g} of the "
            f"draws, and should get {pooled.expected_probs[0, level]:.4g}."
        )
        evidence.add([], replace(finding, code=BIAS.code if level else TAIL.code, message=message))
