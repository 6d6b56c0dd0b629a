"""The rows that a sampler of tokens is given. Each is logits in falling order, [rows, K].

A draw from a large vocabulary is dear, and which row shows a mistake depends on all four options
together. So many rows are made up, and those are kept in which the usual mistakes show most.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import scipy
import torch

from workbench.auditing.rows import EvenRow
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Subject
from workbench.auditing.tokens.filters import Filters, Ranked, Ranks, Target
from workbench.auditing.tokens.mistakes import Mistake, usual_mistakes

_CANDIDATE_TOKENS = 2**16
_PLAIN = 0.1  # a separation that some hundred draws show; more is no better
_FAINT = 1e-5  # one that takes millions
_NAMING = 0.01  # the worth of telling two mistakes apart, beside that of finding one
_FAR = 40  # so far below the rest that a whole vocabulary of such tokens weighs nothing
_DECOY = 0.7


def least_width(filters: Filters) -> int:
    """Returns a vocabulary in which each filter has something to cut. Kernels like powers of 2."""
    return 1 << math.ceil(math.log2(max(16, filters.top_k + 4, min(4 / filters.top_p, 256))))


def telling_width(filters: Filters) -> int:
    """Returns one in which top-k also cuts enough for a later filter to show it."""
    return least_width(replace(filters, top_k=filters.top_k + min(filters.top_k, 512)))


def lifelike_row(width: int) -> Floats:
    """Returns a row as a language model's: a few likely tokens, and a long tail by Zipf's law."""
    return np.asarray(-1.2 * np.log(np.arange(width) + 2.0)[None])


def sloping_row(filters: Filters, width: int) -> Floats:
    """Returns a row without ties, in which most of the probability lies far down the ranks."""
    return np.asarray(-filters.temperature * np.linspace(0, 2, width)[None])


def tail_row(filters: Filters, width: int) -> Floats:
    """Returns one likely token, and equally rare ones of which the filters keep all they can."""
    head = min(filters.top_k or width, width) * filters.top_p
    head = min(head, 0.5 / filters.min_p) if filters.min_p else head
    return np.asarray(-filters.temperature * math.log(max(head, 1)) * (np.arange(width) > 0)[None])


class Candidates:
    """Made-up rows of that width, and what each sound order of the filters does with them."""

    def __init__(self, filters: Filters, subject: Subject, width: int) -> None:
        self._filters, self._width = filters, width
        self._logits = _made_up(filters, min(width, telling_width(filters)))
        self._rows = as_given(subject, self._logits)[1]
        self._targets = [Target(self._rows, order) for order in filters.orders()]

    def telling(self, count: int) -> Floats:
        """Returns the rows that best tell each order from the others and from every mistake."""
        orders = self._filters.orders()
        wrong = [mistake.filters for order in orders for mistake in usual_mistakes(order)]
        sound = list(map(_root_shares, self._targets))
        others = [_root_shares(Target(self._rows, other)) for other in wrong]
        pairs = [*itertools.product(sound, [*sound, *others])]
        finding = len(pairs)
        pairs += itertools.combinations(others[: len([*usual_mistakes(orders[0])])], 2)
        gaps = np.sqrt(np.minimum([_separation(*pair) for pair in pairs], _PLAIN))
        gaps /= np.maximum(gaps.max(1, keepdims=True), 1e-9)
        gaps[finding:] *= _NAMING
        chosen, covered = list[int](), np.zeros((len(gaps), 1))
        for _ in range(count):
            # What no row shows yet counts for most. After that, a second look is worth a little.
            worth = np.sqrt(np.maximum(gaps, covered)).sum(0) + 1e-4 * gaps.sum(0)
            worth[chosen] = -1
            chosen.append(int(worth.argmax()))
            covered = np.maximum(covered, gaps[:, chosen[-1:]])
        return self._widened(chosen)

    def refuting(self, order: Filters, mistakes: list[Mistake]) -> Floats | None:
        """Returns the row that best tells the order from these mistakes, if any row can."""
        sound, worth = _root_shares(Target(self._rows, order)), np.zeros(len(self._logits))
        for mistake in mistakes:
            gaps = _separation(sound, _root_shares(Target(self._rows, mistake.filters)))
            worth += np.sqrt(gaps / gaps.max()) if gaps.max() > _FAINT else 0
        return self._widened([int(worth.argmax())]) if worth.any() else None

    def finest(self) -> Floats:
        """Returns a row for a small bias: a certain cut-off, and unequal shares up to a quarter."""
        ranks = np.arange(self._logits.shape[1])
        worth = np.ones(len(self._logits))
        for target in self._targets:
            shares = target.shares(ranks, ranks + 1)[0]
            logs = np.log(np.maximum(shares, 1e-300))
            spread = (shares * (logs - (shares * logs).sum(1, keepdims=True)) ** 2).sum(1)
            own = 1e-9 + np.minimum(spread, 0.5) * shares[:, 0] * (1 - shares[:, 0]) ** 3
            worth = np.minimum(worth, own * target.is_certain[:, 0])
        return self._widened([int(worth.argmax())])

    def _widened(self, chosen: list[int]) -> Floats:
        rows = self._logits[chosen]
        rest = rows[:, -1:] - _FAR * self._filters.temperature
        return np.hstack([rows, np.repeat(rest, self._width - rows.shape[1], 1)])


def _made_up(filters: Filters, width: int) -> Floats:
    """Returns slopes with steps in them, some at top-k and min-p, and some that end early."""
    random, count = np.random.default_rng(5), max(16, _CANDIDATE_TOKENS // width)

    def spread(low: float, high: float) -> Floats:
        return np.exp(random.uniform(math.log(low), math.log(high), (count, 1)))

    def some(share: float) -> Floats:
        return np.asarray(random.random((count, 1)) < share, dtype=np.float64)

    ranks = np.arange(width)
    falls = spread(0.05 / width, 1.5) * random.uniform(0.5, 1.5, (count, width))
    for _ in range(3):
        falls += (ranks == spread(1, width).astype(int)) * spread(0.1, 3) * some(0.4)
    if filters.top_k:
        falls += (np.abs(ranks - filters.top_k) <= 1) * spread(0.05, 0.6) * some(0.7)
    if filters.min_p:
        near = np.abs(-math.log(filters.min_p) + random.normal(0, 0.5, (count, 1)))
        falls += (ranks == spread(1, min(width, 6)).astype(int)) * near * some(0.4)
    falls[:, 0] = 0
    # Without the temperature's factor, a row survives rounding even if that is tiny.
    logits = -falls.cumsum(1) * np.where(some(0.85), filters.temperature, 1)
    return np.where((ranks >= spread(2, width + 1)) * some(0.4), -np.inf, logits)


def _root_shares(target: Target) -> tuple[Floats, Floats]:
    """Returns the shares of each rank, and of all from it on, where their noise is even."""
    width = target.rows.logits.shape[1]
    ranks = np.arange(width)
    low, high = target.shares(np.tile(ranks, 2), np.append(ranks + 1, np.full(width, width)))
    return np.arcsin(np.sqrt(low, dtype=np.float32)), np.arcsin(np.sqrt(high, dtype=np.float32))


def _separation(one: tuple[Floats, Floats], other: tuple[Floats, Floats]) -> Floats:
    """Returns, for each row, about what one draw tells of which target it came from."""
    return np.asarray(np.maximum(one[0] - other[1], other[0] - one[1]).max(1).clip(0) ** 2)


def as_given(
    subject: Subject, logits: Floats, offset: Floats | float = 0
) -> tuple[list[torch.Tensor], Ranked]:
    """Returns the subject's inputs for these rows, and the logits that those really hold."""
    if not subject.settings.logits:
        given = subject.inputs(scipy.special.softmax(logits, 1))
        return given, _held(subject, given)
    # 16 bits are finest around 0. Wider types get log-probabilities, as any sampler does.
    is_coarse = subject.dtype.itemsize == 2
    top = logits[:, :1] if is_coarse else scipy.special.logsumexp(logits, 1, keepdims=True)
    given = [subject.tensor(logits - top + offset)]
    if subject.settings.mask:  # A forbidden token would be the likeliest, but for the mask.
        mask = given[0].isfinite()
        given = [torch.where(mask, given[0], given[0][:, :1] + 1), mask]
    return given, _held(subject, given)


def _held(subject: Subject, given: list[torch.Tensor]) -> Ranked:
    logits = given[0].double() if subject.settings.logits else given[0].double().log()
    if subject.settings.mask:
        logits = logits.masked_fill(~given[1], -math.inf)
    return Ranked(logits.cpu().numpy(), torch.finfo(subject.dtype).eps)


def shuffled(count: int, width: int) -> Ranks:
    """Returns the token of each rank. In the first two rows, the likeliest is at either end."""
    tokens = np.random.default_rng(6).permuted(np.tile(np.arange(width), (count, 1)), axis=1)
    for row, end in zip(tokens, (0, width - 1), strict=False):
        row[row == end], row[0] = row[0], end
    return tokens


def even_row(orders: list[Filters], subject: Subject, width: int, most: int) -> EvenRow | None:
    """Returns a row of which each order keeps the same equal tokens: two at least, up to `most`.

    A uniform row will not do. It is all ties, so any part of it may be kept.
    """
    filters, tokens = orders[0], shuffled(1, width)[0]
    for count in range(min(most, width, filters.top_k or width), 1, -1):
        # Less likely tokens put top-p in the middle of the last kept one.
        spare = max(0, (count - 0.5) / filters.top_p - count)
        decoys = math.ceil(spare / _DECOY)
        if count + decoys > width:
            continue
        weights = np.append(np.ones(count), np.full(decoys, spare / max(decoys, 1)))
        probs = weights[None] ** filters.temperature / (weights**filters.temperature).sum()
        rows = _held(subject, subject.inputs(probs))
        if all(t.sure == count == t.most for t in (Target(rows, order) for order in orders)):
            row, symbols = np.zeros((1, width)), np.arange(width, dtype=np.int32) % count
            row[:, tokens[: count + decoys]], symbols[tokens[:count]] = probs, range(count)
            return EvenRow(row, count, torch.tensor(symbols, device=subject.backend.device))
    return None


def possible_tokens(subject: Subject, row: Floats) -> tuple[Ranks, int]:
    """Returns the tokens that may be drawn from `subject.inputs(row)`, and the fewest kept."""
    tokens = np.argsort(-row)
    rows = _held(subject, subject.inputs(row[None, tokens]))
    targets = [Target(rows, order) for order in Filters.declared(subject.settings).orders()]
    return tokens[: max(t.most.item() for t in targets)], min(t.least.item() for t in targets)
