"""Curves for the page: a log's series, thinned, and a rollout's numbers beside the right ones."""

import itertools

import numpy as np

from workbench.core.errors import SettingError
from workbench.formats.contents import Contents, Series
from workbench.formats.stored import Array
from workbench.inspecting.rollouts.judgement import Judgement
from workbench.inspecting.snapshots import MAX_DRAWN_SERIES, RolloutPicture, Thinned

_BUCKETS, _DRAWN_STEPS = 400, 512


def drawn_series(contents: Contents) -> dict[str, Thinned]:
    filled = (item for item in (contents.series or {}).items() if len(item[1].values))
    return {name: thinned(points) for name, points in itertools.islice(filled, MAX_DRAWN_SERIES)}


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
    points = np.column_stack([series.steps[kept], series.values[kept]])
    return Thinned(points, int(bad.sum()), marks, count)


@np.errstate(all="ignore")
def rollout_picture(judgement: Judgement, env: int | None) -> RolloutPicture:
    """`env` defaults to the first that is wrong, or else the one with the most ends."""
    subject, ends = judgement.subject, judgement.ends
    steps, num_envs = subject.theirs.shape
    blamed = next((f.where.index for f in judgement.findings if f.where.index), None)
    if env is None:
        env = blamed[1] if blamed else int(ends.ended.sum(0).argmax())
    if env >= num_envs:
        raise SettingError("env", f"the rollout has environments 0 to {num_envs - 1:,}.")
    theirs, right = subject.theirs[:, env], _right_advantages(judgement, env)
    using = judgement.parameters
    right = right + subject.rollout.values[:, env] if subject.name == "returns" else right
    if subject.standardised and judgement.ends_checked:
        right = (right - using.offset) / using.spread
    elif subject.standardised:
        right = (right - right.mean()) / (right.std() + 1e-12) * theirs.std() + theirs.mean()
    start = max(0, min((blamed[0] if blamed else 0) - _DRAWN_STEPS // 2, steps - _DRAWN_STEPS))
    drawn = np.arange(start, min(steps, start + _DRAWN_STEPS))
    stopped = (ends.terminated | ends.either)[drawn, env]
    marks = drawn[stopped], drawn[ends.truncated[drawn, env]]
    return RolloutPicture(subject.name, env, drawn, theirs[drawn], right[drawn], *marks)


def _right_advantages(judgement: Judgement, env: int) -> Array:
    """Where the value to bootstrap from was not given, and no fault was found, theirs stands."""
    rollout, ends, using = judgement.subject.rollout, judgement.ends, judgement.parameters
    gamma = min(using.gamma, 1) if rollout.gamma is None else rollout.gamma
    lam = min(using.gae_lambda, 1) if rollout.gae_lambda is None else rollout.gae_lambda
    values, finals = rollout.values[:, env], rollout.final_values[:, env]
    ended, truncated = ends.ended[:, env], ends.truncated[:, env]
    following = np.where(ended, 0, rollout.next_values[:, env])
    following[truncated] = np.where(np.isnan(finals), values, finals)[truncated]
    deltas = rollout.rewards[:, env] + gamma * following - values
    trusted = np.isnan(deltas)
    trusted[-1] |= not ends.last_known
    if not any(finding.severity != "note" for finding in judgement.findings):
        trusted |= ended & ~ends.terminated[:, env]
    deltas = np.where(trusted, judgement.subject.advantages(using)[:, env], deltas)
    right, carried = deltas.tolist(), 0.0
    for step, stops in reversed(list(enumerate(ended.tolist()))):
        right[step] = carried = right[step] + (0 if stops else gamma * lam * carried)
    return np.array(right)
