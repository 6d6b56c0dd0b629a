"""Finds an actor's term that also trains the critic, in a loss that has both their terms."""

from collections import Counter
from typing import Any

import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.events import on
from workbench.watching.learning.graph import Graph
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.rule import Rule
from workbench.watching.rules.optimiser.checks import LOOP

_UPDATES = 3


class JoinedLosses(Rule):
    """Looks for Σ π × Q, where the loss raises a Q that it also fits to a target.

    A conservative critic lowers that sum, and a target that holds it goes through a square.
    """

    def setup(self) -> None:
        self._seen: Counter[Any] = Counter()

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        graph, regressions = update.reading.graph, update.reading.regressions
        if update.descent != 1 or not regressions:
            return
        products = [entry for entry in graph.differentiated if _is_product_of_tables(entry)]
        for product in (entry for entry in products if entry.site.module is None):
            for odds, values in (product.inputs, product.inputs[::-1]):
                if odds.min() < 0 or ((odds.sum(-1) - 1).abs() > 1e-3).any():
                    continue
                critic = _trained_heads(graph, values, product) - graph.heads(odds, product)
                fits = (r for r in regressions if critic & graph.heads(r.prediction, r.entry))
                if (fit := next(fits, None)) and (push := _push(graph, product, values)):
                    self._count(product, fit.entry, push)

    def _count(self, product: Entry, fit: Entry, push: float) -> None:
        self._seen[key := product.site.key] += 1
        if self._seen[key] == _UPDATES:
            message = (
                "The actor's term weights the critic's values by the policy's probabilities, and "
                f"its gradient reaches the critic too. So the loss that fits them at "
                f"{fit.site.label} also raises them all, with slopes that add up to {push:.3g}."
            )
            fix = "Detach the critic's values in the actor's term."
            self.report(LOOP, "warning", message, fix, product.site, {"slip": "leaked"}, key)


def _is_product_of_tables(entry: Entry) -> bool:
    if entry.op.name != "mul" or entry.op.writes or len(entry.inputs) != 2:
        return False
    one, other = entry.inputs
    learn = all(measurable(table) and table.requires_grad for table in entry.inputs)
    return learn and one.shape == other.shape and one.dim() > 1 and one.shape[-1] > 1


def _trained_heads(graph: Graph, tensor: torch.Tensor, reader: Entry) -> set[int]:
    """As `Graph.heads`, but only the weights that its gradient reaches."""
    heads: set[int] = set()
    seen: set[Entry] = set()
    waiting = [(tensor, reader)]
    while waiting:
        for entry in set(graph.sources(*waiting.pop())) - seen:
            seen.add(entry)
            learning = [read for read in entry.inputs if read.requires_grad]
            if entry.index in graph.layers:
                weights = map(graph.weight_behind, learning)
                heads.update(memory_of(w) for w in weights if w is not None and w.dim() > 1)
            elif entry.outputs[0].requires_grad:
                waiting += [(read, entry) for read in learning]
    return heads


def _push(graph: Graph, product: Entry, values: torch.Tensor) -> float:
    """How hard the loss raises the values through that product; 0 unless it only raises them."""
    gradient = graph.trace.gradient_through(product.outputs[0], values)
    if not measurable(gradient) or gradient.max() > 0 or not graph.path_to_loss(product):
        return 0.0
    return -float(gradient.sum())
