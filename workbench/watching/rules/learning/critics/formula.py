"""What the tape shows of a bootstrap, beyond its numbers: its gradient, entropy and next action."""

from collections import Counter

import numpy as np

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.learning.accusing import Fault
from workbench.watching.learning.bootstrap import Bootstrap
from workbench.watching.learning.graph import Graph, numbers
from workbench.watching.rules.learning.checks import TARGET
from workbench.watching.rules.learning.critics.batch import Batch
from workbench.watching.sites import Site


def gradient_flows(batch: Batch, bootstrap: Bootstrap) -> Fault | None:
    gradient = numbers(batch.graph.trace.gradient_at(bootstrap.value))
    if gradient is None or not gradient.any():
        return None
    message = (
        "Gradients flow through the bootstrap, so the loss also pulls the next state's value "
        f"towards the present one's, with {batch.discount:.0%} of the force."
    )
    fix = "Compute the target under torch.no_grad(), or detach it."
    site = batch.use_of("next") if batch.source("next") else bootstrap.total.site
    return Fault(TARGET, "gradient", message, fix, site, severity="warning", key="gradient")


def wrong_entropy(added_at: Entry) -> Fault:
    term = numbers(added_at.inputs[1])
    message = (
        "The entropy bonus in the target has the wrong sign: α · log π is added, not subtracted."
    )
    message += "" if term is None else f" That term is {np.abs(term).mean():.3g} on average."
    fix = "Use reward + γ · (Q′ − α · log π)."
    return Fault(TARGET, "entropy-sign", message, fix, added_at.site, key="entropy")


def chosen_in_present_state(batch: Batch, bootstrap: Bootstrap) -> Fault | None:
    """The value is the next state's, but some network on the way to it was given the
    present one.
    """
    graph, rows = batch.graph, batch.update.rows
    state, following = batch.source("state"), batch.source("next")
    if not (rows and state and following) or len(batch.latest.states) < 4:
        return None
    present = rows.keys(state.tensor)
    if present is None or np.array_equal(present, rows.keys(following.tensor)):  # type: ignore[arg-type]
        return None
    behind = graph.behind(bootstrap.value, bootstrap.value_reader, past_layers=True)
    layers = [entry for entry in behind if entry.index in graph.layers]
    # A recurrent network rightly sees the present state, and then the next with the same weights.
    uses = Counter(graph.heads(entry.outputs[0]) for entry in layers)
    for entry in (entry for entry in layers if uses[graph.heads(entry.outputs[0])] == 1):
        traced = rows.of(graph.layers.get(entry.index))
        keys = rows.keys(traced.source.tensor) if traced and not traced.depth else None
        if keys is not None and np.array_equal(keys, present):
            message = (
                "The target's next action is chosen in the present state, and then valued in the "
                f"next one, in all {len(batch.latest.states):,} rows."
            )
            site = batch.update.calls.caller_of(entry, None, batch.latest.site)
            fix = "Choose it from the next observation."
            return Fault(TARGET, "present-state", message, fix, site, key="states")
    return None


def takes_least_at(batch: Batch, bootstrap: Bootstrap) -> Site | None:
    """The line at which the bootstrap takes the lowest of the next actions' values."""
    for entry in batch.graph.behind(bootstrap.value, bootstrap.value_reader):
        is_least = entry.op.name in ("min", "amin", "argmin")
        if is_least and _is_over_actions(batch.graph, entry, batch.latest.columns):
            return entry.site
    return None


def _is_over_actions(graph: Graph, entry: Entry, columns: int) -> bool:
    """Whether it reduces a network's table along its actions, and not over several critics."""
    table, axes = entry.inputs[0], entry.args[1:2]
    maker = graph.maker(table, entry)
    if len(entry.inputs) > 1 or maker is None or maker.op.name in ("cat", "stack", "neg"):
        return False
    last = (-1, table.dim() - 1, [-1], [table.dim() - 1])
    return table.shape[-1:] == (columns,) and (not axes or axes[0] in last)
