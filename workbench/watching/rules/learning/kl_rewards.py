"""Finds a KL term that is put into the rewards with the wrong sign, from the operations alone."""

from typing import NamedTuple

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.learning.graph import Graph, other_operand, slope
from workbench.watching.learning.reading import Weighting
from workbench.watching.sites import Site

_PASSES_ON = {
    *("index", "index_select", "index_put", "scatter", "scatter_add", "gather", "copy"),
    *("stack", "cat", "flip", "cumsum", "where", "masked_fill"),
}

_Path = list[tuple[Entry, torch.Tensor, int]]
"""Operations, each with the operand that leads to it and the sign that it gives to that."""


class KlReward(NamedTuple):
    """A term log π − log π_ref in the rewards."""

    coefficient: float
    """What the reward gains with each nat. A penalty's is negative."""
    site: Site


def kl_reward(graph: Graph, weighting: Weighting) -> KlReward | None:
    """Returns the term, if the policy is pushed towards rewards that rise or fall with it."""
    factor, use = weighting.factor, weighting.entry
    if not measurable(factor) or weighting.weights.size != use.outputs[0].numel():
        return None
    entries, policy = graph.behind(factor, use), _origin(graph, weighting.path[-1].read, use)[0]
    for gap in entries:
        if not (order := _order(graph, gap, policy)):
            continue
        path = _shortest_path(graph, gap, [*entries, use])
        join = next((i for i, (e, _, _) in enumerate(path) if e.op.name in ("add", "sub")), None)
        if join is None:
            continue
        term, rest = path[: join + 1], path[join + 1 : -1]
        pushed = factor.detach().expand(use.outputs[0].shape).cpu().double().numpy().ravel()
        if np.prod([sign for *_, sign in rest]) * (weighting.weights @ pushed) <= 0:
            continue  # It is a cost, or the whole loss has the wrong sign.
        size, site = 1.0, term[-1][0].site
        for entry, read, _ in term:
            other = other_operand(entry, read) if entry.op.name == "mul" else None
            if isinstance(other, float) or (measurable(other) and other.numel() == 1):
                size, site = size * abs(float(other)), entry.site
        turn = int(np.prod([sign for *_, sign in term]))
        return KlReward(order * turn * size, gap.site if order < 0 else site)
    return None


def _order(graph: Graph, entry: Entry, policy: set[int]) -> int:
    """+1 for log π − log π_ref, −1 for the reverse, and 0 for any other operation."""
    sides = entry.inputs
    if entry.op.name != "sub" or len(sides) != 2 or not all(map(measurable, sides)):
        return 0
    if sides[0].shape != sides[1].shape or any(side.dim() not in (1, 2) for side in sides):
        return 0
    heads, operations = zip(*(_origin(graph, side, entry) for side in sides), strict=True)
    order = (heads[0] <= policy) - (heads[1] <= policy)
    if not (order and all(heads)) or heads[0] & heads[1]:
        return 0
    for side, made_by in zip(sides, operations, strict=True):
        if not made_by & {"log_softmax", "logsumexp", "log"} or side.max() > 1e-4:
            return 0
    return int(order)


def _origin(graph: Graph, tensor: torch.Tensor, reader: Entry) -> tuple[set[int], set[str]]:
    """Returns the weights of the last layers behind it, and the names of the operations since.

    Tokens and masks are not followed, as they always lead to the policy that drew them.
    """
    weights: set[int] = set()
    seen: dict[int, str] = {}
    waiting = list(graph.sources(tensor, reader))
    while waiting:
        if (entry := waiting.pop()).index in seen:
            continue
        seen[entry.index] = entry.op.name.strip("_")
        if entry.index in graph.layers:
            weights.update(map(memory_of, graph.weights_of(entry)))
            continue
        for read in entry.inputs:
            waiting += graph.sources(read, entry) if read.is_floating_point() else []
    return weights, set(seen.values())


def _shortest_path(graph: Graph, start: Entry, entries: list[Entry]) -> _Path:
    """Returns the way to the last entry. Longer ones lead through means and baselines."""
    paths: dict[int, _Path] = {start.index: []}
    for entry in entries:
        ways = []
        for read in entry.inputs:
            for source in graph.sources(read, entry):
                if source.index not in paths:
                    continue
                if entry.op.name in ("exp", "expm1"):
                    return []  # Such an estimate of the divergence rises on both sides of 0.
                passes = entry is entries[-1] or entry.op.name in _PASSES_ON
                if sign := int(read.is_floating_point()) if passes else slope(entry, read):
                    ways.append([*paths[source.index], (entry, read, sign)])
        if ways:
            paths[entry.index] = min(ways, key=len)
    return paths.get(entries[-1].index, [])
