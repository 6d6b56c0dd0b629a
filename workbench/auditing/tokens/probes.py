"""The series of probes for a sampler of tokens.

The cut-offs are judged in the smallest vocabulary that has them, where draws are cheap. A large one
then gets the few draws that it takes to show a lost tail, or an index that overflows.
"""

import math
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch

from workbench.auditing.effort import Steps
from workbench.auditing.probes import TOO_FEW, Probes
from workbench.auditing.rows import EvenRow, one_hot_rows, tile
from workbench.auditing.settings import AuditSettings
from workbench.auditing.statistics.frequencies import check_reach
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.statistics.streams import SYMBOLS
from workbench.auditing.subjects.base import Draw, MisbehavedError, Shape, Subject
from workbench.auditing.tokens import rows
from workbench.auditing.tokens.filters import Filters
from workbench.auditing.tokens.judging import LEAST_TAIL, Judge
from workbench.auditing.tokens.log_probs import check_token_log_probs
from workbench.auditing.tokens.tally import Tally
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.samplers.checks import (
    BAD_INPUT,
    BIAS,
    CHOSEN_UNIFORMS,
    FREQUENCY_CHECKS,
    GRAPH_REPLAY,
    LAYOUT,
    LIMIT,
    LOG_PROB,
    STREAM_CHECKS,
    TAIL,
    TOKENS,
)
from workbench.samplers.settings import MAX_VOCABULARY

_CHEAP_WIDTH, _TAIL_WIDTH = 64, 2048
_LADDER = (512, _TAIL_WIDTH, 8192, 32_768, 131_072, MAX_VOCABULARY)
_FEW_THREADS = (1, 4)
_MOST_ENTRIES, _ENOUGH_THREADS = 2**19, 1024  # in a call
_QUICK_CALL = 0.01  # seconds
_SHARES_OF_ALPHA, _TESTS = 6, 8  # what the streams leave, for six tallies and two tests of reach
_OFFSET = 100  # some models' logits lie there, and e to that power is no float32
_OFFSET_FIX = "Normalise the row first, with its largest logit subtracted before any exponential."


class _SettledError(Exception):
    """A finding explains the sampler's draws. Later probes would only be upset by it."""


class TokenProbes(Probes):
    """Probes a sampler against the distribution that its declared filters define."""

    def __init__(self, subject: Subject, settings: AuditSettings, isolated: bool) -> None:
        super().__init__(subject, settings, isolated)
        self._filters = Filters.declared(settings)
        self._judge = Judge(self._filters)
        self._width = rows.least_width(self._filters)
        """That of the calls which need no large vocabulary."""
        self._declared = self._fixed
        self._widest: Tally | None = None
        self._why_no_tail = "the filters, or the vocabulary, leave no rare tokens."
        self._alpha_each = self._alpha * _SHARES_OF_ALPHA / _TESTS

    def _categorical(self) -> Steps:
        try:
            yield from self._tokens()
        except _SettledError:
            self.evidence.stop_before(*STREAM_CHECKS, TAIL, LOG_PROB, LAYOUT, BAD_INPUT)

    def _tokens(self) -> Steps:
        with self.effort.not_counting():
            yield from self._find_cheap_calls()
        yield from self._measure_speed()
        self.effort.start_again()
        yield from self._cut_offs()

        small = self._shape(8, 16, 0, share=0.02)
        if math.prod(small) <= _MOST_ENTRIES:
            yield from self._try_chosen_uniforms(small)
        else:
            self.evidence.skip("its calls are too large to be repeated.", CHOSEN_UNIFORMS)
        yield from self._even_streams(small)
        yield from self._one_hot(small)
        if not self._fixed:
            yield from self._one_hot_once(self._shape(3, 1500, 0, share=0.03))
        if not self._subject.settings.logits:
            yield from self._short_rows(self._shape(64, 64, 0, share=0.05, rounds=2))
        yield from self._large_vocabularies()

        self.stage = "one row, for a small bias"
        shape = self._shape(64, 64, 0, share=0.3, rounds=8)
        row = rows.Candidates(self._filters, self._subject, shape[2]).finest()
        finest = yield from self._check(row, shape, self.effort.last_share(0.6))
        pooled = finest.pooled(self._judge.orders[0])
        self._state_power(pooled, pooled.trials_to_conclude())
        if all(found.severity != "error" for found in self.evidence.findings.values()):
            self.evidence.add([], self._account(finest))
        yield from self._invalid_rows(small)

    # Shapes.

    def _shape(
        self, envs: int, agents: int, width: int, share: float = math.inf, rounds: float = 1
    ) -> Shape:
        width = max(width, self._width)
        while envs * agents * width > _MOST_ENTRIES:
            envs, agents = (envs // 2, agents) if envs >= agents else (envs, agents // 2)
        return super()._shape(envs, agents, width, share, rounds * width / self._width)

    def _find_cheap_calls(self) -> Steps:
        """Turns to a small vocabulary if the sampler takes one, since a pass needs many draws."""
        self.stage, subject = "the first call", self._subject
        first = self._shape(2, 5, 0)
        if self._fixed or self._width > _CHEAP_WIDTH:
            one_hot = subject.inputs(one_hot_rows(1, first[2]))
            subject.bind_inputs([row.expand(first).contiguous() for row in one_hot])(1)
            yield
        if not self._fixed:
            if self._width > _CHEAP_WIDTH and self._time_of((*first[:2], _CHEAP_WIDTH), first):
                self._width = _CHEAP_WIDTH
            return
        # On a GPU draws are cheap, and a wrong shape could cost the context.
        envs, agents, width = first
        if width <= 4 * self._width or subject.backend.kind == "cuda":
            return
        while seconds := self._time_of((envs, agents, self._width), first):
            self._fixed, envs = (envs, agents, self._width), 4 * envs
            is_slow = self.effort.is_timed and seconds > _QUICK_CALL
            entries = envs * agents * self._width
            if is_slow or envs * agents > 2 * _ENOUGH_THREADS or entries > _MOST_ENTRIES:
                return
            yield

    def _time_of(self, shape: Shape, known: Shape) -> float | None:
        """Returns a call's seconds, or None unless it draws rightly from one-hot rows.

        Each input starts a buffer that would hold the `known` shape, which native code may assume.
        """
        subject, size = self._subject, math.prod(shape)
        one_hot = tile(one_hot_rows(shape[0] * shape[1], shape[2]), *shape[:2])
        given = subject.inputs(one_hot)
        spare = [
            x.new_zeros(max(size, math.prod(known)))[:size].view(shape).copy_(x) for x in given
        ]
        try:
            seconds, actions = self._quickest(subject.bind_inputs(spare))
        except (MisbehavedError, SettingError):
            return None
        return seconds if (actions.cpu().numpy() == one_hot.argmax(-1)).all() else None

    def _quickest(self, draw: Draw) -> tuple[float, torch.Tensor]:
        """Returns the time of the quicker of two calls, since one may compile, and the actions."""
        times = [self.effort.seconds]
        for _ in range(2):
            actions = draw(1)
            times.append(self.effort.seconds)
        return float(np.diff(times).min()), actions

    def _climb(self) -> Generator[None, None, dict[Shape, float]]:
        """Returns ever wider shapes that the sampler takes in good time, with a call's seconds."""
        longest = max(1, self._settings.seconds / 10) if self.effort.is_timed else 10
        widths = [width for width in _LADDER if width > self._width]
        taken: dict[Shape, float] = {}
        for width in [self._width, *widths]:
            if (seconds := _foreseen(taken, width)) > longest:
                why = f"It was not given {width:,} tokens: a call would take about {seconds:.2g} s."
                self.evidence.add([], LIMIT.note(why, "Raise --seconds, or name it in --shape."))
                break
            try:
                with self.effort.not_counting():
                    shape = self._subject.fit((*_FEW_THREADS, width), exact=False)
                    row = np.exp(rows.tail_row(self._filters, shape[2]))
                    draw = self._subject.bind(tile(row / row.sum(), *shape[:2]))
                    seconds = self._quickest(draw)[0]
            except (MisbehavedError, SettingError) as error:
                why = f"It does not take 1 × 4 rows of {width:,} tokens. {error}"
                self.evidence.add([], LIMIT.note(why))
                break
            taken[shape] = seconds
            yield
            if shape[2] != width:
                break
        return taken

    # Probes.

    def _cut_offs(self) -> Steps:
        self.stage, subject, judge = "rows that show each cut-off", self._subject, self._judge
        shape = self._shape(64, 64, rows.telling_width(self._filters), share=0.1, rounds=8)
        candidates = rows.Candidates(self._filters, subject, shape[2])
        is_dear = shape[2] > _TAIL_WIDTH
        telling = candidates.telling(4 if is_dear else 8)
        tally = yield from self._check(telling, shape, 0.3 if is_dear else 0.1)
        if self.evidence.findings:
            return
        if (row := candidates.refuting(judge.orders[0], judge.not_ruled_out())) is not None:
            self.stage = "a row for the mistakes that are still open"
            yield from self._check(row, shape, 0.2)
        self.stage = "log-probabilities"
        self._record_log_probs(check_token_log_probs(subject, tally, judge.orders, *shape[:2]))
        if not subject.settings.logits or BIAS.code in self.evidence.findings:
            return
        self.stage = "logits far from 0"
        offsets = min(_OFFSET, 1000 * self._filters.temperature) * np.array([[1], [-1]])
        try:
            yield from self._check(telling[:2], shape, 0.02, offsets)
        except MisbehavedError as error:
            raise MisbehavedError(_blaming_the_offset(error.finding)) from error

    def _even_row(self, width: int) -> EvenRow:
        width = width if self._fixed else max(width, self._width)  # A graph's is not fitted.
        return self._find_even_row(width) or super()._even_row(width)

    def _find_even_row(self, width: int) -> EvenRow | None:
        return rows.even_row(self._judge.orders, self._subject, width, SYMBOLS)

    def _even_streams(self, small: Shape) -> Steps:
        if self._find_even_row(small[2]):
            yield from self._streams()
            yield from self._replayed_streams()
            return
        why = "no row is sure to keep two tokens, so its draws need no random numbers."
        self.evidence.skip(why, *STREAM_CHECKS, GRAPH_REPLAY)

    def _large_vocabularies(self) -> Steps:
        self.stage = "ever larger vocabularies"
        shares: dict[Shape, float] = {}
        if declared := self._declared:
            middle, takes_others = (*declared[:2], _TAIL_WIDTH), declared != self._fixed
            is_between = takes_others and self._width < _TAIL_WIDTH < declared[2]
            if is_between and self._time_of(middle, declared):
                shares[middle] = 0.1
            shares[declared] = 0.3 if takes_others else 0.15
        elif taken := (yield from self._climb()):
            *_, widest = taken
            for shape, seconds in taken.items():
                if shape[2] == _TAIL_WIDTH:
                    is_quick = seconds < _QUICK_CALL or not self.effort.is_timed
                    shares[self._shape(4, 16, _TAIL_WIDTH) if is_quick else shape] = 0.1
            if widest[2] != _TAIL_WIDTH:
                shares[widest] = 0.2
        for shape, share in shares.items():
            yield from self._long_rows(shape, share)
        if TAIL.code not in self.evidence.checked:
            self.evidence.skip(self._why_no_tail, TAIL)

    def _long_rows(self, shape: Shape, share: float) -> Steps:
        filters, evidence, width = self._filters, self.evidence, shape[2]
        self.stage = f"a vocabulary of {width:,}"
        long = [rows.tail_row(filters, width), rows.sloping_row(filters, width)]
        if width > _TAIL_WIDTH:
            telling = rows.Candidates(filters, self._subject, width).telling(1)
            long += [rows.lifelike_row(width), telling]
        tally = self._widest = yield from self._check(np.vstack(long), shape, share)
        kept = min(int(target.least[0, 0]) for target in tally.targets.values())
        if kept < LEAST_TAIL:
            return
        self._why_no_tail = TOO_FEW
        if unreached := check_reach(tally.by_rank[0, 1:], kept - 1, self._alpha_each):
            # That is also why any counts were uneven.
            evidence.findings.pop(BIAS.code, None)
            evidence.findings[TAIL.code] = unreached
            raise _SettledError
        if tally.trials[0, 0] >= LEAST_TAIL or TAIL.code in evidence.findings:
            evidence.add([TAIL])

    def _check(
        self, logits: Floats, shape: Shape, share: float, offset: Floats | float = 0
    ) -> Generator[None, None, Tally]:
        """Spends a share of the effort on these rows, and records what they show."""
        effort, orders = self.effort, self._judge.orders
        tally = Tally(self._subject, logits, orders, self._alpha_each, offset)
        (draw, threads), start = tally.bind(*shape[:2]), effort.seconds
        usual = max(4 * _CHEAP_WIDTH, self._fixed[2] if self._fixed else self._width)
        yield from effort.spend(draw, tally.add, threads, share, cost=max(1, shape[2] / usual))
        self.counting_rate = int(tally.trials.sum()) / (effort.seconds - start)
        has_cut = tally.targets[orders[0]].most < shape[2]
        self.evidence.draws_with_zeros += int(tally.trials[has_cut].sum())
        finding = self._judge.check(tally)
        if finding and np.any(offset):
            finding = _blaming_the_offset(finding)
        self.evidence.add(FREQUENCY_CHECKS, finding)
        # A fault in the streams can be behind uneven counts, but behind nothing else.
        if finding and (finding.evidence.get("cause") or "largest" not in finding.evidence):
            raise _SettledError
        return tally

    def _account(self, finest: Tally) -> Finding:
        """Returns the note of what was seen, and of what the draws leave open."""
        orders, widest = self._judge.orders, self._widest or finest
        said = [f"Its draws fit {' or '.join(f'({o})' if orders[1:] else str(o) for o in orders)}."]
        draws, bias = int(widest.trials.sum()), widest.pooled(orders[0]).smallest_bias()
        if widest.width == finest.width:  # It was given no other.
            draws, bias = self.effort.drawn, self.evidence.smallest_bias
        shown = f"a bias of {bias:.2g}" if bias < 0.5 else "only a gross fault"
        said.append(
            f"The largest vocabulary, {widest.width:,}, got {draws:,} draws: enough for {shown}."
        )
        if self._fixed and self._fixed != self._declared:
            said.append(f"The other draws had {self._fixed[2]:,} tokens, which it also takes.")
        seen = finest.compare(orders[0])
        if (rounding := float((seen.high - seen.low).max() / 2)) > 1e-3:
            said.append(f"A difference of up to {rounding:.2g} counts as rounding, not as bias.")
        if open_ := self._judge.not_ruled_out():
            said.append(f"The draws would also fit {'; '.join(m.words for m in open_)}.")
        evidence = {
            "orders": [order.order for order in orders],
            "vocabulary": widest.width,
            "draws": draws,
            "bias": bias,
            "rounding": rounding,
            "not_ruled_out": [mistake.cause for mistake in open_],
        }
        return TOKENS.note(" ".join(said), evidence=evidence)


def _blaming_the_offset(finding: Finding) -> Finding:
    if finding.severity != "error":
        return finding
    message = f"It goes wrong only when a constant is added to the logits. {finding.message}"
    evidence = finding.evidence | {"cause": "offset"}
    return replace(finding, message=message, fix=_OFFSET_FIX, evidence=evidence)


def _foreseen(taken: dict[Shape, float], width: int) -> float:
    """Extrapolates a call's seconds. Some samplers take the square of the width."""
    if not taken:
        return 0
    widths, seconds = np.log([[shape[2], time] for shape, time in taken.items()][-2:]).T
    power = np.clip(np.diff(seconds) / np.diff(widths), 1, 2).max(initial=1)
    return math.exp(seconds[-1] + power * (math.log(width) - widths[-1]))
