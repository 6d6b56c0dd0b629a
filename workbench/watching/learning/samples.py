"""The rows on which a critic is trained, as the script has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.learning.bootstrap import (
    Bootstrap,
    take_apart,
    take_projection_apart,
)
from workbench.watching.learning.calls import settle
from workbench.watching.learning.graph import Floats, by_row, numbers, other_operand
from workbench.watching.learning.keys import UNKNOWN, Keys
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import Choice, Regression
from workbench.watching.sites import Site

_MOST_ROWS = 1024
_MOST_CRITICS, _MOST_REGRESSIONS = 3, 32
_COLUMNS = ("states", "nexts", "actions", "rewards", "factors", "values", "targets")


@dataclass
class Sample:
    """One batch, with a number for each row that gets a gradient. What is unknown is NaN."""

    site: Site
    heads: frozenset[int]
    states: Keys
    nexts: Keys
    actions: Floats
    """The trained column, or the first number of the action that the critic is given."""
    rewards: Floats
    factors: Floats
    values: Floats
    targets: Floats
    columns: int = 0
    """How many discrete actions there are; 0 for continuous ones."""
    regression: Regression | None = None
    bootstrap: Bootstrap | None = None
    choice: Choice | None = None
    action: tuple[torch.Tensor, Entry] | None = None
    """The tensor of actions, and the operation that takes it."""

    value_site: Site = field(default_factory=Site)
    """For a target that is made outside torch: where its network was called."""

    def without_tensors(self) -> "Sample":
        return replace(self, regression=None, bootstrap=None, choice=None, action=None)


def joined(samples: Sequence[Sample]) -> Sample:
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(sample, name) for sample in samples]) for name in _COLUMNS
    }
    return replace(samples[-1], **columns)


def samples_in(update: UpdateRead) -> Iterator[Sample]:
    reading, graph = update.reading, update.reading.graph
    choices = [choice for choice in reading.choices if not choice.of_policy]
    samples = []
    for regression in reading.regressions[:_MOST_REGRESSIONS]:
        behind = {entry.index for entry in graph.behind(regression.prediction, regression.entry)}
        choice = next((each for each in choices if each.entry.index in behind), None)
        if sample := _of_regression(update, regression, choice):
            samples.append(sample)
    # A loop over a batch gives a regression for each row, and those that end may lack a bootstrap.
    if len(samples) > _MOST_CRITICS and all(len(sample.states) <= 1 for sample in samples):
        samples = [joined(sorted(samples, key=lambda sample: sample.bootstrap is not None))]
    yield from samples[:_MOST_CRITICS]
    for choice in choices[:1] if not reading.regressions else ():
        # A categorical critic's loss is a cross-entropy: its target times its log-probabilities.
        for *_, link in graph.paths(choice.entry, lambda link: link.entry.op.name == "mul"):
            target = other_operand(link.entry, link.read)
            if (
                isinstance(target, torch.Tensor)
                and target.dim() == 2
                and target.shape == link.read.shape
            ):
                sample = _of_regression(update, Regression(link.entry, link.read, target), choice)
                yield from [sample] if sample else ()


def _of_regression(
    update: UpdateRead, regression: Regression, choice: Choice | None
) -> Sample | None:
    graph, rows, prediction = update.reading.graph, update.rows, regression.prediction
    is_categorical = regression.entry.op.name == "mul"
    bootstrap = (take_projection_apart if is_categorical else take_apart)(graph, regression)
    action = rows.action_given_to(prediction) if rows and not choice else None
    if bootstrap:
        count = len(bootstrap.rewards)
    elif choice or action:
        count = len(choice.trained) if choice else action[0].shape[:-1].numel()  # type: ignore[index]
    elif prediction.numel() == 1 or (prediction.dim() == 2 and prediction.shape[1] > 1):
        count = len(prediction) if prediction.dim() == 2 else 1
    else:
        return None

    def keys_of(tensor: torch.Tensor) -> Keys:
        keys = rows.row_keys(tensor, count) if rows else None
        return np.full(count, UNKNOWN) if keys is None else keys

    gradient = by_row(numbers(graph.trace.gradient_at(prediction)), prediction.shape, count)
    if gradient is None:
        return None
    blank, heads = np.full(count, np.nan), graph.heads(prediction, regression.entry)
    states, nexts = keys_of(prediction), np.full(count, UNKNOWN)
    sample = Sample(regression.entry.site, heads, states, nexts, blank, blank, blank, blank, blank)
    sample.regression, sample.bootstrap, sample.action = regression, bootstrap, action
    targets = by_row(numbers(regression.target), regression.target.shape, count)
    if choice and not len(choice.trained) % count:
        _add_choice(sample, choice)
    elif action and (given := by_row(numbers(action[0]), action[0].shape, count)) is not None:
        sample.actions = given[:, 0]
    elif gradient.shape[1] > 1 and (gradient != 0).sum(1).max() == 1 and prediction.dim() == 2:
        columns = np.abs(gradient).argmax(1)  # A whole table of targets, with one column changed
        sample.actions, sample.columns = columns.astype(float), gradient.shape[1]
        targets = None if targets is None else targets[np.arange(count), columns][:, None]
    if bootstrap:
        sample.nexts, sample.rewards = keys_of(bootstrap.value), bootstrap.rewards
        sample.values = bootstrap.values
        if is_categorical:  # The projection scatters the next state's probabilities.
            earlier = (e.outputs[0] for e in graph.behind(regression.target, regression.entry))
            tables = (keys_of(table) for table in earlier if table.shape == prediction.shape)
            sample.nexts = next((k for k in tables if (k != UNKNOWN).any()), sample.nexts)
        if rows and _has_several_nexts(update, bootstrap, prediction):
            sample.nexts = nexts
        depths = [
            rows and (t := rows.of(side)) and t.depth for side in (prediction, bootstrap.value)
        ]
        if all(depths) and depths[1] > depths[0]:  # type: ignore[operator]
            # A model has made that next state from the present one.
            sample.nexts = np.where(sample.nexts == states, UNKNOWN, sample.nexts)
        # A script may fill in the values of only those rows that go on.
        sample.factors = np.where(
            (sample.values == 0) & (sample.nexts == UNKNOWN), 0, bootstrap.factors
        )
        sample.targets = sample.rewards + sample.factors * sample.values
    elif targets is not None and targets.shape[1] == 1 and rows:
        sample.targets = targets[:, 0]
        _guess_value(update, sample)
    is_critic = bootstrap or sample.columns or action or (sample.nexts != UNKNOWN).any()
    return _kept(sample, gradient.any(1)) if is_critic or count == 1 else None


def _has_several_nexts(update: UpdateRead, bootstrap: Bootstrap, prediction: torch.Tensor) -> bool:
    """Whether the bootstrap is made of the values of several later states, as Retrace's is."""
    graph, rows = update.reading.graph, update.rows
    assert rows is not None
    heads = (
        e for e in graph.behind(bootstrap.value, bootstrap.value_reader) if e.index in graph.layers
    )
    present, *others = (rows.of(t) for t in (prediction, *(head.outputs[0] for head in heads)))
    seen = [frozenset(each.keys.flatten().tolist()) for each in (present, *others) if each]
    return len(set(seen)) > 1 + bool(present)


def _add_choice(sample: Sample, choice: Choice) -> None:
    """Quantiles or atoms may come before a table's actions, or after them."""
    table, count = choice.output, len(sample.states)
    actions = by_row(choice.actions.ravel(), table.shape, count)  # An ensemble's axis comes first.
    assert actions is not None
    sample.choice, sample.actions = choice, actions.max(1)
    sample.columns = table.shape[-1 if table.shape[:-1].numel() == len(choice.trained) else -2]
    sample.action = None if choice.given is None else (choice.given, choice.entry)


def _guess_value(update: UpdateRead, sample: Sample) -> None:
    """For a target made outside torch: the best value of the latest pass that the loss lacks."""
    graph, count = update.reading.graph, len(sample.states)
    own = {index + 1 for index in graph.layers}
    calls = [c for c in update.calls.latest() if c.index > graph.fresh_from and c.index not in own]
    calls = [call for call in calls if call.rows == count and call.outputs]
    if calls:
        settle(calls)
        others = [call for call in calls if not np.array_equal(call.keys, sample.states)]  # type: ignore[arg-type]
        call = (others or calls)[-1]
        table = numbers(list(call.outputs.values())[-1])
        if table is not None and call.keys is not None:
            sample.nexts, sample.values = call.keys, table.reshape(count, -1).max(1)
            sample.value_site = update.calls.site_of(call, sample.site)


def _kept(sample: Sample, trained: Any) -> Sample:
    rows = np.flatnonzero(trained)[:_MOST_ROWS]
    columns: dict[str, Any] = {name: getattr(sample, name)[rows] for name in _COLUMNS}
    return replace(sample, **columns)
