"""Takes a loss apart into what it pushes: values towards targets, and the odds of actions.

Nothing here knows the environment. Each part is recognised by its values and its gradient.
"""

from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import dense, measurable
from workbench.watching.learning.graph import (
    JOINS,
    PICKS,
    Floats,
    Graph,
    Link,
    called_in,
    is_square,
    numbers,
    only_moves,
    other_operand,
    sign_of,
    slope,
)

_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_SELECTIONS = {*PICKS, "nll_loss_forward", "select", "mul", "max", "amax"}
_MOST_CHECKED_ROWS = 16


@dataclass
class Regression:
    """A network's output that is pulled towards a target."""

    entry: Entry
    """The operation that compares the two."""
    prediction: torch.Tensor
    target: torch.Tensor


@dataclass
class Choice:
    """The actions whose value or probability the loss moves, one for each row."""

    entry: Entry
    """The operation that picks the action's column, or takes the action from the mean."""
    output: torch.Tensor
    """The network's: a table with a column for each action, or a Gaussian's mean."""
    given: torch.Tensor | None
    """The tensor that holds the actions, if there is one."""
    actions: Floats
    """[rows, numbers]. A discrete action is known only where it is `trained`."""
    trained: NDArray[np.bool_]
    """False for the rows that get no gradient, such as padding and clipped ones."""
    is_discrete: bool
    of_policy: bool
    """False if `output` holds values, and not probabilities."""
    weighting: "Weighting | None" = None


@dataclass
class Weighting:
    """The product of a log-probability, or of its ratio to an older one, and each row's weight."""

    start: Entry
    """The operation from which the log-probability follows."""
    path: list[Link]
    """From there to the product, which is last. Signs are relative to the log-probability."""
    factor: torch.Tensor | float
    """The product's other operand: as a rule, the advantage."""
    weights: Floats
    """−∂loss/∂log π: positive where the loss makes the action likelier."""

    @property
    def entry(self) -> Entry:
        return self.path[-1].entry

    @property
    def ratio(self) -> Link | None:
        """The operation that makes a probability ratio on the way."""
        return next((link for link in self.path if _makes_ratio(link)), None)


_Part = TypeVar("_Part", Choice, Weighting, Regression)


@dataclass
class Reading:
    """All that was recognised in one loss. A loop over time steps gives a part for each step."""

    graph: Graph
    regressions: list[Regression] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    weightings: list[Weighting] = field(default_factory=list)
    densities: list[tuple[Entry, int]] = field(default_factory=list)
    """Each operation from which a log-probability follows, and whether that rises with it."""


def read(graph: Graph) -> Reading:
    """Call it after the backward pass."""
    reading = Reading(graph)
    for entry in graph.differentiated:
        name = entry.op.name
        if not entry.outputs or graph.gradient(entry) is None:
            continue
        if name in _LOSSES:
            _add_regression(reading, entry, *entry.args[:2])
        elif is_square(entry) and _is_gaussian(graph, entry):
            _add_density(reading, entry, -1, _gaussian_choice(graph, entry))
        elif is_square(entry) or name == "abs":
            difference = _unscaled(graph, entry.args[0], entry)
            if difference and difference.op.name == "sub" and not difference.op.writes:
                _add_regression(reading, difference, *difference.args[:2])
        elif name in _SELECTIONS and (choice := _discrete_choice(graph, entry)):
            if choice.of_policy:
                _add_density(reading, entry, -1 if name == "nll_loss_forward" else 1, choice)
            else:
                reading.choices.append(choice)
        elif called_in(entry) == "log_prob" and _ends_other_density(reading, entry):
            _add_density(reading, entry, 1, None)
    # Log-probabilities may come from a fused kernel, but a clipped ratio still shows what they are.
    for entry in graph.differentiated if not reading.weightings else ():
        gap = graph.maker(entry.inputs[0], entry) if entry.op.name == "exp" else None
        if gap and gap.op.name == "sub" and any(r.op.name == "clamp" for r, _ in graph.uses(entry)):
            _add_density(reading, gap, 1, None)
    return reading


def _add_regression(reading: Reading, entry: Entry, one: object, other: object) -> None:
    graph = reading.graph
    if isinstance(one, int | float) or isinstance(other, int | float):
        one, other = (torch.as_tensor(side) for side in (one, other))
    if not (measurable(one) and measurable(other)):
        return

    def is_sum(side: torch.Tensor) -> bool:
        maker = graph.maker(side, entry)
        while maker and maker.op.name in JOINS:
            maker = graph.maker(maker.inputs[0], maker)
        return maker is not None and maker.op.name in ("add", "addcmul")

    if not one.requires_grad or (other.requires_grad and is_sum(one) and not is_sum(other)):
        one, other = other, one
    known = any(found.entry is entry for found in reading.regressions[-4:])
    if graph.from_network(one, entry) and not known:
        reading.regressions.append(Regression(entry, one, other))


def _unscaled(graph: Graph, tensor: torch.Tensor, reader: Entry) -> Entry | None:
    """What made it, before it was masked, or divided by a deviation."""
    maker = graph.maker(tensor, reader)
    while maker and maker.op.name in ("mul", "div") and not is_square(maker):
        made = [graph.maker(operand, maker) for operand in maker.args[:2]]
        maker = next((found for found in made if found and found.op.name == "sub"), None)
    return maker


def _is_gaussian(graph: Graph, square: Entry) -> bool:
    """A density falls with its square while the rows are still apart. A squared error does not."""
    if called_in(square) == "log_prob":
        return graph.is_density_square(square)
    if graph.goes_into_log(square):
        return False
    shape = square.outputs[0].shape
    rows = shape[:-1].numel() if len(shape) > 1 else 1

    def turns(link: Link) -> bool:
        return link.read.numel() < rows or slope(link.entry, link.read) < 0

    paths = graph.paths(square, turns)
    return any(path[-1].read.numel() >= rows and _holds_deviation(graph, path) for path in paths)


def _holds_deviation(graph: Graph, path: list[Link]) -> bool:
    """Whether the square is scaled as a density's is, and is not simply an error or a penalty."""
    first = graph.maker(path[0].read, path[0].entry)
    before = first and graph.maker(first.args[0], first)
    scaled = before is not None and before.op.name in ("div", "mul")
    scaled |= any(link.entry.op.name == "div" for link in path)
    return scaled or any(
        link.entry.op.name == "mul" and sign_of(other_operand(link.entry, link.read)) < 0
        for link in path
    )


def _gaussian_choice(graph: Graph, square: Entry) -> Choice | None:
    difference, gradient = _unscaled(graph, square.args[0], square), graph.gradient(square)
    if not difference or difference.op.name != "sub" or gradient is None:
        return None
    sides = sorted(difference.inputs, key=lambda side: side.requires_grad)
    action, mean = sides[0], sides[-1]
    if action.requires_grad or action.shape != gradient.shape or not measurable(action):
        return None
    width = action.shape[-1] if action.dim() > 1 or _is_summed(graph, square) else 1
    trained = (gradient.reshape(-1, width) != 0).any(1).cpu().numpy()
    actions = action.detach().reshape(-1, width).cpu().double().numpy()
    return Choice(difference, mean, action, actions, trained, is_discrete=False, of_policy=True)


def _is_summed(graph: Graph, square: Entry) -> bool:
    """Whether a vector is one action, and not a batch of single numbers."""
    paths = graph.paths(square, lambda link: link.entry.op.name == "sum" or _weighs(link))
    return square.outputs[0].dim() > 0 and any(path[-1].entry.op.name == "sum" for path in paths)


def _discrete_choice(graph: Graph, entry: Entry) -> Choice | None:
    """Its gradient reaches one column in each row of a network's table."""
    learning = [operand for operand in entry.inputs if operand.requires_grad]
    if len(learning) != 1 or not measurable(table := learning[0]) or not table.dim():
        return None
    others = [operand for operand in entry.inputs if operand is not table]
    if entry.op.name == "mul" and not (others and _is_one_hot(others[0], table)):
        return None
    gradient = graph.trace.gradient_through(entry.outputs[0], table)
    if not measurable(gradient) or not graph.from_network(table, entry):
        return None
    # A distributional critic has its quantiles or atoms after the actions.
    for axis in (-1, -2) if table.dim() == 3 else (-1,):
        columns, inner = table.shape[axis], table.shape[-1] if axis == -2 else 1
        reached = (gradient.reshape(-1, columns, inner) != 0).any(2)
        picks_one = entry.op.name == "mul" or entry.outputs[0].numel() <= len(reached) * inner
        if columns > 1 and picks_one and reached.sum(1).max() <= 1:
            if entry.op.name == "select" and len(reached) > 1:
                return None  # one of several critics, or of several outputs
            actions = reached.byte().argmax(1, keepdim=True).cpu().double().numpy()
            of_policy = axis == -1 and _holds_odds(graph, entry, table)
            given = others[-1] if others else None
            trained = reached.any(1).cpu().numpy()
            return Choice(entry, table, given, actions, trained, True, of_policy)
    return None


def _is_one_hot(mask: torch.Tensor, table: torch.Tensor) -> bool:
    if not dense(mask) or mask.shape != table.shape or mask.shape[-1] < 2:
        return False
    return bool(((mask != 0).sum(-1) == 1).all() and (mask.sum(-1) == 1).all())


def _holds_odds(graph: Graph, entry: Entry, table: torch.Tensor) -> bool:
    """Whether its rows are probabilities or their logarithms, or are normalised afterwards."""
    rows = table.detach().reshape(-1, table.shape[-1])[:_MOST_CHECKED_ROWS].float()
    if any(((total - 1).abs() < 0.02).all() for total in (rows.sum(1), rows.exp().sum(1))):
        return True
    differences = graph.paths(entry, lambda link: link.entry.op.name == "sub")
    taken = (other_operand(path[-1].entry, path[-1].read) for path in differences)
    later = (
        maker
        for other in taken
        if isinstance(other, torch.Tensor) and other.requires_grad
        for maker in graph.behind(other)
    )
    normalisers = ("_log_softmax", "_softmax", "logsumexp")
    return any(other.op.name in normalisers for other in graph.behind(table, entry)) or any(
        other.op.name == "logsumexp" for other in later
    )


def _ends_other_density(reading: Reading, entry: Entry) -> bool:
    """Whether it gives the result of a `log_prob` in which no square or column was recognised."""
    graph = reading.graph
    if any(called_in(reader) == "log_prob" for reader, _ in graph.uses(entry)):
        return False
    behind = {other.index for other in graph.behind(entry.outputs[0])}
    return not any(start.index in behind for start, _ in reading.densities)


def _add_density(reading: Reading, start: Entry, sign: int, choice: Choice | None) -> None:
    graph = reading.graph
    reading.densities.append((start, sign))
    if choice:
        reading.choices.append(choice)
    # The shortest way passes no clip.
    path = next(graph.paths(start, lambda link: _weighs(link, graph)), None)
    if path is None:
        return
    product, held = path[-1].entry, path[-1].read
    weighting = next((known for known in reading.weightings if known.entry is product), None)
    if weighting is None:
        factor, gradient = other_operand(product, held), graph.gradient(product)
        if gradient is None or (weights := numbers(gradient * factor)) is None:
            return
        path = [link._replace(sign=link.sign * sign) for link in path]
        weighting = Weighting(start, path, factor, -path[-1].sign * weights)
        reading.weightings.append(weighting)
    if choice:
        choice.weighting = weighting


def _weighs(link: Link, graph: Graph | None = None) -> bool:
    """Whether it multiplies by a number for each row, and not by a mask or a mere constant."""
    entry = link.entry
    if entry.op.name != "mul" or called_in(entry) or is_square(entry):
        return False
    factor = other_operand(entry, link.read)
    if link.read.numel() == 1 and graph:
        return _is_last_factor(graph, entry, factor)
    if not dense(factor) or factor.numel() == 1:
        return False
    if graph and factor.requires_grad and not _is_difference(graph, factor, entry):
        return False
    per_row = factor.squeeze().shape[0] == entry.outputs[0].squeeze().shape[0]
    return bool(per_row and ((factor != 0) & (factor != 1)).any())


def _is_difference(graph: Graph, factor: torch.Tensor, reader: Entry) -> bool:
    """An advantage that was not detached, unlike a probability or a deviation."""
    maker = _unscaled(graph, factor, reader)
    if maker is None or maker.op.name != "sub":
        return False
    own = graph.heads(other_operand(reader, factor), reader)
    return not own & graph.heads(factor, reader)


def _is_last_factor(graph: Graph, product: Entry, factor: object) -> bool:
    """With one row at a time, a weight looks like any constant. But a constant comes before the
    weight, as a density's ½ does, or after the rows have been brought together.
    """
    earlier = graph.behind(other_operand(product, factor), product)
    gathered = any(
        entry.op.name in ("mean", "sum")
        and entry.inputs[0].dim()
        and entry.inputs[0].shape[0] > 1
        and (entry.op.name == "mean" or entry.inputs[0].dim() > 1)
        for entry in earlier
    )
    if gathered:
        return False
    if isinstance(factor, torch.Tensor):
        return not factor.requires_grad or _is_difference(graph, factor, product)
    return factor not in (-1, -0.5, 0.5)


def _makes_ratio(link: Link) -> bool:
    entry = link.entry
    if entry.op.name == "div":
        other = other_operand(entry, link.read)
        same = isinstance(other, torch.Tensor) and other.shape == link.read.shape
        return bool(
            same
            and not other.requires_grad
            and not called_in(entry)
            and sign_of(other) > 0
            and link.read.min() > 0
            and link.read.max() <= 1
        )
    return entry.op.name == "exp"


def on_first_line(parts: list[_Part]) -> list[_Part]:
    """A loop over time gives a part for each step, all on one line. Other lines are other terms."""
    return [part for part in parts if part.entry.site.key == parts[0].entry.site.key]


def is_reworked(graph: Graph, actions: torch.Tensor | None, reader: Entry | None) -> bool:
    """Whether the update itself changes the stored actions, as to mirror them."""
    if actions is None or graph.from_network(actions, reader):
        return False
    names = {entry.op.name for entry in graph.behind(actions, reader)}
    return not names.isdisjoint(("neg", "rsub", "where", "flip", "remainder", "bitwise_xor"))


def raw_forms(graph: Graph, tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor, and what it was before each step that only shifted, scaled or negated it."""
    forms = [tensor]
    limit = float("inf")
    while (entry := graph.tape.maker(forms[-1])) and entry.index < limit:
        limit = entry.index
        large = [read for read in entry.inputs if read.numel() == tensor.numel()]
        affine = entry.op.name in ("add", "sub", "rsub", "mul", "div", "neg")
        if len(large) != 1 or not (affine or only_moves(entry)) or not dense(large[0]):
            break
        forms.append(large[0])
    return forms
