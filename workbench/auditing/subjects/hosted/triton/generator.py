"""Watches Triton's generator, Philox, whose numbers depend only on a seed and an offset.

It replaces the one that is chosen, and traces a fault in the streams to the seeds and offsets.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.auditing.subjects.hosted.triton.arithmetic import Value, unsigned
from workbench.auditing.subjects.numbers import Chosen, RandomNumbers, Replaced
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import CORRELATED, DUPLICATE, FROZEN, SERIAL, SHIFTED

_WORDS_USED = {"rand": 1, "randint": 1, "randn": 2}  # of the four that Philox gives
_MOST_KEPT = 2**19  # lanes of one launch
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xD2E7470EE14C6C93], "u8")

_NEW_SEED = "Pass a new seed in each call, or add to the offsets all that earlier calls have drawn."
_OWN_OFFSETS = (
    "Give every number its own offset, counted over the whole launch: as in row * K + cols, where "
    "row includes tl.program_id."
)


class Draw(NamedTuple):
    """One call of Philox, by many programs at once."""

    function: str
    """What the kernel called, such as `rand`."""
    inputs: Sequence[Value]
    """Four words of the counter, and two of the key."""
    shape: tuple[int, ...]
    programs: Value
    active: Value
    where: Callable[[], Where]

    def lanes(self, value: Value) -> Value:
        """Lists a value for each lane of each active program, one program after another."""
        by_program = np.moveaxis(np.broadcast_to(value, self.shape), -1, 0)
        return np.ravel(by_program[np.broadcast_to(self.active, self.shape[-1])])

    def pair(self, first: int) -> Value:
        low, high = (unsigned(word).astype("u8") for word in self.inputs[first : first + 2])
        return np.asarray(low ^ (high << np.uint64(32)))

    def identities(self) -> Value:
        """Returns integers that are equal where the seed and the offset are."""
        return np.asarray(self.pair(0) + self.pair(2) * _MIXERS[0] + self.pair(4) * _MIXERS[1])


class _Record(NamedTuple):
    """The lanes that drew on one line."""

    identities: Value
    seeds: Value
    offsets: Value
    programs: Value


_Launch = dict[Where, list[_Record]]


class Generator:
    """Sees every call of Philox in the kernels of one host."""

    def __init__(self, numbers: RandomNumbers) -> None:
        self._numbers, self._counts = numbers, True
        self._launches: dict[str, deque[_Launch]] = defaultdict(lambda: deque(maxlen=2))
        self._launch: _Launch = {}
        self._room = 0
        self._choice: tuple[Chosen | None, int] = (None, 0)
        """The chosen number of the latest draw, and the count after it."""
        self._earlier: list[Value] = []
        self._target: tuple[int, int] | None = None
        """The identity of the chosen number, and which of its words it is."""
        self._pending: tuple[Draw, int, int] | None = None

    def start(self, kernel: str, remember: bool, counts: bool) -> None:
        """Begins a launch. Its seeds and offsets are kept for `explain` only with `remember`."""
        self._launch, self._room, self._counts = {}, _MOST_KEPT * (remember and counts), counts
        if self._room:
            self._launches[kernel].append(self._launch)

    def draw(self, draw: Draw, words: Sequence[Value]) -> Sequence[Value]:
        """Counts the words, and returns them with the chosen one replaced."""
        if self._room > 0:
            parts = (draw.identities(), draw.pair(4), draw.pair(0), draw.programs)
            record = _Record(*map(draw.lanes, parts))
            self._launch.setdefault(draw.where(), []).append(record)
            self._room -= len(record.seeds)
        if not self._counts:
            return words
        numbers, used = self._numbers, _WORDS_USED.get(draw.function, 4)
        if numbers.chosen is not self._choice[0] or numbers.drawn < self._choice[1]:
            self._earlier, self._target = [], None  # This is another call of the host code.
        programs = int(np.broadcast_to(draw.active, draw.shape[-1]).sum())
        chosen = numbers.take(used * programs * int(np.prod(draw.shape[:-1])))
        self._choice = numbers.chosen, numbers.drawn
        if not numbers.chosen:
            return words
        # A kernel may compute one number twice. It must get the same both times.
        identities = draw.identities()
        if chosen:
            lane, word = divmod(chosen.number, used)
            identity = draw.lanes(identities)[lane]
            if not any(identity in earlier for earlier in self._earlier):
                self._target, self._pending = (identity, word), (draw, lane, word)
        if not self._target:
            self._earlier.append(draw.lanes(identities))
            return words
        identity, word = self._target
        bits = _bits(numbers.chosen.word, words[word].itemsize, draw.function)
        changed = np.where(identities == identity, bits, words[word])
        return [*words[:word], changed, *words[word + 1 :]]

    def returned(self, results: Sequence[Value]) -> None:
        """Takes what the kernel got from the function that it called."""
        if self._pending:
            (draw, lane, word), self._pending = self._pending, None
            value = draw.lanes(results[min(word, len(results) - 1)])
            value = unsigned(value) if value.dtype.kind == "i" else value
            self._numbers.replaced = Replaced(
                f"tl.{draw.function}", value[lane].item(), draw.where()
            )

    def explain(self, finding: Finding) -> Finding:
        """Adds the line and the cause to a fault in the streams, from the latest two launches."""
        causes = [
            cause
            for launches in self._launches.values()
            for where in launches[-1]
            for cause in _causes(finding.code, where, launches)
        ]
        if not causes:
            return finding
        _, where, cause, fix = min(causes, key=lambda cause: cause[0])
        return replace(
            finding,
            message=f"{finding.message} {cause}",
            fix=fix or finding.fix,
            where=replace(finding.where, file=where.file, line=where.line),
        )


def _bits(word: int, size: int, function: str) -> Value:
    """Returns Philox's word for a chosen one. A uniform is made from all bits but the sign."""
    rest = 8 * size - 32
    bits = (word << rest) | ((1 << rest) - 1) * (word == 2**32 - 1)
    is_integer = function.startswith(("randint", "philox"))
    return np.array([bits if is_integer else bits >> 1], f"u{size}").view(f"i{size}")


def _causes(
    code: str, where: Where, launches: Sequence[_Launch]
) -> Iterator[tuple[int, Where, str, str]]:
    """Yields possible causes on this line, each as a rank, the line, the cause and the fix."""
    *before, now = (
        _Record(*map(np.concatenate, zip(*launch[where], strict=True)))
        for launch in launches
        if where in launch
    )
    if before and np.array_equal(before[0].identities, now.identities):
        cause = f"Every call draws here with seed {now.seeds[0]} and the same offsets."
        yield 0 if code == FROZEN.code else 2, where, cause, _NEW_SEED
    elif before and code in (FROZEN.code, SHIFTED.code, SERIAL.code, CORRELATED.code):
        again = np.flatnonzero(np.isin(now.identities, before[0].identities))
        if len(again):
            cause = f"This line uses {_pair(now, again[0])} again in the next call."
            yield 0, where, cause, _NEW_SEED
    order = np.argsort(now.identities, kind="stable")
    twice = np.flatnonzero(now.identities[order[1:]] == now.identities[order[:-1]])
    if len(twice) and code in (DUPLICATE.code, CORRELATED.code, SHIFTED.code):
        at = twice[order[twice + 1].argmin()]
        one, other = now.programs[order[at : at + 2]]
        who = f"Programs {one} and {other} both draw"
        who = f"Two lanes of program {one} draw" if one == other else who
        yield 1, where, f"{who} here with {_pair(now, order[at])}.", _OWN_OFFSETS
    yield 3, where, "Its random numbers are drawn here.", ""


def _pair(record: _Record, lane: int) -> str:
    return f"seed {record.seeds[lane]} and offset {record.offsets[lane]}"
