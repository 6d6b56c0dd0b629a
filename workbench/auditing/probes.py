"""The audit's probes: a fixed series, each with its share of the effort and of alpha."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.chosen_uniforms.search import try_chosen_uniforms
from workbench.auditing.counting import ActionCounts
from workbench.auditing.effort import Effort, Steps
from workbench.auditing.evidence import Evidence
from workbench.auditing.rows import (
    BODY_EDGES,
    TAIL_EDGES,
    EvenRow,
    hard_rows,
    normal_row,
    one_hot_rows,
    own_rows,
    rare_rows,
    short_rows,
    tile,
    uniform_row,
)
from workbench.auditing.settings import AuditSettings
from workbench.auditing.statistics.frequencies import (
    Frequencies,
    Pooled,
    check_tail,
    could_judge_tail,
    pool_by,
)
from workbench.auditing.statistics.sequential import CONCLUSIVE_BIAS, Floats
from workbench.auditing.statistics.streams import (
    SYMBOLS,
    StreamVerdict,
    check_uniform,
    could_prove_repeats,
)
from workbench.auditing.subjects.base import Draw, MisbehavedError, Shape, Subject
from workbench.auditing.subjects.continuous import ContinuousSubject
from workbench.core.common_checks import HANG
from workbench.core.findings import Finding
from workbench.core.snapshots import InvalidInput
from workbench.cuda.memory import require_memory
from workbench.samplers.checks import (
    BAD_INPUT,
    BIAS,
    CORRELATED,
    DUPLICATE,
    FREQUENCY_CHECKS,
    FROZEN,
    IMPOSSIBLE_ACTION,
    LAYOUT,
    LOG_PROB,
    OUT_OF_RANGE,
    SERIAL,
    SHIFTED,
    STREAM_CHECKS,
    TAIL,
)

_SAMPLE_DRAWS = 2**22
_MANY_DRAWS = 2**27  # enough for each of four times the threads, which share a call's cost
_SEARCH_CALLS = 32  # that the search with chosen uniforms makes, at least
_LEAST_TAIL_WIDTH = 64
_LEAST_STREAM_ROUNDS = 32  # fewer cannot tell one stream fault from another
_STATISTICAL_TESTS = 10  # alpha is split evenly among them
_LEAST_OWN_ROUNDS = 16  # fewer seldom show that one thread draws from another's row
_FAVOURED = 25  # where draws are scarce, all but four of so many threads get the same row
_NO_POWER = 0.25  # a check that could miss a bias or a correlation of this size was none
TOO_FEW = "there were too few draws for it to fail."
_TINY_CALLS = [(2, 5), (4, 8)]
_TIMED_CALLS = [(8, 16), (16, 32), (32, 64), (64, 64)]


class _StreamPlan(NamedTuple):
    shape: Shape
    share: float
    most_rounds: int
    cost: float = 1
    least_rounds: int = _LEAST_STREAM_ROUNDS


# Many threads; then more than 1,024 agents; then few threads for a long time.
# Two rounds are enough to show that one block of threads repeats another.
_STREAM_PLANS = [
    _StreamPlan((64, 64, SYMBOLS), 0.18, 1024),
    _StreamPlan((3, 1500, SYMBOLS), 0.07, 256, least_rounds=2),
    _StreamPlan((2, 5, SYMBOLS), 0.06, 70_000, cost=30, least_rounds=2),
]


class Probes:
    """The series of probes that one audit makes on a subject, and the evidence that they gather.

    `isolated` says that this process may be lost, because it is a worker that runs only the audit.
    """

    def __init__(self, subject: Subject, settings: AuditSettings, isolated: bool) -> None:
        self._subject, self._isolated, self._fixed = subject, isolated, settings.fixed_shape
        if self._fixed:
            require_memory(subject.backend, 100 * math.prod(self._fixed), "That shape", "shape")
        self._settings, self._alpha = settings, settings.alpha / _STATISTICAL_TESTS
        self.evidence = Evidence()
        self.effort = Effort(settings.seconds, settings.draws, subject.tolerance)
        self.counting_rate = 0.0
        """Draws a second in the latest probe that counted."""
        self._stream_seconds = 0.0
        """The time that the streams need, if they did not get it."""
        self.stage = "starting"
        self.if_killed: InvalidInput | None = None

    def run(self) -> Steps:
        subject, stopped = self._subject, False
        try:
            if isinstance(subject, ContinuousSubject):
                yield from self._continuous(subject)
            else:
                yield from self._categorical()
        except MisbehavedError as error:
            self.evidence.add([], error.finding)
            self.evidence.stop_before(*FREQUENCY_CHECKS, *STREAM_CHECKS, TAIL)
            stopped = True
        if isinstance(subject, ContinuousSubject):
            subject.blame_the_second_argument(self.evidence)
        subject.list_coverage(self.evidence, stopped)
        subject.close()

    def _categorical(self) -> Steps:
        yield from self._measure_speed()
        evidence, small = self.evidence, self._shape(8, 16, 5, share=0.02)
        self._check_log_probs(small)
        yield from self._try_chosen_uniforms(self._shape(8, 16, 5, 0.05, _SEARCH_CALLS))
        yield from self._streams()
        yield from self._replayed_streams()

        yield from self._one_hot(small)
        shape = self._shape(64, 64, 4, share=0.05, rounds=2)
        yield from self._short_rows(shape)
        yield from self._tail()

        self.stage = "a different row for each thread"
        wide = self._shape(3, 1500, 5, share=0.08, rounds=_LEAST_OWN_ROUNDS)
        if wide != (wider := self._shape(3, 1500, 5, share=0.03)):
            yield from self._one_hot_once(wider)
        own = yield from self._count(own_rows(wide[0] * wide[1], wide[2]), wide, 0.08)

        self.stage = "zeros first, middle and last"
        hard, pooled = yield from self._hard_rows(shape)
        if plainest := hard.invalid():  # so that no odd row is blamed for what any row shows
            evidence.findings[plainest.code] = plainest
        by_thread = [own.invalid(), hard.bias(), own.bias()]
        evidence.add(
            FREQUENCY_CHECKS, pooled.finding(), *by_thread, self._pool(own, 1).finding(False)
        )
        if evidence.smallest_bias > _NO_POWER:
            evidence.skip_powerless(TOO_FEW, BIAS)
        yield from self._invalid_rows(small)

    def _one_hot(self, small: Shape) -> Steps:
        subject, evidence = self._subject, self.evidence
        self.stage = "one-hot rows and strided views"
        one_hot = one_hot_rows(small[0] * small[1], small[2])
        certain = yield from self._count(one_hot, small, share=0)
        evidence.add([OUT_OF_RANGE, IMPOSSIBLE_ACTION], certain.invalid())
        if certain.invalid():
            evidence.skip("contiguous one-hot rows already fail.", LAYOUT)
        else:
            subject.check_layout(certain.expected_probs, evidence)

    def _one_hot_once(self, shape: Shape) -> Steps:
        """With one-hot rows, a single call shows a thread that reads another's."""
        once = yield from self._count(one_hot_rows(shape[0] * shape[1], shape[2]), shape, 0)
        self.evidence.add([], once.invalid())

    def _short_rows(self, shape: Shape) -> Steps:
        self.stage = "rows that sum to 0.999"
        try:
            # Where the missing mass goes is free, as long as the action is possible.
            short = yield from self._count(short_rows(shape[2]), shape, 0.05)
            self.evidence.add([], self._in_context(short.invalid()))
        except MisbehavedError as error:
            if error.finding.evidence.get("exception") not in ("ValueError", "AssertionError"):
                raise

    def _invalid_rows(self, small: Shape) -> Steps:
        subject, evidence = self._subject, self.evidence
        if subject.shares_process:
            if subject.backend.kind == "cuda" and not self._isolated:
                why = "an assertion on the GPU would break this process; the command checks it."
                evidence.skip(why, BAD_INPUT)
                return
            self.stage = "invalid rows"
            fix = "Check the rows first, and raise an error that names the row."
            self.if_killed = InvalidInput("Given an invalid row", BAD_INPUT.code, fix)
            yield  # The report is complete, should the next slice kill the process.
        subject.check_bad_input(small, evidence)

    def _continuous(self, subject: ContinuousSubject) -> Steps:
        yield from self._measure_speed()
        evidence = self.evidence
        envs, agents, _ = self._fixed or self._shape(8, 64, 0, share=0.02, rounds=3)
        if self._fixed:
            subject.components = self._fixed[2]
            self._fixed = (envs, agents * subject.components, SYMBOLS)
        self._check_log_probs((envs, agents, 0))
        few = (envs, agents) if self._fixed else self._shape(8, 64, 0, 0.05, _SEARCH_CALLS)
        yield from self._try_chosen_uniforms((few[0], few[1], subject.components or 3))
        yield from self._streams()
        if not subject.has_repeated:  # Noise of the wrong size can stay in one bin, and yet move.
            evidence.findings.pop(FROZEN.code, None)

        self.stage = "the shape of the noise"
        row = normal_row(BODY_EDGES + TAIL_EDGES)
        shape = self._shape(64, 64, 0, share=0.75, rounds=_LEAST_STREAM_ROUNDS)
        seen = yield from self._count(row, shape, self.effort.last_share(0.75))
        pooled = self._pool(seen, 1)
        self._state_power(pooled, pooled.trials_to_conclude())
        evidence.add([OUT_OF_RANGE, BIAS, TAIL])
        evidence.add([], subject.check_range(seen, envs, agents), subject.check_noise(seen, pooled))
        evidence.findings = {code: subject.reword(f) for code, f in evidence.findings.items()}
        if evidence.smallest_bias > _NO_POWER:
            evidence.skip_powerless(TOO_FEW, BIAS)
        if not could_judge_tail(self._beyond_the_body(pooled)):
            evidence.skip_powerless(TOO_FEW, TAIL)
        why = "it is checked for categorical samplers only."
        evidence.skip(why, IMPOSSIBLE_ACTION, LAYOUT, BAD_INPUT)

    def _measure_speed(self) -> Steps:
        """Times ever larger calls, until it is known what the seconds will buy."""
        if self._fixed or not self.effort.is_timed:
            return
        self.stage = "its speed"
        # A kernel in a process of its own has a time limit for each block, not for a call.
        for size in _TINY_CALLS * self._subject.shares_process + _TIMED_CALLS:
            try:
                envs, agents, width = self._shape(*size, 5)
                draw = self._subject.bind(tile(uniform_row(width), envs, agents))
                if not (yield from self.effort.measure(draw, envs * agents)):
                    return
            except MisbehavedError as error:
                # Any other fault is better shown at a usual shape.
                if size not in _TINY_CALLS or error.finding.code == HANG.code:
                    raise

    def _shape(
        self, envs: int, agents: int, width: int, share: float = math.inf, rounds: float = 1
    ) -> Shape:
        """Returns the nearest shape that the subject takes, and can draw `rounds` of in `share`."""
        wanted = self._fixed or self.effort.affordable((envs, agents, width), share, rounds)
        with self.effort.not_counting():
            return self._subject.fit(wanted, exact=bool(self._fixed))

    def _hard_rows(self, shape: Shape) -> Generator[None, None, tuple[Frequencies, Pooled]]:
        """Spends all that is left. If five rows cannot each reach a pass, one gets most draws."""
        effort, rows = self.effort, hard_rows(shape[2])
        empty = Pooled(np.zeros(rows.shape, np.int64), rows, self._alpha, self._subject.tolerance)
        needed, share = empty.trials_to_conclude(), effort.last_share(0.6)
        is_scarce = not effort.affords(1.5 * len(rows) * needed / share, self.counting_rate)
        calls_cost_most = is_scarce and effort.free_threads >= 64 * 64
        if calls_cost_most or effort.affords(_MANY_DRAWS, self.counting_rate):
            shape = self._shape(256, 64, 4)
        kinds = np.arange(len(rows))
        if is_scarce and effort.affords(needed / share / 2, self.counting_rate):
            # The row with a zero last, unless that leaves it little to choose from.
            favoured = np.full(_FAVOURED - len(rows), 2 if shape[2] > 3 else 3)
            kinds = np.concatenate([kinds, favoured])
        seen = yield from self._count(hard_rows(shape[2])[kinds], shape, share)
        pooled = self._pool(seen, kinds)
        self._state_power(pooled, needed * _FAVOURED / (_FAVOURED - len(rows) + 1))
        if len(kinds) > len(rows) and self.evidence.smallest_bias > CONCLUSIVE_BIAS:
            self.evidence.bias_in_other_rows = self.evidence.smallest_bias
            self.evidence.smallest_bias = pooled.smallest_bias(int(pooled.trials.max()))
        return seen, pooled

    def _state_power(self, pooled: Pooled, needed: float) -> None:
        """Records the last probe's power. With `needed` draws, it could give a pass."""
        self.evidence.smallest_bias = pooled.smallest_bias()
        self.evidence.enough = self.effort.enough(needed, self.counting_rate, self._stream_seconds)

    def _beyond_the_body(self, pooled: Pooled) -> Pooled:
        """Returns a Gaussian's draws as two actions: within the body's bins, and in the tails."""
        mass = 2 * normal_row([max(edge for edge in TAIL_EDGES if edge < 0)])[0, 0]
        counts = np.array([[pooled.counts.sum(), 0]])
        return replace(pooled, counts=counts, expected_probs=np.array([[1 - mass, mass]]))

    def _check_log_probs(self, shape: Shape) -> None:
        self.stage = "log-probabilities"
        self._record_log_probs(self._subject.check_log_probs(*shape))
        self.effort.start_again()

    def _record_log_probs(self, finding: Finding | None) -> None:
        if self._subject.gives_log_probs:
            where = replace(
                self._subject.definition, index=finding.where.index if finding else None
            )
            self.evidence.add([LOG_PROB], finding and replace(finding, where=where))
        else:
            self.evidence.skip("none returned.", LOG_PROB)

    def _try_chosen_uniforms(self, shape: Shape) -> Steps:
        self.stage = "chosen uniforms"
        with self.effort.not_counting():
            yield from try_chosen_uniforms(self._subject, shape, self._settings, self.evidence)

    def _even_row(self, width: int) -> EvenRow:
        return EvenRow(uniform_row(width), width)

    def _streams(self) -> Steps:
        plans = [_StreamPlan(self._fixed, 0.25, 70_000)] if self._fixed else _STREAM_PLANS
        for number, plan in enumerate(plans):
            envs, agents, width = self._shape(*plan.shape, plan.share, plan.least_rounds)
            row = self._even_row(width)
            shape = envs, agents, row.width
            self.stage = f"streams of {envs} × {agents} threads"
            draw = row.as_symbols(self._subject.bind(tile(row.probs, envs, agents)))
            start = self.effort.seconds
            verdict, rounds = yield from self._judge_streams(draw, plan._replace(shape=shape))
            if verdict.finding:
                verdict = replace(verdict, finding=self._subject.explain(verdict.finding))
            self.evidence.add_streams(verdict, sets_power=number == 0)
            if verdict.finding:
                return
            if number == 0:
                first = (rounds, envs, agents), row.width, (self.effort.seconds - start) / rounds
        self._skip_powerless_streams(*first)

    def _skip_powerless_streams(self, drawn: Shape, width: int, call_seconds: float) -> None:
        """Takes back the checks that actions of this shape, [rounds, envs, agents], cannot fail."""
        evidence, (rounds, envs, agents) = self.evidence, drawn
        if evidence.pooled_correlation > 2 * _NO_POWER:
            evidence.skip_powerless(TOO_FEW, SERIAL, CORRELATED)
        if not could_prove_repeats(drawn, width, self._alpha):
            evidence.skip_powerless(TOO_FEW, FROZEN, DUPLICATE, SHIFTED)
            least = _least_rounds(_LEAST_STREAM_ROUNDS, width)
            evidence.lacks_rounds = rounds < min(least, _SAMPLE_DRAWS // (envs * agents))
            self._stream_seconds = least * call_seconds
        if envs * agents == 1:
            evidence.skip_powerless("it needs two threads.", DUPLICATE, SHIFTED, CORRELATED)

    def _replayed_streams(self) -> Steps:
        envs, agents, width = self._fixed or (64, 64, SYMBOLS)
        row = self._even_row(width)
        draw = self._subject.bind_replayed(tile(row.probs, envs, agents), self.evidence)
        if not draw:
            return
        self.stage = "streams under CUDA-graph replay"
        plan = _StreamPlan((envs, agents, row.width), 0.03, 256)
        verdict, _ = yield from self._judge_streams(row.as_symbols(draw), plan)
        self.evidence.add([], self._in_context(verdict.finding))

    def _judge_streams(
        self, draw: Draw, plan: _StreamPlan
    ) -> Generator[None, None, tuple[StreamVerdict, int]]:
        """Returns the verdict, and the number of rounds that it rests on."""
        envs, agents, width = plan.shape
        most = max(1, min(plan.most_rounds, _SAMPLE_DRAWS // (envs * agents)))
        least = _LEAST_STREAM_ROUNDS if self.effort.is_a_glance else plan.least_rounds
        rounds = range(min(_least_rounds(least, width), most), most + 1)
        batches: list[torch.Tensor] = []
        yield from self.effort.spend(
            draw, batches.append, envs * agents, plan.share, plan.cost, rounds
        )
        actions = torch.cat(batches).cpu().numpy()
        verdict = check_uniform(actions, width, self._alpha)
        if verdict.finding and (more := min(_LEAST_STREAM_ROUNDS, most) - len(actions)) > 0:
            # There is a fault. It takes more rounds to tell which.
            rounds = range(1, more + 1)
            yield from self.effort.spend(draw, batches.append, envs * agents, 0.6, rounds=rounds)
            named = check_uniform(torch.cat(batches).cpu().numpy(), width, self._alpha)
            verdict = named if named.finding else verdict
        return verdict, len(actions)

    def _tail(self) -> Steps:
        # A row may take as many times longer as it is wider than those that were timed.
        longer = 2048 / 5 if self.effort.is_timed else 50
        if self.effort.budget * 0.15 < 10 * longer and not self._fixed:
            self.evidence.skip(TOO_FEW, TAIL)
            return
        shape = self._shape(4, 16, 2048, share=0.15, rounds=longer)
        if shape[2] < _LEAST_TAIL_WIDTH:
            self.evidence.skip(f"it needs {_LEAST_TAIL_WIDTH} actions or more.", TAIL)
            return
        self.stage = "thousands of rare actions"
        rows = rare_rows(shape[2])
        seen = yield from self._count(rows, shape, 0.15, cost=50)
        pooled = self._pool(seen, len(rows))
        self.evidence.add([TAIL], seen.invalid(), check_tail(pooled))
        if not could_judge_tail(pooled):
            self.evidence.skip_powerless(TOO_FEW, TAIL)

    def _count(
        self, rows: Floats, shape: Shape, share: float, cost: float = 1
    ) -> Generator[None, None, Frequencies]:
        """Draws from `rows`, repeated to `shape`, until that share of the effort is spent."""
        envs, agents, _ = shape
        # A shape with fewer threads than there are rows takes several calls a round.
        calls = -(-len(rows) // (envs * agents))
        probs = tile(rows, calls * envs, agents)
        parts = [self._subject.bind(part) for part in np.split(probs, calls)]

        def in_parts(rounds: int) -> torch.Tensor:
            return torch.cat([draw(rounds) for draw in parts], 1)

        counts = ActionCounts(self._subject.backend, *probs.shape)
        threads, start = calls * envs * agents, self.effort.seconds
        draw = in_parts if calls > 1 else parts[0]
        yield from self.effort.spend(draw, counts.add, threads, share, cost)
        self.counting_rate = counts.draws * threads / (self.effort.seconds - start)
        self.evidence.draws_with_zeros += counts.draws * int((probs == 0).any(-1).sum())
        return Frequencies(
            *counts.read(), probs, counts.draws, self._alpha, self._subject.tolerance
        )

    def _pool(self, seen: Frequencies, kinds: int | NDArray[np.intp]) -> Pooled:
        """Pools the threads that had the same row. `kinds` counts the rows, or lists them."""
        counts = seen.counts.reshape(seen.strays.size, -1)
        groups = np.resize(np.arange(kinds) if isinstance(kinds, int) else kinds, len(counts))
        expected = seen.expected_probs.reshape(counts.shape)
        return pool_by(groups, counts, expected, self._alpha, seen.tolerance)

    def _in_context(self, finding: Finding | None) -> Finding | None:
        return finding and replace(finding, message=f"With {self.stage}: {finding.message}")


def _least_rounds(rounds: int, width: int) -> int:
    """Returns the rounds of `width` actions that hold as many bits as `rounds` of SYMBOLS."""
    return math.ceil(rounds * max(1, math.log(SYMBOLS, width)))
