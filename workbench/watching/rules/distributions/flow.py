"""Questions about the data flow and the values on the tape, which the searches share."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch

from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, Tape, memory_of, tensors_in
from workbench.watching.backends.torch.tensors import dense, measurable
from workbench.watching.backends.torch.update import is_weight

AHEAD = 300
"""A search looks at so many operations after the one that it starts from."""
PRODUCTS = {"addmm", "mm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul", "convolution"}
GAUSSIAN_DRAWS = {"normal", "randn", "randn_like"}
REDUCTIONS = {"sum", "mean"}
PICKS = {"gather", "index", "nll_loss_forward"}
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_MAX_UNDONE = 8


def reshapes(entry: Entry) -> bool:
    """Whether it only passes values on, in another shape or type."""
    return entry.op.view or entry.op.name in CONVERSIONS


def elementwise(entry: Entry) -> bool:
    """Whether each element of its result comes from one element of each operand."""
    named = entry.op.name in ("masked_fill", "where", "square", "rsub", "softplus")
    is_plain = bool(entry.args) and not (entry.op.draws or isinstance(entry.args[0], list | tuple))
    return is_plain and (entry.op.pointwise or named or reshapes(entry))


def per_sample(entry: Entry) -> bool:
    """Whether it can be part of a formula that is written out: elementwise, a sum or a mean."""
    return elementwise(entry) or entry.op.name in REDUCTIONS


def reduced_axes(entry: Entry) -> list[int]:
    """The axes that a sum, a mean, a softmax or the like runs along."""
    rank = max(1, entry.args[0].dim())
    axes = entry.args[1] if len(entry.args) > 1 else None
    return sorted(
        axis % rank for axis in ([axes] if isinstance(axes, int) else axes or range(rank))
    )


def numbers_in(entry: Entry) -> list[float]:
    """Its operands that are plain numbers."""
    return [value for value in entry.args if type(value) in (int, float)]


def fit(values: torch.Tensor, *terms: torch.Tensor) -> tuple[list[float], float]:
    """Least squares. Gives each term's coefficient and then the constant, and the share of the
    values' deviation that is left: infinite if they are constant, or anything is not finite.
    """
    basis = torch.stack([*terms, torch.ones_like(values)], 1)
    if not (basis.isfinite().all() and values.std() > 0):
        return [0.0] * basis.shape[1], math.inf
    solution = torch.linalg.lstsq(basis, values[:, None], driver="gelsd").solution[:, 0]
    return solution.tolist(), float((values - basis @ solution).std() / values.std())


class Flow:
    """Reads the tape as a graph of entries. It writes into none of the script's tensors."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def at(self, index: int) -> Entry | None:
        entries = self.tape.entries
        place = index - entries[0].index if entries else -1
        return entries[place] if 0 <= place < len(entries) else None

    def after(self, entry: Entry) -> list[Entry]:
        start = entry.index - self.tape.entries[0].index + 1
        return [later for later in self.tape.entries[start : start + AHEAD] if later.outputs]

    def source(self, tensor: Any, reader: Entry) -> Entry | None:
        """The operation that gave the tensor the value which `reader` saw."""
        if not isinstance(tensor, torch.Tensor) or is_weight(tensor):
            return None
        sources = self.tape.sources(tensor, reader.index)
        last = max(sources, key=lambda entry: entry.index, default=None)
        if last and last.op.writes:  # It may have written another part of the same memory.
            part = last.outputs[0]
            is_same = (part.shape, part.storage_offset()) == (tensor.shape, tensor.storage_offset())
            return last if is_same else None
        return last

    def origin(
        self, tensor: Any, reader: Entry, through: Callable[[Entry], bool] = reshapes
    ) -> Entry | None:
        """As `source`, but it goes on by the first operand of those that it may look `through`."""
        entry = self.source(tensor, reader)
        while entry and through(entry) and entry.inputs:
            entry = self.source(entry.inputs[0], entry)
        return entry

    def behind(
        self, last: Iterable[Entry | None], through: Callable[[Entry], bool], most: int = AHEAD
    ) -> list[Entry]:
        """Those entries and their ancestors, nearest first. It stops at, but includes, any that it
        may not look `through`.
        """
        found = list(dict.fromkeys(filter(None, last)))
        seen = set(found)
        for entry in found:
            for tensor in entry.inputs if len(found) < most and through(entry) else ():
                if (source := self.source(tensor, entry)) and source not in seen:
                    seen.add(source)
                    found.append(source)
        return found

    def descendants(
        self, first: Entry, among: Iterable[Entry], through: Callable[[Entry], bool]
    ) -> Iterator[Entry]:
        """Those that read its result, in order. It goes on only `through` those that it may."""
        memories = set(map(memory_of, first.outputs))
        for entry in among:
            if entry.index > first.index and not memories.isdisjoint(map(memory_of, entry.inputs)):
                yield entry
                if through(entry):
                    memories.update(map(memory_of, entry.outputs))

    @cached_property
    def _draws(self) -> dict[int, Entry]:
        drawn = (entry for entry in self.tape.entries if entry.op.draws and entry.outputs)
        return {memory_of(entry.outputs[0]): entry for entry in drawn}

    def draw_of(self, tensor: torch.Tensor) -> Entry | None:
        """The random draw that filled its memory; see `Update.draw_of`."""
        return self._draws.get(memory_of(tensor))

    def weights_of(self, entry: Entry) -> list[torch.Tensor]:
        """The weights that it reads, also if they were transposed or converted first."""
        found = []
        for tensor in entry.inputs:
            while (maker := self.tape.maker(tensor)) and reshapes(maker) and not is_weight(tensor):
                if maker.inputs[0] is tensor:
                    break
                tensor = maker.inputs[0]
            found += [tensor] if is_weight(tensor) else []
        return found

    def is_layer(self, entry: Entry | None) -> bool:
        return entry is not None and entry.op.name in PRODUCTS and bool(self.weights_of(entry))

    def is_gaussian_density(self, entry: Entry | None) -> bool:
        """Whether its formula has a square, and the constant of a Gaussian's log-density."""
        formula = list(filter(elementwise, self.behind([entry], elementwise, 24)))
        constants = (LOG_SQRT_2PI, 2 * LOG_SQRT_2PI, 2 * math.pi)
        numbers = [abs(number) for each in formula for number in numbers_in(each)]
        known = any(abs(number - constant) < 1e-3 for number in numbers for constant in constants)
        return known and any(map(is_square, formula))

    def read(self, tensor: torch.Tensor, reader: Entry, depth: int = 0) -> torch.Tensor | None:
        """The values that `reader` saw. Those that were overwritten since are computed again."""
        writers = self.tape.writers(tensor)
        if not writers or writers[-1].index < reader.index:
            integers = dense(tensor) and not tensor.is_floating_point()
            return tensor if integers or measurable(tensor) else None
        source = self.source(tensor, reader)
        return self.result(source, depth + 1) if source and len(source.outputs) == 1 else None

    def result(self, entry: Entry, depth: int = 0) -> torch.Tensor | None:
        """The floats that it gave, or None if they cannot be had."""
        output = entry.outputs[0]
        writers = self.tape.writers(output)
        if not writers or writers[-1].index <= entry.index:
            return output if measurable(output) else None
        if depth > _MAX_UNDONE or not per_sample(entry) or tensors_in(entry.kwargs.values()):
            return None
        args = list(entry.args)
        for at, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                if (seen := self.read(value, entry, depth)) is None:
                    return None
                args[at] = seen.clone() if at == 0 else seen
        try:
            again = entry.op.run(*args, **entry.kwargs)
        except RuntimeError:  # A copy may lack the layout that a view needs.
            return None
        return again if measurable(again) else None


def is_square(entry: Entry) -> bool:
    name, args = entry.op.name, entry.args
    by_power = name == "pow" and type(args[1]) in (int, float) and args[1] == 2
    return by_power or name == "square" or (name == "mul" and args[0] is args[1])
