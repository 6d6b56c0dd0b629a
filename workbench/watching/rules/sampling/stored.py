"""Finds a Gaussian that scores a squashed, scaled or clipped form of what it drew."""

from functools import partial

import numpy as np

from workbench.core.findings import Severity
from workbench.watching.learning.blame import Blame, nearest
from workbench.watching.learning.graph import Floats, numbers
from workbench.watching.rules.sampling.pairs import Pairs
from workbench.watching.rules.sampling.slips import Slip
from workbench.watching.sites import Site

_FEWEST_ROWS, _FEWEST_CHANGED = 8, 3
_CLOSE, _CHANGED = 1e-4, 0.01
_LONGEST_CALL = 40


def changed_form(pairs: Pairs) -> Slip | None:
    """Both sides must have the same mean, or else the whole Gaussian may have been rescaled."""
    if (pairs.paired == pairs.seen).all() or (means := numbers(pairs.choice.output)) is None:
        return None
    rows, drawn, drawn_means = pairs.sole_draws()
    if len(rows) < _FEWEST_ROWS or means.size != pairs.all_actions.size:
        return None
    scored, means = pairs.actions[rows], means.reshape(pairs.all_actions.shape)[pairs.rows[rows]]
    gaps = np.abs(scored - drawn)
    is_same = np.allclose(means, drawn_means, 0, 0.02 if pairs.is_coarse else _CLOSE)
    if not is_same or (gaps > _CHANGED).sum() < _FEWEST_CHANGED:
        return None
    if not (form := _form_of(scored, drawn)):
        return None
    message = (
        f"The Gaussian scores a {form} form of the action that it drew: "
        f"{(gaps > _CHANGED).any(1).sum()} of {len(rows)} rows differ, by up to {gaps.max():.3g}. "
        "So the gradient is that of another policy."
    )
    fix = "Store and score the action as it was drawn. Change only the environment's copy."
    severity: Severity = "warning" if form == "clipped" else "error"
    maker = pairs.graph.maker(pairs.choice.given, pairs.choice.entry)
    ratio = pairs.choice.weighting and pairs.choice.weighting.ratio
    changer = maker if maker and maker.op.pointwise else None
    site = (changer or (ratio or pairs.choice).entry).site
    forms = (scored,) if changer else (scored, drawn)
    locate = partial(_line_that_stored, [each[gaps > _CHANGED] for each in forms])
    return Slip(form, severity, message, fix, site, {"largest_change": float(gaps.max())}, locate)


def _form_of(scored: Floats, drawn: Floats) -> str | None:
    """Each form may have been scaled and shifted afterwards, to the bounds of each dimension."""
    columns = list(zip(scored.T, drawn.T, strict=True))
    if all(_is_linear(after, before) for after, before in columns):
        return "scaled"
    for steepness in (1, 0.5):  # tanh, and the sigmoid
        if all(_is_linear(after, np.tanh(steepness * before)) for after, before in columns):
            return "squashed"
    return "clipped" if all(_is_clipped(*column) for column in columns) else None


def _is_linear(after: Floats, before: Floats) -> bool:
    basis = np.stack([before, np.ones_like(before)], 1)
    if not (np.isfinite(basis).all() and np.ptp(after) > 0):
        return False
    left = after - basis @ np.linalg.lstsq(basis, after, rcond=None)[0]
    return bool(np.abs(left).max() < _CLOSE * np.ptp(after))


def _is_clipped(after: Floats, before: Floats) -> bool:
    low, high = after.min(), after.max()
    inside = (low < after) & (after < high)
    if inside.sum() < _FEWEST_CHANGED or not _is_linear(after[inside], before[inside]):
        return False
    line = np.polyval(np.polyfit(before[inside], after[inside], 1), before)
    return bool(np.abs(line.clip(low, high) - after).max() < _CLOSE * (high - low))


def _line_that_stored(forms: list[Floats], blame: Blame) -> Site | None:
    """The store that writes the scored values. The trail does not look inside the script's own
    objects, so next comes a store that reads them, and last one that reads the drawn values.
    """
    searches = [(forms[0], True), *((form, False) for form in forms)]
    return next(filter(None, (_store_of(*search, blame) for search in searches)), None)


def _store_of(wanted: Floats, is_written: bool, blame: Blame) -> Site | None:
    """The statement of the rollout that puts such values away. If that is in a function which takes
    no step, such as a buffer's method, it is the call.
    """
    wanted, statements, votes = np.unique(wanted), blame.statements, []
    after_steps = (statements[place - 1] for place, _ in blame.marks if place)
    stepping = min((statement.depth for statement in after_steps), default=0)
    for place, statement in enumerate(statements[: blame.after_last_step]):
        handled = statement.writes if is_written else statement.reads
        arrays = map(blame.flat, handled.values()) if statement.stores else ()
        if any((nearest(wanted, values, 1e-7) >= 0).any() for values in arrays):
            earlier = reversed(statements[max(0, place - _LONGEST_CALL) : place + 1])
            votes.append(next((each for each in earlier if each.depth <= stepping), statement).site)
    return max(votes, key=votes.count) if votes else None
