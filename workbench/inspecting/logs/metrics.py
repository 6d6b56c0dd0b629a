"""What a run's logged series show: a first non-finite loss, explosion, collapse, KL spikes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import COLLAPSE, GROWTH, INF, NAN
from workbench.core.findings import Finding, Severity, Where
from workbench.formats.contents import Series, Table, words_of
from workbench.formats.tables.headings import LOSSES, leaf_words, metric_name
from workbench.inspecting.logs.empty_cells import EVALUATION, EmptyCells, is_bookkeeping
from workbench.inspecting.logs.thresholds import ENTROPY_OF_ITS_START, GROWTH_IN_A_LOG

_GRADIENTS = {"grad", "grads", "gradient", "gradients", "gnorm"}
_ESTIMATES = {"q", "qf", "value", "values", "td", "weight", "weights", "norm"}
_INTERNALS = {"entropy", "kl", "std", "obs", "observation", "action", "actions", "logits", "ratio"}
# Undefined until an episode ends, or when the returns do not vary.
_STATISTICS = {
    "ep",
    "episode",
    "episodes",
    "episodic",
    "eval",
    "evaluation",
    "success",
    "explained",
}
_RETURNS = {"reward", "rewards", "rew", "return", "returns", "len", "length", "score"}
_SETTINGS = {"coef", "coeff", "coefficient", "target", "alpha", "lr", "rate", "beta", "scale"}
_SETTINGS |= {"scaler", "temperature", "threshold", "limit"}
# Beside "entropy" or "kl" these name the term's factor in the loss, not the term.
_FACTORS = {"weight", "cost", "bonus", "factor", "multiplier", "lambda"}
# Some states leave no choice, so these reach 0 while the policy still explores.
_NOT_THE_MEAN = {"min", "std", "var", "variance"}
_CLOCKS = {"time", "ms", "step", "steps", "updates", "count", "fps"}
_CONFIGURATION = {"config", "hparams", "args", "clip", "decay"}
_ADVANTAGES = {"advantage", "advantages", "adv"}
_OUTCOMES = {"reward", "rewards", "rew", "return", "returns", "score", "success"}
_WATCH = "Find its origin: run the script under `workbench watch`."

_KL_LIMIT, _KL_RATIO = 0.15, 10

KL_SPIKE = Check(
    code="policy.kl-spike",
    severities=("warning",),
    commands=("inspect",),
    summary="One update moved the policy far.",
    explanation="""
        PPO's samples describe the policy that collected them, so an update that goes far from it
        follows a poor estimate, and the return often falls afterwards. A logged KL divergence
        spikes where it is above 0.15 and 10 times its median. It needs four points. Settings such
        as `target_kl` and `kl_coef` are not judged.
    """,
    bad='model = PPO("MlpPolicy", env, learning_rate=1e-2, n_epochs=50)',
    good='model = PPO("MlpPolicy", env, learning_rate=3e-4, n_epochs=10, target_kl=0.03)',
)


def describe_series(series: Series) -> dict[str, Any]:
    step = float(series.steps[-1])
    return {
        "count": len(series.values),
        "nonfinite": int((~np.isfinite(series.values)).sum()),
        "last": float(series.values[-1]),
        "last_step": int(step) if step.is_integer() else step,
    }


def has_metrics(names: Iterable[str]) -> bool:
    """Whether a table without a column of steps is a log all the same."""
    telling = LOSSES | _STATISTICS | {"entropy", "kl"}
    return any(telling.intersection(words_of(metric_name(name))) for name in names)


def is_statistic(name: str) -> bool:
    """Whether it describes episodes, and so is NaN until one has ended."""
    words = set(words_of(name))
    return bool(words & (_STATISTICS | _RETURNS)) and not words & LOSSES


def check_metrics(series: Mapping[str, Series]) -> list[Finding]:
    """Returns the earliest finding of each code and severity, with the other series named."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    # A trajectory, say, with a column of steps.
    is_data = not has_metrics(points.own_name or name for name, points in series.items())
    tables: dict[Table, EmptyCells] = {}
    for name, words in _words(series).items():
        points = series[name]
        found = [_nonfinite(name, words, points, is_data)]
        if points.cells and not (found[0] and found[0].severity == "error"):
            cells = tables.setdefault(points.cells[0], EmptyCells(points.cells[0]))
            found.append(_empty(name, words, points, cells, is_data))
        for check in _trends(name, words, points):
            finding = _TRENDS[check](name, _finite(points))
            if finding and check is COLLAPSE:
                finding = _unless_solved(finding, name, series)
            found.append(finding)
        for finding in filter(None, found):
            groups.setdefault((finding.code, finding.severity), []).append(finding)
    return sorted(map(_folded, groups.values()), key=_urgency)


def codes_checked(series: Mapping[str, Series]) -> list[str]:
    """Returns the codes that these series give something to judge for. A clock gives nothing."""
    checks = []
    for name, words in _words(series).items():
        points = series[name]
        if len(points.values) and not is_bookkeeping(points.own_name or name):
            checks += [NAN, INF, *_trends(name, words, points)]
    return list(dict.fromkeys(check.code for check in checks))


def _words(series: Mapping[str, Series]) -> dict[str, set[str]]:
    """Returns the words of each series' own name. Its run may be called kl_0.1 or huber_loss."""
    return {name: set(words_of(points.own_name or name)) for name, points in series.items()}


def _leaf(name: str, series: Series) -> set[str]:
    return set(leaf_words(series.own_name or name))


def _finite(series: Series) -> Series:
    finite = np.isfinite(series.values)
    return Series(series.steps[finite], series.values[finite], series.own_name)


def _trends(name: str, words: set[str], series: Series) -> list[Check]:
    """Returns the checks that judge the course of this series."""
    if np.isfinite(series.values).sum() < 4 or _leaf(name, series) & (_SETTINGS | _CLOCKS):
        return []
    applies = {
        GROWTH: words & (LOSSES | _GRADIENTS | _ESTIMATES) and not words & {"explained", "episode"},
        COLLAPSE: "entropy" in words and not words & {"cross", *_FACTORS, *_NOT_THE_MEAN},
        KL_SPIKE: "kl" in words and not words & _FACTORS,
    }
    return [check for check in applies if applies[check]]


def _urgency(finding: Finding) -> tuple[int, int, bool]:
    is_loss = bool(set(words_of(metric_name(finding.evidence["series"]))) & LOSSES)
    rank = ("error", "warning", "note").index(finding.severity)
    return rank, finding.where.step or 0, not is_loss


def _folded(findings: list[Finding]) -> Finding:
    first, *rest = sorted(findings, key=_urgency)
    if not rest:
        return first
    names = [finding.evidence["series"] for finding in rest]
    also = f" Likewise: {', '.join(names[:4])}{f' and {len(names) - 4} more' * (len(names) > 4)}."
    return replace(first, message=first.message + also, evidence=first.evidence | {"also": names})


def _finding(
    check: Check, severity: Severity, name: str, step: float, message: str, fix: str
) -> Finding:
    words = f"{name} {message.replace('STEP', f'step {step:,.0f}')}."
    return check.finding(severity, words, fix, Where(step=int(step)), {"series": name})


def _nonfinite(name: str, words: set[str], series: Series, is_data: bool) -> Finding | None:
    bad = ~np.isfinite(series.values)
    if not bad.any():
        return None
    nan, started = np.isnan(series.values), np.logical_or.accumulate(~bad)
    is_loss = bool(words & LOSSES) and "explained" not in words
    # Before its first value, a series is often NaN, and a running extreme infinite.
    counts = bad & started if started[-1] or not is_loss else bad
    counts = counts & ~(nan & _between_turns(nan))
    at = int((counts if counts.any() else bad).argmax())
    check = NAN if nan[at] else INF
    value, step = series.values[at], series.steps[at]
    outages = int((np.diff(counts.astype(int), prepend=0) == 1).sum())
    recovers = not bad[-3:].all()
    severity: Severity = "note"
    if not counts.any():
        fix = "Loggers write this while there is no value yet, as before an episode has finished."
    elif words & _GRADIENTS and not is_loss and recovers:
        fix = "A mixed-precision scaler skips such steps. Without one, clip the gradients."
    elif not is_loss and (words & _STATISTICS or (words & _RETURNS and nan[at])):
        fix = "Loggers write this when it is undefined, as when no episode has finished."
    elif outages > 3 and recovers and nan[counts].all():
        severity, fix = "warning", "It recovers each time, so NaN may only mean no update there."
    else:
        vital = is_data or is_loss or words & (_GRADIENTS | _ESTIMATES | _INTERNALS | _RETURNS)
        severity = "error" if vital else "warning"
        fix = _WATCH
    tally = f"{int(bad.sum()):,} of its {len(bad):,} points are not finite"
    return _finding(check, severity, name, step, f"is first {value} at STEP; {tally}", fix)


def _empty(
    name: str, words: set[str], series: Series, cells: EmptyCells, is_data: bool
) -> Finding | None:
    """Judges the empty cells of a series' column, for pandas writes NaN as one."""
    assert series.cells
    table, column = series.cells
    is_loss = bool(words & LOSSES) and "explained" not in words
    is_setting = _leaf(name, series) & (_SETTINGS - {"alpha"} if is_loss else _SETTINGS)
    if is_setting or words & _CONFIGURATION or is_bookkeeping(column):
        return None
    of_episodes = not is_loss and bool(words & (_STATISTICS | _RETURNS | EVALUATION))
    vital = not of_episodes and bool(words & (_GRADIENTS | _ESTIMATES | _INTERNALS | _ADVANTAGES))
    fix = f"pandas writes NaN as an empty cell or null. {_WATCH}"
    severity: Severity
    if not len(series.values):
        if not (is_loss or vital) or words & EVALUATION:
            return None
        severity = "error" if is_loss and len(table.steps) > 2 else "warning"
        message = "is empty in every row, from STEP on"
        fix = f"Unless training has yet to begin, it is NaN: {fix}"
        return _finding(NAN, severity, name, table.steps[0], message, fix)
    if len(series.values) < (1 if is_loss and not words & EVALUATION else 3):
        return None
    gaps = cells.gaps(column)
    count = int(gaps.lost.sum())
    if not count:
        if not (gaps.uneven and is_loss):
            return None
        message = (
            "has empty cells at uneven intervals after STEP, so a NaN among them would not show"
        )
        fix = 'Have NaN written out, as with to_csv(na_rep="nan") for a loss that is in every row.'
        return _finding(NAN, "note", name, series.steps[0], message, fix)
    step = table.steps[gaps.lost.argmax()]
    if gaps.to_the_end and count > 1 + gaps.recoveries:
        message = f"stops while the log goes on: from STEP, it lacks {count:,} values"
        severity = "error" if gaps.certain and (is_loss or vital) else "warning"
        severity = "note" if of_episodes else severity
    elif is_loss or (vital and not words & _GRADIENTS) or (is_data and not of_episodes):
        message = f"is empty where a value was due: first at STEP, in {count:,} of its rows"
        sure = is_loss and gaps.certain and 0 < gaps.recoveries <= 3 and not words & EVALUATION
        severity = "error" if sure else "warning"
    else:
        return None
    if severity != "error":
        fix = f"If it was not left out on purpose, it is NaN: {fix}"
    return _finding(NAN, severity, name, step, message, fix)


def _between_turns(nan: Any) -> Any:
    """Finds the rows without a value by design, as where a loss comes at every tenth only."""
    given = np.flatnonzero(~nan)
    gaps = np.diff(given)
    period = int(np.gcd.reduce(gaps)) if len(gaps) >= 3 else 1
    return (np.arange(len(nan)) - given[:1].sum()) % period != 0


def _steady(values: Any) -> Any:
    """Returns a running median of three, which one odd point does not move."""
    padded = np.concatenate([values[:1], values, values[-1:]])
    before, here, after = padded[:-2], padded[1:-1], padded[2:]
    return np.maximum(np.minimum(before, here), np.minimum(np.maximum(before, here), after))


def _explosion(name: str, series: Series) -> Finding | None:
    sizes = _steady(np.abs(series.values))
    early = sizes[: max(2, len(sizes) // 10)]
    usual = max(float(np.quantile(early, 0.9)), 1.0)
    beyond = sizes > GROWTH_IN_A_LOG * usual
    # A loss that rose once rewards were found, and has settled since, is healthy.
    late = sizes[-max(2, len(sizes) // 10) :].max()
    if not beyond.any() or (late < 0.1 * sizes.max() and sizes.max() < GROWTH_IN_A_LOG**2 * usual):
        return None
    return _finding(
        GROWTH,
        "warning",
        name,
        series.steps[beyond.argmax()],
        f"explodes: from about {np.median(early):.3g} to {sizes.max():.3g}, passing "
        f"{GROWTH_IN_A_LOG * usual:.3g} at STEP",
        "Lower the learning rate, clip the gradients, and check the scale of the rewards.",
    )


def _collapse(name: str, series: Series) -> Finding | None:
    values = _steady(series.values)
    if (
        leaf_words(series.own_name or name)[-1:] == ["loss"] and values[0] < 0
    ):  # Stable-Baselines3 logs its negative.
        values = -values
    start = float(values[: max(2, len(values) // 10)].max())
    gone = values < min(ENTROPY_OF_ITS_START * start, max(0.03, 0.01 * start))
    # A density's entropy goes below 0 in good health; that of discrete actions cannot.
    if start < 0.1 or not gone[-2:].all() or values.min() < -0.01:
        return None
    return _finding(
        COLLAPSE,
        "warning",
        name,
        series.steps[len(gone) - gone[::-1].argmin()],
        f"shows the entropy falling from {start:.3g} to {values[-1]:.3g}: from STEP on, the "
        "policy no longer explores",
        "Unless the task is solved by then, raise the entropy bonus or lower the learning rate.",
    )


def _unless_solved(collapse: Finding, entropy: str, series: Mapping[str, Series]) -> Finding:
    """Makes it a note if the same run's return has risen and stays at its top."""

    def run_of(name: str) -> str:
        return name.removesuffix(series[name].own_name or name)

    outcomes = {
        name: _finite(series[name]).values
        for name, words in _words(series).items()
        if words & _OUTCOMES and run_of(name) == run_of(entropy)
        if not words & (LOSSES | _NOT_THE_MEAN | _CONFIGURATION | _FACTORS | {"max", "best", "len"})
    }
    courses = {name: _course(values) for name, values in outcomes.items() if len(values) >= 4}
    risen = [name for name, course in courses.items() if course == "top"]
    if not risen or "fallen" in courses.values():
        return collapse
    message = f"{collapse.message} {risen[0]} has risen and stays at its top, as in a solved task."
    fix = "If a higher return is possible, raise the entropy bonus."
    return replace(collapse, severity="note", message=message, fix=fix)


def _course(returns: Any) -> str:
    """Says whether they end at the `top` after a rise, have `fallen` from it, or are `flat`."""
    width = max(1, len(returns) // 10)
    means = np.convolve(returns, np.ones(width) / width, "valid")
    noise = 3 * float(np.abs(np.diff(returns)).mean()) / np.sqrt(width)
    start = min(means[0], float(returns[: max(1, width // 2)].mean()))
    if means.max() - means[-1] > max(0.1 * np.ptp(means), noise):
        return "fallen"
    return "top" if means[-1] - start > noise else "flat"


def _kl_spike(name: str, series: Series) -> Finding | None:
    usual = float(np.median(np.abs(series.values)))
    spikes = series.values > max(_KL_LIMIT, _KL_RATIO * usual)
    if not spikes.any():
        return None
    return _finding(
        KL_SPIKE,
        "warning",
        name,
        series.steps[spikes.argmax()],
        f"spikes to {series.values[spikes.argmax()]:.3g} at STEP, against a median of {usual:.3g}"
        + f"; {int(spikes.sum()):,} points do so" * bool(spikes.sum() > 1),
        "One update moved the policy far. Lower the learning rate or the epochs, or limit the KL.",
    )


_TRENDS: dict[Check, Callable[[str, Series], Finding | None]] = {
    GROWTH: _explosion,
    COLLAPSE: _collapse,
    KL_SPIKE: _kl_spike,
}
