"""Tells whether a ratio differs from 1 by design: a running normaliser, or noise as in RPO.

To find one is not enough, since a fault may lie beside it. So the ratio is computed again, with
the rollout's statistics and without the noise, and must then be 1.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import Update, is_weight
from workbench.watching.rules.ratio.normalisers import Normaliser
from workbench.watching.rules.ratio.rescoring import Changes, Rescoring
from workbench.watching.sites import Site

# Where the statistics are only guessed at, this share of the samples must agree. A normaliser's
# clipping cannot be undone from its output.
_MOST = 0.9
_STATES_FOR_A_RANGE = 16
_ALIKE = 3
_UNMOVED = 2e-6
_MAX_NOISE_OPS, _MAX_JITTERS = 12, 4


class Jitter(NamedTuple):
    """Noise that is added to what the network gives."""

    site: Site
    drawn_by: Entry
    removal: Changes
    in_rollout: bool
    """Whether that line also drew noise while acting, which cannot be undone."""


class Design(NamedTuple):
    """A normaliser or a jitter, and how well it accounts for a ratio that is not 1."""

    outcome: Literal["explains", "may explain", "does not explain"]
    gap: torch.Tensor
    """The log-ratios that are left with the design undone."""
    normaliser: Normaliser | None = None
    jitter: Jitter | None = None


def explain(
    rescoring: Rescoring,
    on_tape: Normaliser | None,
    guesses: Iterable[Normaliser],
    jitters: list[Jitter],
    differs: Callable[[torch.Tensor], bool],
) -> Design:
    """The design that accounts best for the ratio. `guesses` are tried if none is on the tape."""
    best = Design("does not explain", rescoring.gap)
    if (rescoring.gap.abs() < _UNMOVED).float().mean() > 0.5:
        guesses = ()  # Statistics would have moved nearly all, and a guess may fit a few by chance.
    for normaliser in [on_tape, None] if on_tape else [None, *guesses]:
        for jitter in [None, *jitters]:
            if not (normaliser or jitter):
                continue
            design = _undo(rescoring, normaliser, jitter, differs)
            if design.outcome == "explains":
                return design
            if normaliser and normaliser.variables and design.outcome == "does not explain":
                continue  # a wrong guess
            best = min(best, design, key=_doubt)
        if normaliser and not normaliser.complete and best.outcome == "may explain":
            break
    return best


def _doubt(design: Design) -> tuple[bool, float]:
    return design.outcome == "does not explain", float(design.gap.abs().quantile(0.5))


def _undo(
    rescoring: Rescoring,
    normaliser: Normaliser | None,
    jitter: Jitter | None,
    differs: Callable[[torch.Tensor], bool],
) -> Design:
    removal = jitter.removal if jitter else {}
    states = normaliser.states if normaliser else [{}]
    if normaliser and not normaliser.complete:
        states = states[:: 1 + len(states) // _STATES_FOR_A_RANGE]
    trials = [state | removal for state in states]
    guessed = bool(normaliser and normaliser.variables)
    gaps = []
    if rescoring.is_faithful(max(trials, key=len)):
        gaps = [gap for changes in trials if (gap := rescoring.gap_with(changes)) is not None]
    if len(gaps) < len(trials):
        is_there = not guessed and (not jitter or jitter.drawn_by.op.draws)
        return Design(
            "may explain" if is_there else "does not explain", rescoring.gap, normaliser, jitter
        )
    # Statistics may move at each step of a rollout, so each sample gets the state that suits it.
    table = torch.stack(gaps).nan_to_num(torch.inf)
    left = table.gather(0, table.abs().argmin(0, keepdim=True))[0]
    counted = left
    if guessed:  # The guess leaves out the normaliser's epsilon.
        slack = 0.05 * rescoring.gap.abs().median() / len(trials)
        counted = (left.abs() - slack).clamp_min(0).sort().values[: 1 + int(_MOST * len(left))]
    if not differs(counted):
        return Design("explains", left, normaliser, jitter)
    if normaliser and not normaliser.complete and len(trials) > 1:
        # The states that were not seen lie about between those that were.
        present = rescoring.gap_with(removal) if removal else rescoring.gap
        table = table if present is None else torch.cat([table, present[None]])
        if (left.abs() <= table.amax(0) - table.amin(0)).float().mean() >= _MOST:
            return Design("may explain", left, normaliser, jitter)
    if jitter and jitter.in_rollout and not guessed:
        # What is left should be about as large as the effect of the update's own noise.
        noisy = rescoring.gap_with(states[0]) if states[0] else rescoring.gap
        if noisy is not None and left.abs().mean() <= _ALIKE * (noisy - gaps[0]).abs().mean():
            return Design("may explain", left, normaliser, jitter)
    return Design("does not explain", left, normaliser, jitter)


def jitters_in(
    update: Update, entries: list[Entry], drew_before: Callable[[Entry], bool]
) -> list[Jitter]:
    """Each sum of a tensor that has gradients and of noise alone, and then all of them at once."""
    found = []
    for entry in entries:
        if entry.op.name not in ("add", "sub") or len(entry.inputs) != 2 or entry.site.through:
            continue
        for at, noise in enumerate(entry.inputs):
            if noise.requires_grad or not entry.inputs[1 - at].requires_grad:
                continue
            if draw := _draw_behind(update, noise, entry.index):
                removal = {(entry.index, at): torch.zeros_like(noise)}
                found.append(Jitter(entry.site, draw, removal, drew_before(draw)))
    found = found[:_MAX_JITTERS]
    if len(found) > 1:
        removal = {key: zeros for jitter in found for key, zeros in jitter.removal.items()}
        found.append(found[0]._replace(removal=removal))
    return found


def _draw_behind(update: Update, noise: torch.Tensor, before: int) -> Entry | None:
    """Where it was drawn or came from NumPy, if it is noise about 0 that no network shaped."""
    made = update.tape.ancestry(noise, before)
    if not measurable(noise) or len(made) > _MAX_NOISE_OPS:
        return None
    if any(is_weight(read) for entry in made for read in entry.inputs):
        return None
    parts = [noise, *(read for entry in made for read in entry.inputs)]
    if draw := next(filter(None, map(update.draw_of, parts)), None):
        return draw
    # Unlike a mask or an offset, noise has another value in each place.
    varied = noise.numel() > 3 and len(noise.unique()) > 0.9 * noise.numel()
    centred = varied and noise.mean().abs() < 4 * noise.std() / noise.numel() ** 0.5
    return made[0] if centred and made and made[0].op.name.startswith("lift_fresh") else None
