"""Finds running normalisers, and the statistics that they had during a rollout.

A normaliser is a shift or a scale by one number per feature, on the way into a layer, perhaps
through an elementwise function. In torch its statistics are operands on the tape. Elsewhere, as in
NumPy, they are among the script's variables.
"""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import permutations
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.taint import Past
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, Tape
from workbench.watching.backends.torch.tensors import capturing, measurable, unobserved
from workbench.watching.backends.torch.update import LAYERS, is_copy, is_weight
from workbench.watching.context import Clock
from workbench.watching.instances import attributes_of
from workbench.watching.rules.ratio.rescoring import Changes
from workbench.watching.sites import Site

_ARITHMETIC = {"add", "sub", "mul", "div"}
_SELECTIONS = {"index", "index_select", "gather", *CONVERSIONS}
_REDUCTIONS = {"mean", "std", "var", "sum", "std_mean", "var_mean", "amax", "amin", "max", "min"}
_NO_ACTIONS = {"randperm", "randint", "random", "native_dropout"}
_MAX_DEPTH = 16
_KEPT_PASSES, _MAX_PIXELS = 128, 32_768
# The variables are read at this many draws of a rollout, and then ever more seldom.
_EVERY_DRAW_UNTIL = 64
_READS_BEFORE_A_RATIO = 100
_MAX_VARIABLES, _MAX_FEATURES, _MAX_MOVED = 1500, 4096, 6

_Elementwise = Callable[[torch.Tensor], torch.Tensor]
_SQUASHES: list[tuple[_Elementwise, _Elementwise]] = [
    (lambda x: x, lambda y: y),
    (lambda x: x.sign() * x.abs().log1p(), lambda y: y.sign() * y.abs().expm1()),
    (torch.tanh, torch.atanh),
    (torch.asinh, torch.sinh),
]
"""What may follow a normaliser that works outside the tape, each with its inverse."""

Place = tuple[str | int, ...]
"""The shifts, scales and branches between a layer and a statistic. Two lines of a script that
normalise alike have the same places."""


class Normaliser(NamedTuple):
    """One that has moved, and the changes that put it back to each state that it was seen in."""

    site: Site
    variables: list[str]
    """The names of its statistics, if it works outside the tape."""
    states: list[Changes]
    complete: bool
    """Whether every step of the rollout was seen."""
    since: int = 0
    """The index on the tape of the rollout's first pass."""


@dataclass
class _History:
    """The statistics at each pass or draw of one rollout."""

    version: int
    states: list[tuple[int, dict[Any, Any]]] = field(default_factory=list)
    """Each with the index of its entry on the tape."""
    count: int = 0
    of_the_batch: bool = False
    """They are computed from the batch alone, so they are no running statistics."""
    acts_for: set[int] = field(default_factory=set)
    """The ids of the weights that its own weight was seen to equal."""

    def add(self, index: int, state: dict[Any, Any]) -> None:
        if len(self.states) >= _KEPT_PASSES:
            del self.states[1::2]
        self.states.append((index, state))

    def covers(self, steps: int, tape: Tape) -> bool:
        """A script without an environment has 0 steps, and only a gap in the trace tells."""
        if self.count > len(self.states):
            return False
        return self.count >= steps if steps else self.states[0][0] >= tape.entries[0].index


class Normalisers:
    """Records each normaliser's statistics during rollouts, and finds it again in an update."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._passes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """By a layer's weight: the history since that weight last changed."""
        self._draws = _History(0)
        self.reads_left: float = _READS_BEFORE_A_RATIO
        """How many more times the script's variables may be read."""

    def see_entries(self, tape: Tape, entries: list[Entry]) -> None:
        past = None
        for layer, weight, data in _layers(tape, entries):
            if not (scalings := _scalings(tape, layer.args[data], layer.index)):
                continue
            history = self._passes.get(weight)
            if history is None or history.version != private.version(weight):
                history = self._passes[weight] = _History(private.version(weight))
                history.of_the_batch = any(
                    _is_of_the_batch(tape, entry.args[at], entry) for entry, at in scalings.values()
                )
            past = past or Past(entries)
            state = {place: past.at(e.args[at], e.index) for place, (e, at) in scalings.items()}
            history.count += 1
            history.add(layer.index, {k: v.clone() for k, v in state.items() if v is not None})

    def see_draw(self, entry: Entry) -> None:
        """When an action is drawn, the variables hold the statistics that it was drawn under."""
        if self.reads_left <= 0 or entry.op.name in _NO_ACTIONS or capturing():
            return
        if any(map(is_weight, entry.outputs)):
            return
        if self._draws.version != self._clock.step:
            self._draws = _History(self._clock.step)
        self._draws.count += 1
        if self._draws.count <= _EVERY_DRAW_UNTIL or self._draws.count.bit_count() <= 2:
            self.reads_left -= 1
            with unobserved():
                self._draws.add(entry.index, {key: _copy(v) for key, _, v in _small_arrays()})

    def on_tape(self, tape: Tape, path: list[Entry], steps: int) -> Normaliser | None:
        """The one in an update's forward pass, if it differed in the rollout of so many steps."""
        states: list[Changes] = []
        moved, complete, since = None, True, 0
        for layer, weight, data in _layers(tape, path):
            scalings = _scalings(tape, layer.args[data], layer.index)
            history = self._history(weight, layer) if scalings else None
            if history is None or history.of_the_batch:
                continue
            earlier = [state for index, state in history.states if index < layer.index]
            for number, state in enumerate(earlier):
                states += [{}] * (number == len(states))
                for place, (entry, at) in scalings.items():
                    then, now = state.get(place), entry.args[at]
                    is_shared = now.numel() < entry.outputs[0].numel() and len(entry.outputs[0]) > 1
                    if is_shared and then is not None and then.numel() == now.numel():
                        then = then.to(now).reshape(now.shape)
                        if not torch.equal(then, now):
                            states[number] = states[number] | {(entry.index, at): then}
                            moved, since = moved or entry, history.states[0][0]
                            complete &= history.covers(steps, tape)
        return Normaliser(moved.site, [], _distinct(states), complete, since) if moved else None

    def saw(self, tape: Tape, path: list[Entry], steps: int) -> bool:
        """Whether the statistics are known for every step of the last rollout."""
        layers = _layers(tape, path)
        histories = [self._history(weight, layer) for layer, weight, _ in layers]
        histories += [self._draws] if self.reads_left > 0 and self._draws.states else []
        return any(history and history.covers(steps, tape) for history in histories)

    def _history(self, weight: torch.Tensor, layer: Entry) -> _History | None:
        """Of that weight, or else of a copy that acts in its stead, even if that is now stale."""
        earlier: list[tuple[torch.Tensor, _History]]
        earlier = [item for item in self._passes.items() if item[1].states[0][0] < layer.index]
        earlier.sort(key=lambda item: item[0] is not weight)
        for other, history in earlier:
            if is_copy(other, weight):
                history.acts_for.add(id(weight))
                return history
        return next((history for _, history in earlier if id(weight) in history.acts_for), None)

    def in_variables(self, tape: Tape, path: list[Entry], steps: int) -> Iterator[Normaliser]:
        """Guesses from the arrays that have moved and have a number for each of the features."""
        inputs = [(e, at) for e, _, at in _layers(tape, path) if not e.args[at].requires_grad]
        if not inputs or not self._draws.states:
            return
        layer, at = inputs[0]
        given = layer.args[at]
        moved = {}
        for key, name, array in _small_arrays():
            now = _copy(array).cpu()
            if now.shape == given.shape[-1:]:
                seen = [state.get(key, now).cpu() for _, state in self._draws.states]
                if all(x.shape == now.shape for x in seen) and any((x != now).any() for x in seen):
                    moved[key] = name, now, torch.stack(seen)
        moved = {key: each for key, each in moved.items() if not _is_input(each[2], given)}
        complete = self._draws.covers(steps, tape)
        entered = next((e.site for e in reversed(tape.ancestry(given))), layer.site)
        # Part of a rollout is too weak evidence to choose among functions.
        for squash, inverse in _SQUASHES if complete else _SQUASHES[:1]:
            normalised = inverse(given.cpu().double())
            if normalised.isnan().any():
                continue
            for names, shifts, scales in _readings(moved, complete):
                states = [
                    {(layer.index, at): squash(normalised * scale + shift).to(given)}
                    for shift, scale in torch.stack([shifts, scales], 1).unique_consecutive(dim=0)
                ]
                yield Normaliser(entered, names, states, complete)


def _readings(
    moved: dict[Any, Any], complete: bool
) -> Iterator[tuple[list[str], torch.Tensor, torch.Tensor]]:
    """Each way to take the arrays for a mean and a spread, with the shifts and scales that turn a
    normalised input into what it was in the rollout.
    """
    # Part of a rollout is weak evidence, so the arrays must also settle, as averages do.
    kept = [key for key, (_, _, seen) in moved.items() if complete or _settles(seen)]
    pairs = [(one, other) for one, other in permutations(kept, 2) if one[0] == other[0]]
    spreads = [key for key in kept if (moved[key][1] > 0).all() and (moved[key][2] >= 0).all()]
    for first, second in [pair for pair in pairs if pair[1] in spreads][:_MAX_MOVED]:
        (name, mean, means), (other, spread, seen) = moved[first], moved[second]
        for power in (0.5, 1):  # a variance, or a deviation
            now, then = (spread + 1e-8) ** power, (seen + 1e-8) ** power
            yield [name, other], (mean - means) / then, now / then
    for key in kept[:_MAX_MOVED]:
        name, now, seen = moved[key]
        yield [name], now - seen, torch.ones_like(seen)
        for power in (0.5, 1) if key in spreads else ():
            yield [name], torch.zeros_like(seen), ((now + 1e-8) / (seen + 1e-8)) ** power


def _is_input(seen: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether the array has held the layer's own rows: it is an observation, and no statistic."""
    rows = given.reshape(-1, given.shape[-1]).cpu().float().numpy()
    known = {row.tobytes() for row in rows if np.ptp(row)}
    return any(row.tobytes() in known for row in seen.float().numpy())


def _settles(seen: torch.Tensor) -> bool:
    moves = seen[:_EVERY_DRAW_UNTIL].diff(dim=0).abs().sum(1)
    quarter = max(1, len(moves) // 4)
    return bool(moves[-quarter:].sum() <= 0.5 * moves[:quarter].sum())


def same_state(one: Changes, other: Changes) -> bool:
    """Whether they hold the same statistics, though perhaps for different passes."""
    return len(one) == len(other) and all(map(torch.equal, one.values(), other.values()))


def _distinct(states: list[Changes]) -> list[Changes]:
    return [
        state for n, state in enumerate(states) if not n or not same_state(state, states[n - 1])
    ]


def _layers(tape: Tape, entries: list[Entry]) -> Iterator[tuple[Entry, torch.Tensor, int]]:
    """Each product of data with a matrix of weights, that matrix, and the position of the data."""
    for entry in entries:
        if entry.op.name not in LAYERS:
            continue
        weight = data = None
        for at, value in enumerate(entry.args):
            value = value[0] if isinstance(value, list | tuple) and value else value
            if not measurable(value):
                continue
            behind = (
                t for e in tape.behind_views(value) if e.op.name not in LAYERS for t in e.inputs[:1]
            )
            own = value if is_weight(value) else next(filter(is_weight, behind), None)
            if own is None and data is None and value is entry.args[at]:
                data = at
            elif own is not None and weight is None and own.dim() > 1:
                weight = own
        if weight is not None and data is not None:
            yield entry, weight, data


def _scalings(
    tape: Tape, tensor: torch.Tensor, before: int, place: Place = ()
) -> dict[Place, tuple[Entry, int]]:
    """The shifts and scales that the data went through, each with the position of its statistic."""
    found: dict[Place, tuple[Entry, int]] = {}
    for _ in range(_MAX_DEPTH - len(place)):
        entry = max(tape.sources(tensor, before), key=lambda e: e.index, default=None)
        if entry is None or not entry.inputs:
            break
        op, inputs, before = entry.op, entry.inputs, entry.index
        if op.name == "cat" and entry.args[1:] and entry.args[1] != 0:
            for number, part in enumerate(inputs[:_MAX_DEPTH]):
                found |= _scalings(tape, part, before, (*place, number))
            break
        if op.name in _ARITHMETIC and len(inputs) == 2 and not _squashes(tape, entry):
            at = int((inputs[1].numel(), inputs[1].dim()) <= (inputs[0].numel(), inputs[0].dim()))
            statistic, tensor = inputs[at], inputs[1 - at]
            per_feature = statistic.dim() < max(2, tensor.dim()) or len(statistic) == 1
            per_feature &= statistic.numel() <= _MAX_PIXELS
            if not (per_feature and measurable(statistic)) or statistic.requires_grad:
                break
            place = (*place, op.name)
            found[place] = entry, at
        elif op.view or op.pointwise or op.name in _SELECTIONS or op.name in _ARITHMETIC:
            tensor = inputs[0]
        else:
            break
    return found


def _squashes(tape: Tape, entry: Entry) -> bool:
    """Whether both operands are elementwise functions of one tensor, as in symlog's product."""

    def argument(tensor: torch.Tensor, before: int, depth: int) -> int:
        source = max(tape.sources(tensor, before), key=lambda e: e.index, default=None)
        if source and depth and (source.op.pointwise or source.op.name in CONVERSIONS):
            found = {argument(t, source.index, depth - 1) for t in source.inputs if t.dim()}
            if len(found) == 1:
                return found.pop()
        return id(tensor)

    one, other = entry.inputs
    if one.shape != other.shape:
        return False
    return argument(one, entry.index, 6) == argument(other, entry.index, 6)


def _is_of_the_batch(tape: Tape, statistic: torch.Tensor, reader: Entry) -> bool:
    """Whether it is reduced from the data that `reader` normalises, with nothing remembered."""

    def reduces(tensor: torch.Tensor, before: int, depth: int) -> bool:
        sources = tape.sources(tensor, before)
        if len(sources) != 1 or not sources[0].inputs or not depth:
            return False
        entry = sources[0]
        if entry.op.name in _REDUCTIONS:
            return any(entry.inputs[0] is read for read in reader.inputs)
        return all(reduces(read, entry.index, depth - 1) for read in entry.inputs)

    return reduces(statistic, reader.index, 6)


def _copy(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.astype(np.float64).ravel())
    tensor: torch.Tensor = array.detach().flatten().to(torch.float64, copy=True)
    return tensor


def _small_arrays() -> Iterator[tuple[tuple[Any, str], str, Any]]:
    """The rows of floats in the script's variables and their attributes, nearest first. Each has
    a key that stays when it is assigned anew, and a name. None of the script's code is run.
    """
    waiting: deque[tuple[Any, str, dict[Any, Any]]] = deque()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER:
            waiting.append((id(frame.f_globals), "", frame.f_globals))
            if frame.f_locals is not frame.f_globals:
                waiting.append((frame.f_code, "", dict(frame.f_locals)))
    seen, budget = set(), _MAX_VARIABLES
    while waiting and budget > 0:
        holder, prefix, variables = waiting.popleft()
        if holder in seen or len(variables) > _MAX_VARIABLES:
            continue
        seen.add(holder)
        budget -= len(variables)
        for name, value in list(variables.items()):
            kind = type(value)
            if type(name) is not str or name.startswith("__"):
                continue
            if kind is np.ndarray or kind is torch.Tensor:
                if _is_row(value):
                    yield (holder, name), prefix + name, value
            elif kind is dict:
                waiting.append((id(value), f"{prefix}{name}.", value))
            elif kind.__dictoffset__ and not issubclass(kind, _HOLD_NO_STATISTICS):
                held = attributes_of(value)
                if issubclass(kind, torch.nn.Module):
                    public = {key: each for key, each in held.items() if key[0] != "_"}
                    held = {
                        **public,
                        **held.get(private.BUFFERS, {}),
                        **held.get(private.CHILDREN, {}),
                    }
                waiting.append((id(value), f"{prefix}{name}.", held))


_HOLD_NO_STATISTICS = (type, ModuleType, FunctionType, torch.Tensor, torch.optim.Optimizer)


def _is_row(array: Any) -> bool:
    if not array.ndim or array.shape[-1] > _MAX_FEATURES or any(n != 1 for n in array.shape[:-1]):
        return False
    if isinstance(array, np.ndarray):
        return bool(array.dtype.kind == "f")
    return measurable(array) and not array.requires_grad
