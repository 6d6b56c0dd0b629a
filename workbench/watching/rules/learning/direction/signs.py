"""Follows a sign from a policy's term to the loss, and finds the line where it goes wrong."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.learning.graph import (
    JOINS,
    Floats,
    Graph,
    Link,
    called_in,
    numbers,
    sign_of,
    slope,
)
from workbench.watching.learning.reading import Weighting, raw_forms
from workbench.watching.sites import Site


@dataclass
class Score:
    """What a weight was made from, before it was centred, scaled or negated on the tape."""

    values: Any
    steps: list[tuple[Entry, int]]
    """The operations from there to the weight, each with its slope."""
    push: int
    """+1 if the loss makes an action likelier the higher its score is, −1 if rarer."""

    @classmethod
    def of(cls, graph: Graph, weighting: Weighting, descent: int) -> "Score":
        factor, steps = weighting.factor, []
        forms = raw_forms(graph, factor) if isinstance(factor, torch.Tensor) else []
        for later, earlier in pairwise(forms):
            if maker := graph.tape.maker(later):
                steps.append((maker, slope(maker, earlier) or int(not earlier.is_floating_point())))
        push = -sign_of(graph.gradient(weighting.entry)) * weighting.path[-1].sign * descent
        push *= int(np.prod([turn for _, turn in steps]))
        return cls(forms[-1] if forms else factor, steps[::-1], push)

    @property
    def has_baseline(self) -> bool:
        return any(entry.op.name in ("sub", "rsub") for entry, _ in self.steps)

    def for_each_weight(self, weighting: Weighting) -> Floats:
        values, shape = self.values, weighting.entry.outputs[0].shape
        if isinstance(weighting.factor, torch.Tensor):
            values = values.reshape(weighting.factor.shape).expand(shape)
        flat = numbers(values)
        return np.resize(np.nan if flat is None else flat, len(weighting.weights))


def line_of_sign(graph: Graph, weighting: Weighting, score: Score) -> Site:
    """Where a sign is turned once too often, or else where the missing minus belongs."""
    turns = [entry for entry, turn in score.steps if turn < 0]
    if reversed_baseline := [entry for entry in turns if entry.op.name in ("sub", "rsub")]:
        return reversed_baseline[0].site
    path = [weighting.path[-1], *graph.path_to_loss(weighting.entry)]
    # A density that is written by hand has signs of its own.
    own = weighting.path[:-1] if weighting.start.op.name != "pow" else []
    own = [link for link in own if link.entry.site.key != weighting.start.site.key]
    turns += [k.entry for k in own if slope(k.entry, k.read) < 0 and not called_in(k.entry)]
    if turns and not any(slope(link.entry, link.read) < 0 for link in path[1:]):
        return max(turns, key=lambda entry: entry.index).site
    return line_on(path, one_at_a_time=len(weighting.weights) == 1)


def line_on(path: list[Link], one_at_a_time: bool = False) -> Site:
    """The last line at which a term's sign is turned, or else on which it is still by itself."""
    if turns := [link for link in path[1:] if slope(link.entry, link.read) < 0]:
        return turns[-1].entry.site
    for before, link in pairwise(path):
        entry = link.entry
        if entry.op.name in JOINS and one_at_a_time:
            return before.entry.site
        has_other = any(read is not link.read and read.requires_grad for read in entry.inputs)
        if entry.op.name in ("add", "sub") and has_other:
            return before.entry.site if link.read.numel() == 1 else entry.site
    return path[-1].entry.site
