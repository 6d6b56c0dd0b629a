"""`env.duplicate`: randomness shared by environments, episodes or the components of a start."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.findings import Finding, Severity, Where
from workbench.envs.checks import DUPLICATE
from workbench.envs.conventions import PufferLib
from workbench.envs.masks import Flags
from workbench.inspecting.environments.recording import Inspection
from workbench.inspecting.environments.traces import (
    Floats,
    Restarts,
    Trace,
    Trials,
    correlations,
    distinct,
    restarts,
)

_OWN_STREAM = (
    "Give each environment its own random stream: draw one number for each, or mix the "
    "environment's index into the seed."
)
_MAX_LAG, _STEPS_FOR_FRAMES = 8, 1000


@np.errstate(all="ignore")
def check_duplicates(inspection: Inspection) -> None:
    trace, trials, mode = inspection.trace, inspection.trials, inspection.autoreset
    if not trace.components:
        return
    # An early stage of a curriculum may have few starts, and surviving state explains repeats.
    explained = inspection.has_curriculum or inspection.state_survives
    again = restarts(trace, mode) if mode and not explained else None
    foreign = inspection.checked.foreign
    is_padded = bool(foreign.translation and foreign.translation.is_padded)
    found = _findings(trials, trace, again, is_padded)
    if isinstance(foreign.convention, PufferLib) and found and found[0].evidence.get("component"):
        fix = f"{found[0].fix} Agents of one world may share what they see."
        found = [replace(found[0], severity="warning", fix=fix)]
    inspection.findings += found
    if not (np.isfinite(trials.start_prints).all() and np.isfinite(trials.starts).all()):
        inspection.skip(DUPLICATE, "its starts are not all finite")


def _finding(
    message: str, fix: str, index: tuple[int, ...] | None = None, severity: Severity = "error"
) -> Finding:
    return DUPLICATE.finding(severity, message, fix, Where(index=index))


def _findings(
    trials: Trials, trace: Trace, again: Restarts | None, is_padded: bool
) -> list[Finding]:
    fixed = bool((trials.start_prints == trials.start_prints[0]).all())
    found = (
        _twins(trials.start_prints, "start in the same state, whichever the seed")
        or _twins(trials.path_prints, "follow the same trajectory under the same actions")
        or (again and _repeated_restarts(trials, again))
        or _shared_component(trials, trace)
        or _dependent_components(trials, trace, is_padded)
    )
    if not found or found.severity == "note":
        found = _shared_noise(trials, trace) or found
    if found:
        return [found]
    if fixed:
        message = "Every reset gives the same start state, whichever the seed."
        fix = "That is right for a fixed start. If it should vary, draw it from a seeded generator."
        return [_finding(message, fix, severity="note")]
    return []


def _twins(prints: Floats, what: str) -> Finding | None:
    """Finds environments that agree in every trial, where chance would not have them do so."""
    trials, num_envs = prints.shape
    if num_envs < 2 or not np.isfinite(prints).all():
        return None
    _, first, group = np.unique(prints, axis=1, return_index=True, return_inverse=True)
    originals = first[group.ravel()]
    repeats = np.flatnonzero(originals != np.arange(num_envs))
    if not len(repeats):
        return None
    env = int(repeats[0])
    # How surprising it is for an independent environment to draw this very sequence.
    shares = np.unique(prints[:, env], return_counts=True)[1] / trials
    if -trials * (shares * np.log(shares)).sum() < 2 * math.log(num_envs) + 16:
        return None
    who = f"Only {len(first):,} of {num_envs:,} environments differ: the others"
    if len(first) == 1:
        who = f"All {num_envs:,} environments"
    elif (originals == np.arange(num_envs) % len(first)).all():
        who = f"Environments that are {len(first):,} apart"
    elif (originals == np.arange(num_envs) // (block := -(-num_envs // len(first))) * block).all():
        who = f"In each block of {block:,}, the environments"
    finding = _finding(f"{who} {what}.", _OWN_STREAM, (int(originals[env]), env))
    finding.evidence.update({"distinct_copies": len(first), "copies": num_envs})
    return finding


def _repeated_restarts(trials: Trials, again: Restarts) -> Finding | None:
    known = trials.starts.reshape(-1, trials.starts.shape[-1])
    if len(again.starts) < 4 or not np.isfinite(again.starts).all():
        return None
    seen, pairs = _coincidences(known)
    likely = min(1.0, (2 * seen + 20) / max(pairs, 1))  # At most the chance that two starts agree.
    agreeing, pairs = _coincidences(again.starts)
    together = _coincidences(np.column_stack([again.steps, again.starts]))[0]
    at_once = _coincidences(again.steps[:, None])[0]
    if likely < 0.01 and agreeing >= 3 + 10 * likely * pairs:
        return _finding(
            f"Episodes repeat their starts: among {len(again.starts):,} later ones only "
            f"{distinct(again.starts):,} differ, though seeded resets hardly ever agree.",
            "Seed once, and let the generator run on. Each start needs a draw of its own.",
        )
    if likely < 0.3 and together == at_once and likely**together < 1e-7:
        return _finding("Environments that reset in the same step get the same start.", _OWN_STREAM)
    counts = np.bincount(again.envs)
    if len(counts) < 2 or counts.min() < 4:
        return None
    labels = np.unique(again.starts, axis=0, return_inverse=True)[1].ravel().astype(float)
    in_turn = np.stack([labels[again.envs == n][: counts.min()] for n in range(len(counts))], 1)
    return _twins(in_turn, "go through the same sequence of start states")


def _coincidences(rows: Any) -> tuple[int, int]:
    """How many pairs of rows are equal, and how many pairs there are."""
    counts = np.unique(rows, axis=0, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2, len(rows) * (len(rows) - 1) // 2


def _locked(values: Floats) -> tuple[int, int, int] | None:
    """Finds a component, and two environments in which it moves alike from trial to trial."""
    trials, num_envs, _ = values.shape
    varied = [c for c in range(values.shape[2]) if len(np.unique(values[:, 0, c])) > 0.8 * trials]
    for env in range(1, num_envs if varied and trials >= 24 else 0):
        for other in {0, env - 1}:
            strength = np.abs(correlations(values[:, other, varied], values[:, env, varied]))
            # A curriculum's next stage moves all environments at once, but only between two trials.
            changes = np.sign(np.diff(values[:, [other, env]][..., varied], axis=0))
            strength *= np.abs((changes[:, 0] * changes[:, 1]).mean(0)) > 0.6
            if strength.max() > 0.97:
                return varied[int(strength.argmax())], other, env
    return None


def _shared_component(trials: Trials, trace: Trace) -> Finding | None:
    if not (found := _locked(trials.starts)):
        return None
    name, first, second = trace.components[found[0]], *found[1:]
    sums = trials.starts[:, first] + trials.starts[:, second]
    if (sums.std(0) <= 1e-5 * trials.starts[:, first].std(0))[found[0]]:
        message = (
            f"At a reset, environment {second}'s {name} is the mirror image of "
            f"environment {first}'s."
        )
        fix = f"That is right for antithetic pairs. Otherwise: {_OWN_STREAM}"
        return _finding(message, fix, (first, second), "warning")
    message = (
        f"At a reset, environments {first} and {second} draw {name} from the same random number."
    )
    return replace(_finding(message, _OWN_STREAM, (first, second)), evidence={"component": name})


def _shared_noise(trials: Trials, trace: Trace) -> Finding | None:
    if not (found := _locked(trials.moves)):
        return None
    name, first, second = trace.components[found[0]], *found[1:]
    message = f"In a step, environments {first} and {second} add the same noise to {name}."
    fix = f"{_OWN_STREAM} A disturbance that all environments are meant to share is fine."
    return _finding(message, fix, (first, second), "warning")


def _dependent_components(trials: Trials, trace: Trace, is_padded: bool) -> Finding | None:
    """Finds two components that a reset ties together, though they are free afterwards.

    If absent agents' observations were filled in, what two agents both see only seems to come free.
    Then it is enough that the two stay tied in the first step.
    """
    starts = trials.starts.reshape(-1, trials.starts.shape[-1])
    # In a picture, many pixels are alike by design.
    fewest = 5 if starts.shape[1] <= 32 else len(starts) // 2
    varied = [c for c in range(starts.shape[1]) if len(np.unique(starts[:, c])) >= fewest]
    if not varied or len(starts) < 24 or not np.isfinite(starts).all():
        return None
    correlation = np.atleast_2d(np.corrcoef(starts[:, varied].T))
    tied, spread = np.abs(correlation) > 1 - 1e-9, starts[:, varied].std(0)
    # A history starts filled with its first frame. Its newest frame stands for the others.
    older = _older_frames(trace, starts, varied, tied)
    tied[older] = tied[:, older] = False
    # Two sides of a mirror agree in some components, and are opposite in at least one.
    paired = tied & (tied.sum(0) == 2) & np.isclose(spread[:, None], spread, 1e-4, 0)
    mirrored, note = paired & (paired & (correlation < 0)).any(), None
    for i, j in np.argwhere(np.triu(tied, 1))[:200]:
        first, second = varied[i], varied[j]
        slope = correlation[i, j] * spread[j] / spread[i]
        changes = trials.moves[..., second], slope * trials.moves[..., first]
        if is_padded and np.allclose(*changes, 1e-3, 1e-5 * spread[j]):
            continue
        if _stay_related(trace, first, second) or _stay_related(trace, second, first):
            continue
        if mirrored[i, j]:
            names = trace.components[first], trace.components[second]
            message = f"At a reset, {names[1]} is the mirror image of {names[0]}."
            fix = "That is right for a symmetric start. Otherwise draw a number for each."
            if correlation[i, j] < 0:
                note = note or _finding(message, fix, (first, second), "note")
            continue
        moves = (trace.after != trace.before)[trace.ordinary][:, [first, second]].any(0)
        return _finding(
            f"At a reset, {trace.components[first]} decides {trace.components[second]}: both come "
            "from one random number, so most start states never occur.",
            "Draw a new random number for each component, or advance the counter between them.",
            (first, second),
            "error" if moves.all() else "warning",  # One may be a record of where the other began.
        )
    # A counter that overlaps hands one environment's second number to the next as its first.
    pairs = trials.starts[:, :-1, varied], trials.starts[:, 1:, varied]
    left, right = (np.diff(p, axis=0).reshape(-1, len(varied)) for p in pairs)
    if len(left) >= 24:
        left, right = (np.clip(p, *np.quantile(p, [0.05, 0.95], axis=0)) for p in (left, right))
        across = np.nan_to_num(np.abs(np.corrcoef(left.T, right.T)[: len(varied), len(varied) :]))
        if across.max() > 0.97:
            i, j = np.unravel_index(across.argmax(), across.shape)
            names = trace.components[varied[i]], trace.components[varied[j]]
            message = (
                f"At a reset, each environment's {names[0]} decides the next one's {names[1]}."
            )
            return _finding(message, f"Their streams overlap. {_OWN_STREAM}", (0, 1))
    return note


def _older_frames(trace: Trace, starts: Floats, varied: list[int], tied: Flags) -> list[int]:
    """Among `varied`, those that start as another component does, and then repeat its past."""
    rows, ordinary = trace.before[:_STEPS_FOR_FRAMES, :4], trace.ordinary[:_STEPS_FOR_FRAMES, :4]
    # The step after an end may or may not be a start, so ages count from the one after that.
    steps, fresh = np.arange(len(rows))[:, None], ~np.roll(ordinary, 1, 0)
    fresh |= trace.was_reset[: len(rows), None]
    ages = steps - np.maximum.accumulate(np.where(fresh, steps, 0))
    older: list[int] = []
    grouped: set[int] = set()
    for first in range(len(varied)):
        if first in grouped:
            continue
        equal = [
            n
            for n in np.flatnonzero(tied[first]).tolist()
            if np.allclose(starts[:, varied[n]], starts[:, varied[first]], 1e-6, 0)
        ]
        grouped |= set(equal)
        changes = {
            n: (np.diff(rows[..., varied[n]], axis=0) != 0)[ages[1:] > 0].sum() for n in equal
        }
        if len(equal) < 2:
            continue
        newest = max(equal, key=changes.__getitem__)
        lags = {
            n: _lag(rows[..., varied[newest]], rows[..., varied[n]], ages)
            for n in equal
            if n != newest and (changes[n] or not changes[newest])
        }
        older += [n for n, lag in lags.items() if lag is not None]
        if 2 * max((lag or 0 for lag in lags.values()), default=0) >= ages.max():
            # The history is longer than an episode, so its oldest frames never change.
            older += [n for n in equal if n != newest and not changes[n]]
    return older


def _lag(newer: Floats, older: Floats, ages: Any) -> int | None:
    """By how many steps one component trails another. All three are [steps, envs]."""
    step, env = np.unravel_index(ages.argmax(), ages.shape)
    past = newer[step - ages.max() : step + 1, env][::-1]
    for lag in np.flatnonzero(np.isclose(past, older[step, env], 1e-6, 0)).tolist():
        within = ages[lag:] >= lag
        if np.allclose(older[lag:][within], newer[: len(newer) - lag][within], 1e-6, 0):
            return int(lag)
    return None


def _stay_related(trace: Trace, first: int, second: int) -> bool:
    """Whether the second stays a function of the first, as a rescaling does, at some lag."""
    usable = trace.ordinary & np.isfinite(trace.after[..., [first, second]]).all(-1)
    for lag in range(min(_MAX_LAG + 1, len(usable))):
        if lag:
            usable = usable[1:] & usable[:-1] & ~trace.was_reset[lag:, None]
        cause = trace.after[: len(usable), :, first][usable][:5000]
        effect = trace.after[lag:, :, second][usable][:5000]
        if len(cause) < 20:
            return lag == 0
        # Small steps between neighbours: the second is a function of the first.
        if (
            np.abs(np.diff(effect[np.argsort(cause)])).mean()
            <= 12 * effect.std() / len(cause) ** 0.8
        ):
            return True
    return False
