"""Takes a one-step target apart, in the script's own terms: reward + factor × value."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.learning.blame import is_flags
from workbench.watching.learning.graph import (
    JOINS,
    Floats,
    Graph,
    Link,
    by_row,
    called_in,
    is_square,
    numbers,
)
from workbench.watching.learning.reading import Regression

_ON_THE_WAY = {"where", "masked_fill", "index_put", "scatter", "clamp", "clamp_min", "clamp_max"}
_RECENT = 1000


@dataclass
class Bootstrap:
    """A target that adds a reward to a network's discounted value. Arrays have a number a row."""

    total: Entry
    """The addition."""
    reward: Any
    """The tensor or the number that is added."""
    value: torch.Tensor
    value_reader: Entry
    rewards: Floats
    factors: Floats
    """What the value is multiplied by: γ, or 0 where the script takes the episode to end."""
    values: Floats
    discount: float | None
    """The product of the factors that are the same for all rows, and are no flags."""
    mask: tuple[Any, Entry] | None
    """The factor that differs between rows, and the operation that applies it."""


def take_apart(graph: Graph, regression: Regression) -> Bootstrap | None:
    tensor, reader, overrides = regression.target, regression.entry, []
    while (total := graph.maker(tensor, reader)) and _passes_on(total):
        derived = [read for read in total.inputs if graph.from_network(read, total)]
        derived = [read for read in derived if read.is_floating_point()]
        if not derived:
            return None
        overrides += [total] * (total.op.name in ("where", "index_put", "masked_fill"))
        tensor, reader = derived[-1], total
    if total is None or total.op.name not in ("add", "addcmul"):
        return None
    for reward, later in _sides(graph, total):
        found = _peeled(graph, total, reward, later)
        if found and (found.discount is not None or found.mask is not None):
            _apply_overrides(found, overrides)
            return None if _is_a_return(graph, found) else found
    return None


def take_projection_apart(graph: Graph, regression: Regression) -> Bootstrap | None:
    """A categorical critic's target moves each atom of its support to reward + factor × atom."""
    shape = regression.target.shape
    behind = graph.behind(regression.target, regression.entry)
    for total in (e for e in behind if e.op.name == "add" and e.outputs[0].shape == shape):
        for reward, later in (total.inputs, total.inputs[::-1]) if len(total.inputs) == 2 else ():
            made = graph.behind(later, total)
            reads = [
                (read, entry) for entry in made if entry.op.name == "mul" for read in entry.args
            ]
            atoms = [numbers(read) for read, _ in reads if _size(read) == shape[-1]]
            rewards, moved = numbers(reward), numbers(later.expand(shape))
            if graph.from_network(later, total) or _size(reward) != shape[0] or not atoms:
                continue
            if (
                rewards is None
                or moved is None
                or atoms[0] is None
                or (np.diff(atoms[0]) <= 0).any()
            ):
                continue
            end = np.abs(atoms[0]).argmax()
            factors = moved.reshape(shape)[:, end] / atoms[0][end]
            constants = [read for read, _ in reads if isinstance(read, float) and 0 < read < 1]
            masks = [(read, entry) for read, entry in reads if _size(read) == shape[0]]
            value, unknown = regression.target, np.full(shape[0], np.nan)
            parts = rewards, factors.round(6), unknown, next(iter(constants), None)
            return Bootstrap(
                total, reward, value, regression.entry, *parts, next(iter(masks), None)
            )
    return None


def _is_a_return(graph: Graph, found: Bootstrap) -> bool:
    """Whether the value is itself a discounted sum, as in a loop over a rollout's steps."""
    maker = graph.maker(found.value, found.value_reader)
    if maker is None or maker.op.name != "add" or maker.site.module is not None:
        return False
    return sum(graph.from_network(operand, maker) for operand in maker.args[:2]) == 1


def _passes_on(entry: Entry) -> bool:
    """A whole table of targets may be a copy of the values, with one column written over."""
    return entry.op.name in _ON_THE_WAY or (entry.op.name in JOINS and len(entry.inputs) == 1)


def _sides(graph: Graph, total: Entry) -> list[tuple[Any, list[Any]]]:
    """Ways to see the sum as a reward and the factors of a product. A bonus has a network too."""
    first, *rest = total.args[:3]
    if total.op.name == "addcmul":
        return [(first, [*rest, total.kwargs.get("value", 1)])]
    ways = [(first, [rest[0], total.kwargs.get("alpha", 1)])]
    ways += [] if total.op.writes or "alpha" in total.kwargs else [(rest[0], [first])]
    return sorted(ways, key=lambda way: graph.from_network(way[0], total))


def _peeled(graph: Graph, total: Entry, reward: Any, product: list[Any]) -> Bootstrap | None:
    factors: list[tuple[Any, Entry]] = []
    reader = total
    while True:
        derived = [part for part in product if graph.from_network(part, reader)]
        if len(derived) != 1:
            return None
        value = derived[0]
        factors += [(part, reader) for part in product if part is not value]
        maker = graph.maker(value, reader)
        parts = [] if maker is None or maker.op.writes else list(maker.args[:3])
        if maker is None or sum(graph.from_network(part, maker) for part in parts) != 1:
            break
        if maker.op.name == "mul":
            product, reader = parts, maker
        elif maker.op.name == "masked_fill" and not np.any(numbers(parts[2])):
            product, reader = [parts[0], ~parts[1]], maker
        elif maker.op.name == "where" and not np.any(numbers(parts[1])):
            product, reader = [parts[2], ~parts[0]], maker
        elif maker.op.name == "where" and not np.any(numbers(parts[2])):
            product, reader = [parts[1], parts[0]], maker
        else:
            break
    parts = [part for factor, user in factors for part in _factorised(graph, factor, user)]
    return _measured(total, reward, value, reader, parts)


def _factorised(graph: Graph, factor: Any, user: Entry) -> list[tuple[Any, Entry]]:
    """γ and the mask may have been multiplied first."""
    maker = graph.maker(factor, user)
    if maker is None or maker.op.name != "mul" or maker.op.writes:
        return [(factor, user)]
    return [part for each in maker.args[:2] for part in _factorised(graph, each, maker)]


def _measured(
    total: Entry, reward: Any, value: torch.Tensor, reader: Entry, factors: list[tuple[Any, Entry]]
) -> Bootstrap | None:
    shape = total.outputs[0].shape
    sizes = [part.numel() for part in (reward, *(f for f, _ in factors)) if torch.is_tensor(part)]
    count = min((size for size in sizes if size > 1), default=shape.numel() if sizes else 1)
    if shape.numel() != value.numel() and value.numel() > 1:
        return None

    def rows_of(part: Any) -> Floats | None:
        flat = numbers(part)
        if flat is not None and len(flat) == 1:
            return np.repeat(flat, count)
        table = by_row(flat, getattr(part, "shape", ()), count)
        return None if table is None else table.mean(1)

    values, sums, each = rows_of(value), rows_of(total.outputs[0]), [rows_of(f) for f, _ in factors]
    if values is None or sums is None or any(factor is None for factor in each):
        return None
    product = np.prod([np.ones(count), *each], 0)  # type: ignore[arg-type]
    rewards = sums - product * values if total.op.writes else rows_of(reward)
    if rewards is None or not (0 <= product.min() <= product.max() <= 1 + 1e-6):
        return None
    # An operand may have been changed in place since.
    if not np.allclose(rewards + product * values, sums, 1e-2, 1e-2 * np.abs(sums).max()):
        return None
    own = [(f, e) for f, e in factors if not (isinstance(f, int) and f == 1 and e is total)]
    masks = [
        (f, e) for f, e in own if is_flags(float(f) if isinstance(f, int) else f) or _size(f) > 1
    ]
    constants = [float(f) for f, _ in own if _size(f) == 1 and 0 < float(f) < 1]
    discount = float(np.prod(constants)) if constants else None
    mask = masks[0] if masks else None
    return Bootstrap(total, reward, value, reader, rewards, product, values, discount, mask)


def _size(part: Any) -> int:
    return int(part.numel()) if isinstance(part, torch.Tensor) else 1


def _apply_overrides(found: Bootstrap, overrides: list[Entry]) -> None:
    """As in `where(done, reward, reward + γ · value)`."""
    for entry in overrides:
        result = numbers(entry.outputs[0])
        if result is not None and len(result) == len(found.rewards):
            found.factors = np.where(result == found.rewards, 0, found.factors)
            found.mask = found.mask or (entry.inputs[0 if entry.op.name == "where" else 1], entry)


def entropy_in(graph: Graph, found: Bootstrap) -> tuple[int, Entry] | None:
    """Whether the value rises (+1) or falls (−1) with the policy's entropy, and where that is
    added.
    """
    behind = graph.behind(found.value, found.value_reader)
    if not behind:
        return None

    def is_end(link: Link) -> bool:
        return link.entry is found.value_reader

    for entry in behind:
        if rises := _rises_with_entropy(graph, entry):
            for path in graph.paths(entry, is_end):
                joins = [link for link in path[:-1] if _joins_values(graph, link)]
                if joins and not any(link.entry.op.name == "exp" for link in path):
                    return rises * path[-1].sign, joins[-1].entry
    return None


def _rises_with_entropy(graph: Graph, entry: Entry) -> int:
    """A draw's square in a Gaussian density does, and a table of log-probabilities falls."""
    if is_square(entry):
        if called_in(entry) == "log_prob":
            return int(graph.is_density_square(entry))
        return int(_squares_noise(graph, entry))
    maker = graph.maker(entry.inputs[0], entry) if entry.op.name == "log" else None
    while maker and maker.op.name in ("add", "clamp", "clamp_min"):
        maker = graph.maker(maker.inputs[0], maker)
    return -int(entry.op.name == "_log_softmax" or bool(maker and maker.op.name == "_softmax"))


def _squares_noise(graph: Graph, square: Entry) -> bool:
    """In a density written by hand: the noise, or the draw less its mean, which has its signs."""
    squared = numbers(square.args[0])
    if squared is None or len(squared) < 16 or graph.goes_into_log(square):
        return False
    draws = (e for e in graph.tape.entries[-_RECENT:] if e.op.draws and e.index < square.index)
    noises = (numbers(draw.outputs[0]) for draw in draws)
    return any(
        noise is not None
        and noise.shape == squared.shape
        and (np.sign(noise) == np.sign(squared)).mean() > 0.99
        for noise in noises
    )


def _joins_values(graph: Graph, link: Link) -> bool:
    """Whether it adds the value to what comes from another network."""
    entry = link.entry
    if entry.op.name not in ("add", "sub") or len(entry.inputs) != 2:
        return False
    mine, other = (graph.heads(read, entry) for read in entry.inputs)
    return bool(mine and other and not mine & other)
