"""Recomputes the returns and advantages of token batches from the tensors behind them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.inspecting.rollouts.measured_tokens import explain_tokens
from workbench.inspecting.rollouts.tokens import group_size
from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import dense, measurable
from workbench.watching.events import on
from workbench.watching.learning.graph import Floats, Graph, only_moves
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import Regression, Weighting
from workbench.watching.rule import Rule
from workbench.watching.rules.learning.bonuses import BONUS
from workbench.watching.rules.learning.kl_rewards import kl_reward
from workbench.watching.sites import Site

_FEWEST_TOKENS = 4
_FIRST_UPDATES = 4
_CANDIDATES = 4
_SUMS = ("add", "sub", "rsub", "addcmul", "cumsum")

Indices = NDArray[np.intp]


@dataclass
class Source:
    """A tensor from which a result was computed, and its rows that are in the minibatch."""

    tensor: torch.Tensor
    rows: Indices
    reader: Entry

    def numbers(self) -> Floats:
        return _numbers(self.tensor)[self.rows]


class TokenReturns(Rule):
    """Judges the first few updates of a script without an environment, and then ever fewer."""

    checks = (RETURNS, BOUNDARY, BONUS)

    def setup(self) -> None:
        self._updates = 0
        self._found = False
        self._critics: set[int] = set()
        """The memories of the weights of each value head that has been trained."""

    @on(UpdateRead)
    def see_update(self, event: UpdateRead) -> None:
        reading, graph = event.reading, event.reading.graph
        regressions = [each for each in reading.regressions if _is_batch(each.target)]
        if event.log.streams or self._found or not (regressions or reading.weightings):
            return
        self._updates += 1
        if self._updates > _FIRST_UPDATES and self._updates.bit_count() > 1:
            return
        for regression in regressions[:1]:
            self._see_targets(graph, regression)
        for weighting in reading.weightings[:1]:
            self._see_weights(graph, weighting, regressions)
            self._see_kl(graph, weighting)

    def _see_kl(self, graph: Graph, weighting: Weighting) -> None:
        if (term := kl_reward(graph, weighting)) is None:
            return
        self.mark_checked(BONUS)
        if term.coefficient > 0:
            message = (
                "Distance from a reference is rewarded: the reward rises by "
                f"{term.coefficient:.3g} with each nat of KL divergence, so the policy runs away."
            )
            fix = "Subtract the KL term, log π − log π_ref, from the rewards."
            self.report(BONUS, "warning", message, fix, term.site, key="reward")

    def _see_targets(self, graph: Graph, regression: Regression) -> None:
        for entry in graph.behind(regression.prediction, regression.entry):
            if entry.index in graph.layers and entry.outputs[0].requires_grad:
                self._critics.update(map(memory_of, graph.weights_of(entry)))
        self._judge(graph, regression.target, regression.entry, [regression], are_targets=True)

    def _see_weights(self, graph: Graph, weighting: Weighting, critics: list[Regression]) -> None:
        factor = weighting.factor
        if not measurable(factor) or self._found:
            return
        if (maker := graph.maker(factor, weighting.entry)) and maker.op.name == "neg":
            factor = maker.inputs[0]
        if _is_batch(factor):
            # A loss that pushes against its advantages is another fault, at another line.
            pushes = weighting.weights.size == factor.numel()
            if pushes and weighting.weights @ _numbers(factor).ravel() > 0:
                self._judge(graph, factor, weighting.entry, critics, are_targets=False)
        elif factor.dim() and factor.numel() == len(factor) > 3:
            self._judge_groups(graph, factor, weighting.entry)

    def _judge(
        self,
        graph: Graph,
        theirs: torch.Tensor,
        use: Entry,
        critics: list[Regression],
        are_targets: bool,
    ) -> None:
        gradient = graph.gradient(use)
        if gradient is None or gradient.shape != theirs.shape:
            return
        mask, numbers = _numbers(gradient) != 0, _numbers(theirs)
        if mask.sum() < 2 * _FEWEST_TOKENS:
            return
        sources = [
            s for s in _sources(graph, theirs, use) if s.tensor.shape[1:] == theirs.shape[1:]
        ]
        predictions = [
            _numbers(c.prediction) for c in critics if c.prediction.shape == theirs.shape
        ]
        values, rewards = [], []
        for source in sources:
            own = source.numbers()[mask]
            if not own.std() or not abs(np.corrcoef(own, numbers[mask])[0, 1]) < 1 - 1e-9:
                continue
            is_predicted = any(np.allclose(own, each[mask], 1e-3, 1e-4) for each in predictions)
            if is_predicted or self._critics & graph.heads(source.tensor, source.reader):
                values.append(source)
            else:
                rewards.append(source)
        # The values are among the first that the critic led to, and the rewards among the last.
        values, rewards = _distinct(values), _distinct(rewards[::-1])
        candidates = ([source.numbers() for source in each] for each in (rewards, values))
        if (found := explain_tokens(numbers, mask, are_targets, *candidates)) is None:
            return
        explanation = found.explanation
        self.findings.checked.add(RETURNS.code)
        if explanation.terminations != "unclear":
            self.findings.checked.add(BOUNDARY.code)
        self.understanding.say(
            "target" if are_targets else "advantages",
            explanation.words,
            formula=explanation.formula,
            gamma=explanation.gamma,
            gae_lambda=explanation.gae_lambda,
        )
        for finding in explanation.findings[:1]:
            value = None if found.values is None else values[found.values].tensor
            parts = rewards[found.rewards].tensor, value
            site = _blamed(graph, explanation.formula, theirs, use, *parts)
            check = RETURNS if finding.code == RETURNS.code else BOUNDARY
            self.report(
                check, finding.severity, finding.message, finding.fix, site, finding.evidence
            )
            self._found = True

    def _judge_groups(self, graph: Graph, factor: torch.Tensor, use: Entry) -> None:
        """Judges one weight for each sequence, which GRPO and its like compare within groups."""
        sources = [s for s in _sources(graph, factor, use) if s.tensor.numel() == len(s.tensor)]
        whole = [s for s in sources if len(s.tensor) == max(len(s.tensor) for s in sources)]
        if len(whole) < 2:
            return
        columns = [_numbers(source.tensor).ravel() for source in whole]
        weights = columns[-1]
        # The oldest come first. A later one may itself be the reordered weights.
        rewards = [*{each.tobytes(): each for each in columns[:-1]}.values()][-2 * _CANDIDATES :]
        rewards = [each for each in rewards if abs(each.mean()) > 1e-3 * each.std()]
        count = len(weights)
        orders = [
            np.arange(count).reshape(n, -1).T.ravel() for n in range(1, count) if not count % n
        ]
        for order in orders:  # A group's sequences are neighbours, or lie at equal strides.
            if size := next(
                filter(None, (group_size(r[order], weights[order]) for r in rewards)), 0
            ):
                words = f"Weights = each sequence's reward less the mean of its group of {size}."
                self.understanding.say(
                    "advantages", words, formula="group-relative", group_size=size
                )
                self.findings.checked.add(RETURNS.code)
                return
        for order in orders[1:]:
            if any(group_size(each, weights[order]) for each in rewards):
                moved = int((np.abs(weights - weights[order]) > 1e-4 * weights.std()).sum())
                message = (
                    "The advantages are wrong: they were flattened in another order than their "
                    f"rewards, so {moved:,} of {count:,} sequences are trained with another's."
                )
                fix = "Flatten them in the order in which the rewards were put into groups."
                first = next(i for i, each in enumerate(columns) if np.array_equal(each, weights))
                maker = graph.tape.maker(whole[first].tensor) or use
                self.report(RETURNS, "error", message, fix, maker.site, {"formula": "misordered"})
                self._found = True
                return


def _is_batch(tensor: torch.Tensor) -> bool:
    return measurable(tensor) and tensor.dim() == 2 and tensor.shape[1] >= _FEWEST_TOKENS


def _numbers(tensor: torch.Tensor) -> Floats:
    return np.asarray(tensor.detach().cpu().double().numpy())


def _distinct(sources: list[Source]) -> list[Source]:
    kept: dict[bytes, Source] = {}
    for source in sources:
        if len(kept) < _CANDIDATES:
            kept.setdefault(source.numbers().tobytes(), source)
    return list(kept.values())


def _sources(graph: Graph, result: torch.Tensor, use: Entry) -> list[Source]:
    """Returns the float tensors behind a result with a row for each sequence, oldest first.

    It goes back as far as the networks, and follows the result's rows through minibatching.
    """
    found: dict[int, Source] = {}
    seen: set[int] = set()
    waiting = [(result, np.arange(len(result)), len(result), use)]
    while waiting:
        tensor, rows, count, reader = waiting.pop()
        if measurable(tensor) and tensor.shape[:1] == (count,):
            known = found.setdefault(id(tensor), Source(tensor, rows, reader))
            known.reader = min(known.reader, reader, key=lambda entry: entry.index)
        for entry in graph.sources(tensor, reader):
            if entry.index in seen or entry.index in graph.layers:
                continue
            seen.add(entry.index)
            picked = _picked(entry, tensor) if tensor.shape[:1] == (count,) else None
            if picked is None:
                waiting += [(read, rows, count, entry) for read in entry.inputs]
            else:
                waiting.append((entry.inputs[0], picked[rows], len(entry.inputs[0]), entry))
    return sorted(found.values(), key=lambda source: source.reader.index)


def _picked(entry: Entry, result: torch.Tensor) -> Indices | None:
    """Returns which rows of its first operand the operation took, if that is all that it did."""
    inputs = entry.inputs
    if not (inputs and all(map(dense, inputs)) and inputs[0].dim() and dense(result)):
        return None
    whole = inputs[0]
    if whole.shape[1:] != result.shape[1:] or entry.op.writes:
        return None
    if entry.op.name in ("index", "index_select") and len(inputs) == 2 and inputs[1].dim() == 1:
        index = inputs[1].cpu().numpy()
        rows: Indices = np.flatnonzero(index) if index.dtype == bool else index
        return rows if len(rows) == len(result) and rows.max() < len(whole) else None
    if entry.op.view and len(result) < len(whole) and whole.stride(0) == result.stride(0) > 0:
        first = int(result.storage_offset() - whole.storage_offset()) // whole.stride(0)
        return first + np.arange(len(result))
    return None


def _downstream(
    graph: Graph, entries: list[Entry], source: torch.Tensor
) -> Iterator[tuple[Entry, int]]:
    """Yields the entries that depend on the source, each with how many of its operands do."""
    reached: set[int] = set()
    for entry in entries:
        count = sum(
            read is source or any(made.index in reached for made in graph.sources(read, entry))
            for read in entry.inputs
        )
        if count:
            reached.add(entry.index)
            yield entry, count


def _blamed(
    graph: Graph,
    mistake: str,
    theirs: torch.Tensor,
    use: Entry,
    rewards: torch.Tensor,
    values: torch.Tensor | None,
) -> Site:
    """Returns the line of the TD error, of the running sum, or of what is done with it later."""
    entries = graph.behind(theirs, use)
    paid = list(_downstream(graph, entries, rewards))
    sums = [entry for entry, count in paid if count > 1 and entry.op.name in _SUMS]
    commonest = Counter(entry.site.key for entry in sums).most_common(1)
    running = [entry for entry in sums if entry.site.key == commonest[0][0]]
    suspects: list[Entry] = []
    if mistake in ("no-values-added", "no-baseline"):
        suspects = [use]
    elif mistake in ("standardised-returns", "negated"):
        suspects = [entry for entry, _ in reversed(paid) if entry.op.name in (*_SUMS, "neg")]
    elif mistake == "reversed":
        suspects = [entry for entry, _ in reversed(paid) if entry.op.name in ("stack", "cat")]
    elif mistake == "last-zero":
        suspects = [entry for entry, _ in reversed(paid) if entry.op.moves]
    elif mistake == "mask-cuts" and running:
        carried = {entry.index for entry in graph.behind(running[-1].outputs[0])}
        later = (e for e, _ in paid if e.index in carried and e.index > running[0].index)
        suspects = [entry for entry in later if any(map(_is_mask, entry.inputs))]
    elif mistake in ("padding-leaks", "same-value", "misplaced") and values is not None:
        suspects = [e for e, _ in _downstream(graph, entries, values) if e.op.name in _SUMS]
    first = [entry for entry, _ in paid if not only_moves(entry)]
    return [*suspects, *running, *first, use][0].site


def _is_mask(tensor: torch.Tensor) -> bool:
    return dense(tensor) and bool(((tensor == 0) | (tensor == 1)).all() and tensor.any())
