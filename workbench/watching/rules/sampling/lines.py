"""Chooses the line to blame where acting and scoring differ."""

from workbench.watching.learning.calls import Call
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import Choice
from workbench.watching.rules.sampling.pairs import Pairs
from workbench.watching.rules.sampling.slips import Slip
from workbench.watching.sites import Site


def line_of(slip: Slip, update: UpdateRead, pairs: Pairs) -> Site:
    """A line that both passes run is not where they differ, so its caller is blamed."""
    site, draw = slip.site or _scoring_line(update, pairs), (pairs.makers() or pairs.draws)[-1]
    is_shared = site.key in pairs.treatment.lines & draw.treatment.lines
    scoring, acting = _call_of(update, pairs.origin.layer.index), _call_of(update, draw.index)
    if slip.name not in ("mask", "temperature") or not (is_shared and scoring and acting):
        return site
    acts_unmasked = slip.name == "mask" and not draw.treatment.masked_at
    wrong, other = (acting, scoring) if acts_unmasked else (scoring, acting)
    return next((Site(frame[1]) for frame in wrong.stack if frame not in other.stack), site)


def acting_call(update: UpdateRead, choice: Choice) -> Site | None:
    """Where the network behind that choice was called in the rollout."""
    graph = update.reading.graph
    heads = graph.heads(choice.output, choice.entry)
    for call in update.calls.present():
        if call.index <= graph.fresh_from and not heads.isdisjoint(call.outputs):
            site = update.calls.site_of(call, graph.update.site)
            return site if site.own else None
    return None


def _call_of(update: UpdateRead, layer: int) -> Call | None:
    """The forward pass that ran the layer at that place on the tape."""
    calls = (call for call in update.calls.present() if call.index <= layer + 3)
    return max(calls, key=lambda call: call.index, default=None)


def _scoring_line(update: UpdateRead, pairs: Pairs) -> Site:
    """The line that normalises the logits. If that is in a helper, the one that computed them."""
    site, layer = pairs.treatment.normalised_at or pairs.choice.entry.site, pairs.origin.layer
    call = _call_of(update, layer.index)
    if not call or not site.own or site.library:
        return site
    for code, _ in call.stack:
        inside = code.co_filename == site.own.file
        if inside and any(line == site.own.line for _, _, line in code.co_lines()):
            return site
    if any(
        step.site.key == site.key and step.site.module is not None for step in pairs.origin.steps
    ):
        return site
    graph = pairs.graph
    firsts = (e for e in graph.entries if e.index in graph.layers and 0 < call.index - e.index <= 3)
    return next(map(update.calls.caller_of, firsts), site)
