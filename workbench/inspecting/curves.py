"""Curves for the page: a log's series, thinned, and a rollout's numbers beside the right ones."""

import numpy as np

from workbench.core.errors import SettingError
from workbench.formats.contents import Series
from workbench.formats.stored import Array
from workbench.inspecting.rollouts.judgement import Judgement
from workbench.inspecting.snapshots import RolloutPicture, Thinned

_BUCKETS, _DRAWN_STEPS = 400, 512


def thinned(series: Series) -> Thinned:
    """Thins a series to the lowest and highest point of each bucket, so that no spike is lost."""
    count, finite = len(series.values), np.isfinite(series.values)
    length = -(-count // _BUCKETS)
    starts = np.arange(0, count, length)

    def by_bucket(values: Array, padding: float) -> Array:
        return np.pad(values, (0, -count % length), constant_values=padding).reshape(-1, length)

    lows = by_bucket(np.where(finite, series.values, np.inf), np.inf).argmin(1)
    highs = by_bucket(np.where(finite, series.values, -np.inf), -np.inf).argmax(1)
    kept = np.unique(np.concatenate([starts + lows, starts + highs, np.flatnonzero(finite)[-1:]]))
    kept = kept[finite[kept]]
    kept = kept[np.argsort(series.steps[kept], kind="stable")]
    bad = by_bucket(~finite, False)
    marks = [
        (float(series.steps[at]), float(series.values[at]), int(many))
        for at, many in zip(starts + bad.argmax(1), bad.sum(1), strict=True)
        if many
    ]
    return Thinned(
        np.column_stack([series.steps[kept], series.values[kept]]), int(bad.sum()), marks
    )


@np.errstate(all="ignore")
def rollout_picture(judgement: Judgement, copy: int | None) -> RolloutPicture:
    """`copy` defaults to the first that is wrong, or else the one with the most ends."""
    subject, ends = judgement.subject, judgement.ends
    steps, copies = subject.theirs.shape
    blamed = next((f.where.index for f in judgement.findings if f.where.index), None)
    if copy is None:
        copy = blamed[1] if blamed else int(ends.ended.sum(0).argmax())
    if copy >= copies:
        raise SettingError("copy", f"the rollout has copies 0 to {copies - 1:,}.")
    theirs, right = subject.theirs[:, copy], _right_advantages(judgement, copy)
    using = judgement.parameters
    right = right + subject.rollout.values[:, copy] if subject.name == "returns" else right
    if subject.standardised and judgement.ends_checked:
        right = (right - using.offset) / using.spread
    elif subject.standardised:
        right = (right - right.mean()) / (right.std() + 1e-12) * theirs.std() + theirs.mean()
    start = max(0, min((blamed[0] if blamed else 0) - _DRAWN_STEPS // 2, steps - _DRAWN_STEPS))
    drawn = np.arange(start, min(steps, start + _DRAWN_STEPS))
    stopped = (ends.terminated | ends.either)[drawn, copy]
    marks = drawn[stopped], drawn[ends.truncated[drawn, copy]]
    return RolloutPicture(subject.name, copy, drawn, theirs[drawn], right[drawn], *marks)


def _right_advantages(judgement: Judgement, copy: int) -> Array:
    """Where the value to bootstrap from was not given, and no fault was found, theirs stands."""
    rollout, ends, using = judgement.subject.rollout, judgement.ends, judgement.parameters
    gamma = min(using.gamma, 1) if rollout.gamma is None else rollout.gamma
    lam = min(using.gae_lambda, 1) if rollout.gae_lambda is None else rollout.gae_lambda
    values, finals = rollout.values[:, copy], rollout.final_values[:, copy]
    ended, truncated = ends.ended[:, copy], ends.truncated[:, copy]
    following = np.where(ended, 0, rollout.next_values[:, copy])
    following[truncated] = np.where(np.isnan(finals), values, finals)[truncated]
    deltas = rollout.rewards[:, copy] + gamma * following - values
    trusted = np.isnan(deltas)
    trusted[-1] |= not ends.last_known
    if not any(finding.severity != "note" for finding in judgement.findings):
        trusted |= ended & ~ends.terminated[:, copy]
    deltas = np.where(trusted, judgement.subject.advantages(using)[:, copy], deltas)
    right, carried = deltas.tolist(), 0.0
    for step, stops in reversed(list(enumerate(ended.tolist()))):
        right[step] = carried = right[step] + (0 if stops else gamma * lam * carried)
    return np.array(right)
