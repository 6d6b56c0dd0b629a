"""The known ways in which a scoring distribution differs from the drawing one."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.findings import Severity
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import Floats, called_in, is_square, other_operand
from workbench.watching.rules.sampling.pairs import Kept, Pairs
from workbench.watching.sites import Site

FEWEST_ROWS = 4
_IMPOSSIBLE = -15.5  # `Categorical` clamps a probability of 0 to float32's epsilon.
_LOST = 0.01


class Slip(NamedTuple):
    """A difference that fits. Without a `site`, the line that scores the actions is blamed."""

    name: str
    severity: Severity
    message: str
    fix: str
    site: Site | None
    evidence: dict[str, Any]
    locate: Callable[[Blame], Site | None] | None = None


class Row(NamedTuple):
    """One action's two distributions: as log-probabilities, or as a Gaussian's deviations."""

    draw: Kept
    drawn: Floats
    scored: Floats
    action: int = 0


def discrete_rows(pairs: Pairs) -> list[Row]:
    """Where several draws may be a row's own, the one that differs least stands for it."""
    known = ((row, pairs.candidates(row)) for row in np.flatnonzero(pairs.paired).tolist())
    found = list(islice((each for each in known if each[1]), min(64, pairs.most_tables)))
    rows = []
    for (row, them), scored in zip(
        found, pairs.log_probs(np.array([row for row, _ in found], int)), strict=True
    ):
        odds = [(draw, p / p.sum()) for draw, p in them if p.shape == scored.shape]
        if odds:
            draw, probs = min(odds, key=lambda each: np.abs(each[1] - np.exp(scored)).sum())
            rows.append(Row(draw, np.log(probs + 1e-300), scored, int(pairs.actions[row, 0])))
    return rows


def _centred(rows: list[Row]) -> tuple[Floats, Floats]:
    """The scoring and the drawing logits of the actions that both sides allow."""
    scored: list[Floats] = []
    drawn: list[Floats] = []
    for row in rows:
        both = (row.drawn > _IMPOSSIBLE) & (row.scored > _IMPOSSIBLE)
        for kept, side in ((scored, row.scored[both]), (drawn, row.drawn[both])):
            kept.append(side - side.sum() / max(1, len(side)))
    return np.concatenate(scored), np.concatenate(drawn)


def _gaps(rows: list[Row]) -> Floats:
    return np.array([row.scored[row.action] - row.drawn[row.action] for row in rows])


def differ(rows: list[Row], is_coarse: bool) -> bool:
    return bool(np.abs(_gaps(rows)).max() > (0.1 if is_coarse else 1e-3))


def temperature(pairs: Pairs, rows: list[Row], has_environment: bool) -> Slip | None:
    """The logits must be in proportion, and by just the factors that the two sides apply."""
    drawing, scoring = rows[-1].draw.treatment, pairs.treatment
    (drawn_with, drawn_at), (scored_with, scored_at) = (
        drawing.temperature(scoring),
        scoring.temperature(drawing),
    )
    if rows[-1].draw.how == "outside" and not drawn_at:
        return None  # NumPy may have applied it.
    scored, drawn = _centred(rows)
    factor = scored_with / drawn_with
    if abs(np.log(factor)) < 0.02 or not scored.any():
        return None
    if not np.linalg.norm(drawn - factor * scored) < 0.25 * np.linalg.norm(drawn - scored):
        return None
    fitted = float(scored @ scored / (scored @ drawn)) * scored_with
    gaps, where = _gaps(rows), drawn_at or rows[-1].draw.site
    message = (
        f"Actions are drawn at a temperature of {fitted:.3g} ({where.label}), but scored at "
        f"{scored_with:.3g}. In {len(rows)} rows, the probability that scores an action is "
        f"{np.exp(gaps.min()):.4g} to {np.exp(gaps.max()):.4g} times the one that it was drawn "
        "with, so the gradient is that of another policy."
    )
    site = scored_at or (drawn_at if has_environment else None)
    evidence = {"drawn_temperature": fitted, "scored_temperature": scored_with}
    fix = "Divide the logits by the same temperature when drawing and when scoring."
    return Slip("temperature", "error", message, fix, site, evidence)


def mask(pairs: Pairs, rows: list[Row], has_environment: bool) -> Slip | None:
    draw, scoring = rows[-1].draw, pairs.treatment
    masked_at, when_drawing = draw.treatment.masked_at or scoring.masked_at, not scoring.masked_at
    if not masked_at or (draw.treatment.masked_at and scoring.masked_at):
        return None
    if draw.how == "outside" and not when_drawing:
        return None  # NumPy may have applied it.
    lost, is_no_tail = [], 0
    for row in rows:
        masked, whole = (row.drawn, row.scored) if when_drawing else (row.scored, row.drawn)
        gone = masked <= _IMPOSSIBLE
        lost.append(np.exp(whole[gone]).sum())
        # Top-k and top-p sampling leave out only the least likely.
        slack = 0.1 if pairs.is_coarse else 1e-5
        is_no_tail += lost[-1] > _LOST and whole[gone].max() > whole[~gone].min() + slack
    scored, drawn = _centred(rows)
    if is_no_tail < 2 or np.abs(drawn - scored).mean() > (0.05 if pairs.is_coarse else 1e-3):
        return None
    does, lacks = ("drawn", "scored") if when_drawing else ("scored", "drawn")
    message = (
        f"Actions are {does} with a mask ({masked_at.label}), but {lacks} without it. In "
        f"{len(rows)} rows, the masked actions then have {np.mean(lost):.0%} of the probability on "
        f"average, and up to {max(lost):.0%}."
    )
    fix = "Keep the mask with each row, and apply it both when drawing and when scoring."
    site = None if when_drawing else draw.treatment.normalised_at or draw.site
    severity: Severity = "error" if has_environment else "warning"
    return Slip("mask", severity, message, fix, site, {"masked_probability": float(np.mean(lost))})


def _neighbours(pairs: Pairs, by: int, axis: int) -> tuple[Floats, Any]:
    """The actions so many places along that axis, and for which rows there is one."""
    shape = pairs.choice.output.shape[:-1]
    stride = shape[axis + 1 :].numel()
    place = pairs.rows // stride % shape[axis] + by
    exists = (place >= 0) & (place < shape[axis])
    other = np.where(exists, pairs.rows + by * stride, pairs.rows)
    return pairs.all_actions[other], exists & pairs.counted[other]


def shift(pairs: Pairs) -> Slip | None:
    """The token that was drawn from a row's distribution is scored by the row beside it."""
    for axis in reversed(range(pairs.choice.output.dim() - 1)):
        for by in (1, -1):
            actions, among = _neighbours(pairs, by, axis)
            if (count := int((among := among & pairs.seen).sum())) < 8:
                continue
            own, moved = (pairs.share_drawn(each, among) for each in (pairs.actions, actions))
            if moved >= 0.8 and moved - own >= max(0.2, 7 / count):
                message = (
                    f"Each token is scored by the logits of one position too "
                    f"{'late' if by > 0 else 'early'}. Of {count} rows, {moved:.0%} have the "
                    f"distribution that drew the {'next' if by > 0 else 'previous'} token, and "
                    f"only {own:.0%} one that drew their own."
                )
                fix = "The logits at position t predict token t + 1: use logits[:, :-1]."
                evidence = {"shift": by, "rows": count, "own": own, "shifted": moved}
                return Slip("shift", "error", message, fix, pairs.treatment.cut_at, evidence)
    return None


def padding(pairs: Pairs) -> Slip | None:
    """Runs of one token are trained, where other tokens were drawn and then thrown away."""
    undrawn = pairs.seen & ~pairs.paired
    tokens = np.unique(pairs.actions[undrawn])
    if len(tokens) != 1 or pairs.paired.sum() < 8 or pairs.choice.output.shape[-1] <= 4:
        return None
    # An end token that is forced at the length limit follows other tokens, and padding itself.
    before, is_counted = _neighbours(pairs, -1, max(0, pairs.choice.output.dim() - 2))
    if (undrawn & is_counted & (before[:, 0] == tokens[0])).sum() < 6:
        return None
    message = (
        f"Padding is trained as if the policy had chosen it: {undrawn.sum()} of {pairs.seen.sum()} "
        f"rows that get a gradient hold token {tokens[0]:.0f}, where another token was drawn."
    )
    fix = "Multiply each token's loss by a mask that is 0 after the end of its sequence."
    weighting = pairs.choice.weighting
    sums = weighting and pairs.graph.paths(
        weighting.entry, lambda link: link.entry.op.name in ("sum", "mean")
    )
    site = next((path[-1].entry.site for path in sums or ()), None)
    return Slip("padding", "error", message, fix, site, {"token": int(tokens[0])})


def dropout(pairs: Pairs, site: Site) -> Slip:
    message = (
        f"Dropout at {site.label} gives the pass that scores the actions another network than "
        f"drew them: only {pairs.seen.sum()} of {len(pairs.rows)} rows reach the last layer with "
        "the same features, although its weights are unchanged."
    )
    fix = "Remove it from the policy, or call .eval() for both passes."
    return Slip("dropout", "warning", message, fix, site, {})


def gaussian_rows(pairs: Pairs) -> list[Row]:
    if (deviations := _scored_deviations(pairs)) is None:
        return []
    return [
        Row(*them[0], deviations[pairs.rows[row]])
        for row in np.flatnonzero(pairs.paired)[:64]
        if (them := pairs.candidates(row)) and np.isfinite(deviations[pairs.rows[row]]).all()
    ]


def _scored_deviations(pairs: Pairs) -> Floats | None:
    """However it is written, the log-density holds the term −(action − mean)² / 2σ²."""
    choice, weighting = pairs.choice, pairs.choice.weighting
    if weighting is None or not is_square(square := weighting.start):
        return None
    term, difference = square.outputs[0], choice.entry.outputs[0]
    if not (measurable(term) and measurable(difference)) or term.shape != difference.shape:
        return None
    for entry, read, _ in weighting.path[:-1]:
        if entry.op.name == "exp" or called_in(entry) != called_in(square) == "log_prob":
            break
        if entry.op.name == "mean":
            return None
        if entry.op.name in ("mul", "div"):
            by = torch.as_tensor(other_operand(entry, read))
            if by.is_meta or (by.numel() > 1 and read.shape != term.shape):
                return None
            term = term * by if entry.op.name == "mul" else term / by
    deviations = (difference.double() ** 2 / (2 * term.abs())).sqrt()
    return np.asarray(deviations.reshape(choice.actions.shape).cpu().numpy())


def deviation(pairs: Pairs, rows: list[Row]) -> Slip | None:
    drawn, scored = (np.concatenate([row[side] for row in rows]) for side in (1, 2))
    if not (drawn > 0).all():
        return None
    logs, wanted = np.log(drawn), np.log(scored)
    gap, site = np.abs(logs - wanted).mean(), rows[-1].draw.site
    if gap < (0.03 if pairs.is_coarse else 1e-3):
        return None
    sizes = float(np.exp(logs.mean())), float(np.exp(wanted.mean()))
    evidence = dict(zip(("drawn_deviation", "scored_deviation"), sizes, strict=True))
    message = "Actions are drawn with a standard deviation of {:.4g}, but scored with {:.4g}. "
    message = message.format(*sizes)
    fix = "Use one standard deviation, and not its square, both to draw and to score."
    if np.abs(logs - 2 * wanted).mean() < 0.1 * gap:
        message += "The noise is scaled by the variance."
        return Slip("variance", "error", message, fix, site, evidence)
    if np.abs(2 * logs - wanted).mean() < 0.1 * gap:
        message += "The density takes the variance for the deviation."
        return Slip("variance", "error", message, fix, pairs.choice.entry.site, evidence)
    # A formula written by hand may have a coefficient of the loss in it.
    by_torch = called_in(pairs.choice.entry) == "log_prob"
    if by_torch and gap > 0.1 and np.std(logs - wanted) < 0.1 * gap:
        message += "So the gradient is that of another policy."
        return Slip("deviation", "warning", message, fix, site, evidence)
    return None
