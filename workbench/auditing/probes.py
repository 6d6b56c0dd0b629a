"""The audit's probes: a fixed series, each with its share of the effort and of alpha."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from workbench.auditing.chosen_uniforms.search import try_chosen_uniforms
from workbench.auditing.counting import ActionCounts
from workbench.auditing.effort import Effort, Steps
from workbench.auditing.evidence import Evidence
from workbench.auditing.rows import (
    BODY_EDGES,
    TAIL_EDGES,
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
from workbench.auditing.statistics.frequencies import Frequencies, Pooled, check_tail, pool_by
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.statistics.streams import SYMBOLS, StreamVerdict, check_uniform
from workbench.auditing.subjects.base import Draw, MisbehavedError, Shape, Subject
from workbench.auditing.subjects.continuous import ContinuousSubject
from workbench.core.findings import Finding
from workbench.core.snapshots import InvalidInput
from workbench.cuda.memory import require_memory
from workbench.samplers.checks import (
    BAD_INPUT,
    BIAS,
    FREQUENCY_CHECKS,
    FROZEN,
    IMPOSSIBLE_ACTION,
    LAYOUT,
    LOG_PROB,
    OUT_OF_RANGE,
    STREAM_CHECKS,
    TAIL,
)

_SAMPLE_DRAWS = 2**22
_MANY_DRAWS = 2**27  # enough for each of four times the threads, which share a call's cost
_LEAST_TAIL_WIDTH = 64
_LEAST_STREAM_ROUNDS = 32  # fewer cannot tell one stream fault from another
_STATISTICAL_TESTS = 10  # alpha is split evenly among them


class _StreamPlan(NamedTuple):
    shape: Shape
    share: float
    most_rounds: int
    cost: float = 1


# Many threads; then more than 1,024 agents; then few threads for a long time.
_STREAM_PLANS = [
    _StreamPlan((64, 64, SYMBOLS), 0.18, 1024),
    _StreamPlan((3, 1500, SYMBOLS), 0.07, 256),
    _StreamPlan((2, 5, SYMBOLS), 0.06, 70_000, cost=30),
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
        self.effort = Effort(settings.seconds, settings.draws)
        self.counting_rate = 0.0
        """Draws a second in the latest probe that counted."""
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
        subject.list_coverage(self.evidence, stopped)
        subject.close()

    def _categorical(self) -> Steps:
        subject, evidence, small = self._subject, self.evidence, self._shape(8, 16, 5)
        self._check_log_probs(small)
        self._try_chosen_uniforms(small)
        yield from self._streams()
        yield from self._replayed_streams()

        self.stage = "one-hot rows and strided views"
        one_hot = one_hot_rows(small[0] * small[1], small[2])
        certain = yield from self._count(one_hot, small, share=0)
        evidence.add([OUT_OF_RANGE, IMPOSSIBLE_ACTION], certain.invalid())
        if certain.invalid():
            evidence.skip("contiguous one-hot rows already fail.", LAYOUT)
        else:
            subject.check_layout(certain.expected_probs, evidence)

        self.stage = "rows that sum to 0.999"
        shape = self._shape(64, 64, 4)
        try:
            # Where the missing mass goes is free, as long as the action is possible.
            short = yield from self._count(short_rows(shape[2]), shape, 0.05)
            evidence.add([], self._in_context(short.invalid()))
        except MisbehavedError as error:
            if error.finding.evidence.get("exception") not in ("ValueError", "AssertionError"):
                raise
        yield from self._tail()

        self.stage = "a different row for each thread"
        wide = self._shape(3, 1500, 5)
        own = yield from self._count(own_rows(wide[0] * wide[1], wide[2]), wide, 0.08)

        self.stage = "zeros first, middle and last"
        if self.effort.affords(_MANY_DRAWS, self.counting_rate):
            shape = self._shape(256, 64, 4)
        rows = hard_rows(shape[2])
        hard = yield from self._count(rows, shape, self.effort.last_share(0.6))
        pooled = self._pool(hard, len(rows))
        evidence.smallest_bias = pooled.smallest_bias()
        if plainest := hard.invalid():  # so that no odd row is blamed for what any row shows
            evidence.findings[plainest.code] = plainest
        by_thread = [own.invalid(), hard.bias(), own.bias()]
        evidence.add(
            FREQUENCY_CHECKS, pooled.finding(), *by_thread, self._pool(own, 1).finding(False)
        )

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
        evidence, (envs, agents, _) = self.evidence, self._fixed or (8, 64, 0)
        if self._fixed:
            subject.components = self._fixed[2]
            self._fixed = (envs, agents * subject.components, SYMBOLS)
        self._check_log_probs((envs, agents, 0))
        self._try_chosen_uniforms((envs, agents, subject.components or 3))
        yield from self._streams()
        if not subject.has_repeated:  # Noise of the wrong size can stay in one bin, and yet move.
            evidence.findings.pop(FROZEN.code, None)

        self.stage = "the shape of the noise"
        row = normal_row(BODY_EDGES + TAIL_EDGES)
        seen = yield from self._count(row, self._fixed or (64, 64, 0), self.effort.last_share(0.75))
        pooled = self._pool(seen, 1)
        evidence.smallest_bias = pooled.smallest_bias()
        evidence.add([OUT_OF_RANGE, BIAS, TAIL])
        evidence.add([], subject.check_range(seen, envs, agents), subject.check_noise(seen, pooled))
        evidence.findings = {code: subject.reword(f) for code, f in evidence.findings.items()}
        why = "it is checked for categorical samplers only."
        evidence.skip(why, IMPOSSIBLE_ACTION, LAYOUT, BAD_INPUT)

    def _shape(self, *wanted: int) -> Shape:
        envs, agents, width = self._fixed or wanted
        with self.effort.not_counting():
            return self._subject.fit((envs, agents, width), exact=bool(self._fixed))

    def _check_log_probs(self, shape: Shape) -> None:
        self.stage = "log-probabilities"
        finding = self._subject.check_log_probs(*shape)
        self.effort.start_again()
        if self._subject.gives_log_probs:
            self.evidence.add([LOG_PROB], finding)
        else:
            self.evidence.skip("none returned.", LOG_PROB)

    def _try_chosen_uniforms(self, shape: Shape) -> None:
        self.stage = "chosen uniforms"
        with self.effort.not_counting():
            try_chosen_uniforms(self._subject, shape, self._settings, self.evidence)

    def _streams(self) -> Steps:
        plans = [_StreamPlan(self._fixed, 0.25, 70_000)] if self._fixed else _STREAM_PLANS
        for number, plan in enumerate(plans):
            envs, agents, width = shape = self._shape(*plan.shape)
            self.stage = f"streams of {envs} × {agents} threads"
            draw = self._subject.bind(tile(uniform_row(width), envs, agents))
            verdict = yield from self._judge_streams(draw, plan._replace(shape=shape))
            if verdict.finding:
                verdict = replace(verdict, finding=self._subject.explain(verdict.finding))
            self.evidence.add_streams(verdict, sets_power=number == 0)
            if verdict.finding:
                return

    def _replayed_streams(self) -> Steps:
        envs, agents, width = shape = self._fixed or (64, 64, SYMBOLS)
        draw = self._subject.bind_replayed(tile(uniform_row(width), envs, agents), self.evidence)
        if not draw:
            return
        self.stage = "streams under CUDA-graph replay"
        verdict = yield from self._judge_streams(draw, _StreamPlan(shape, 0.03, 256))
        self.evidence.add([], self._in_context(verdict.finding))

    def _judge_streams(self, draw: Draw, plan: _StreamPlan) -> Generator[None, None, StreamVerdict]:
        envs, agents, width = plan.shape
        most = max(1, min(plan.most_rounds, _SAMPLE_DRAWS // (envs * agents)))
        rounds = range(min(_LEAST_STREAM_ROUNDS, most), most + 1)
        batches: list[torch.Tensor] = []
        yield from self.effort.spend(
            draw, batches.append, envs * agents, plan.share, plan.cost, rounds
        )
        return check_uniform(torch.cat(batches).cpu().numpy(), width, self._alpha)

    def _tail(self) -> Steps:
        shape = self._shape(4, 16, 2048)
        if shape[2] < _LEAST_TAIL_WIDTH:
            self.evidence.skip(f"it needs {_LEAST_TAIL_WIDTH} actions or more.", TAIL)
            return
        self.stage = "thousands of rare actions"
        rows = rare_rows(shape[2])
        seen = yield from self._count(rows, shape, 0.15, cost=50)
        self.evidence.add([TAIL], seen.invalid(), check_tail(self._pool(seen, len(rows))))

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

    def _pool(self, seen: Frequencies, kinds: int) -> Pooled:
        """Pools the threads that were given the same one of `kinds` rows."""
        counts = seen.counts.reshape(seen.strays.size, -1)
        groups, expected = np.arange(len(counts)) % kinds, seen.expected_probs.reshape(counts.shape)
        return pool_by(groups, counts, expected, self._alpha, seen.tolerance)

    def _in_context(self, finding: Finding | None) -> Finding | None:
        return finding and replace(finding, message=f"With {self.stage}: {finding.message}")
