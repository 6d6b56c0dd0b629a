"""The audit: a fixed series of probes, each with its share of the effort and of alpha."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from workbench.auditing import targets
from workbench.auditing.continuous import ContinuousSubject
from workbench.auditing.counting import ActionCounts
from workbench.auditing.effort import Effort, Steps
from workbench.auditing.evidence import Evidence
from workbench.auditing.kernel_probes import check_kernel_bad_input, list_coverage, try_uniforms
from workbench.auditing.kernel_subject import CategoricalKernel, KernelSubject
from workbench.auditing.odd_inputs import bind_replayed, check_bad_input, check_layout
from workbench.auditing.settings import AuditSettings
from workbench.auditing.statistics import stream_sample
from workbench.auditing.statistics.bias import Pooled, pool_by
from workbench.auditing.statistics.frequencies import CODES, Frequencies
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.statistics.tail import check_tail
from workbench.auditing.subjects import CategoricalSubject, Draw, Shape, Subject
from workbench.core.findings import Finding, Report
from workbench.core.snapshots import InvalidInput
from workbench.cuda.memory import require_memory
from workbench.samplers.calling import MisbehavedError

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
    _StreamPlan((64, 64, stream_sample.SYMBOLS), 0.18, 1024),
    _StreamPlan((3, 1500, stream_sample.SYMBOLS), 0.07, 256),
    _StreamPlan((2, 5, stream_sample.SYMBOLS), 0.06, 70_000, cost=30),
]


class Audit:
    """`advance` does a slice of the work; `report` may be read between any two."""

    def __init__(
        self, subject: Subject, settings: AuditSettings, name: str, isolated: bool
    ) -> None:
        self._subject, self._settings, self._name = subject, settings, name
        self._isolated = isolated
        self._fixed = settings.fixed_shape
        if self._fixed:
            require_memory(subject.target, 100 * math.prod(self._fixed), "That shape", "shape")
        self._alpha = settings.alpha / _STATISTICAL_TESTS
        self._evidence = Evidence()
        self._effort = Effort(settings.seconds, settings.draws)
        self._counting_rate = 0.0
        self._steps = self._run()
        self.stage = "starting"
        self.invalid_input: InvalidInput | None = None
        self.finished = False

    @property
    def progress(self) -> float:
        return 1.0 if self.finished else min(self._effort.progress, 0.99)

    def advance(self) -> None:
        with self._effort.working():
            self.finished = next(self._steps, "end") == "end"
        self._evidence.draws, self._evidence.remarks = self._effort.drawn, self._subject.remarks()

    def report(self) -> Report:
        target = self._subject.target
        data = {
            "seconds": self._effort.seconds,
            "draws_per_second": self._counting_rate,
            "alpha": self._settings.alpha,
            "seed": self._settings.seed,
            "hardware": self._subject.hardware,
        }
        judged = self.finished or self.invalid_input is not None
        return self._evidence.report(self._name, target.kind, judged, data)

    def _run(self) -> Steps:
        subject, stopped = self._subject, False
        try:
            if isinstance(subject, CategoricalSubject):
                yield from self._categorical(subject)
            elif isinstance(subject, ContinuousSubject):
                yield from self._continuous(subject)
        except MisbehavedError as error:
            self._evidence.add([], error.finding)
            self._evidence.stop_before(*CODES, *stream_sample.CODES, "sampler.tail")
            stopped = True
        if isinstance(subject, KernelSubject):
            list_coverage(subject, self._evidence, stopped)
        subject.close()

    def _categorical(self, subject: CategoricalSubject) -> Steps:
        evidence, small = self._evidence, self._shape(8, 16, 5)
        if isinstance(subject, CategoricalKernel):
            self.stage = "chosen uniforms"
            try_uniforms(subject, small, evidence)
        self._check_log_probs(small)
        yield from self._streams()
        yield from self._replayed_streams(subject)

        self.stage = "one-hot rows and strided views"
        one_hot = targets.one_hot_rows(small[0] * small[1], small[2])
        certain = yield from self._count(one_hot, small, share=0)
        evidence.add(CODES[:2], certain.invalid())
        if certain.invalid():
            evidence.not_checked["sampler.layout"] = "contiguous one-hot rows already fail."
        elif not isinstance(subject, KernelSubject):
            evidence.add(["sampler.layout"], check_layout(subject, certain.target))

        self.stage = "rows that sum to 0.999"
        shape = self._shape(64, 64, 4)
        try:
            # Where the missing mass goes is free, as long as the action is possible.
            short = yield from self._count(targets.short_rows(shape[2]), shape, 0.05)
            evidence.add([], self._in_context(short.invalid()))
        except MisbehavedError as error:
            if error.finding.evidence.get("exception") not in ("ValueError", "AssertionError"):
                raise
        yield from self._tail()

        self.stage = "a different row for each thread"
        wide = self._shape(3, 1500, 5)
        own = yield from self._count(targets.own_rows(wide[0] * wide[1], wide[2]), wide, 0.08)

        self.stage = "zeros first, middle and last"
        if self._effort.affords(_MANY_DRAWS, self._counting_rate):
            shape = self._shape(256, 64, 4)
        rows = targets.hard_rows(shape[2])
        hard = yield from self._count(rows, shape, self._effort.rest(0.6))
        pooled = self._pool(hard, len(rows))
        evidence.smallest_bias = pooled.smallest_bias()
        if plainest := hard.invalid():  # so that no odd row is blamed for what any row shows
            evidence.findings[plainest.code] = plainest
        by_thread = [own.invalid(), hard.bias(), own.bias()]
        evidence.add(CODES, pooled.finding(), *by_thread, self._pool(own, 1).finding(False))

        if isinstance(subject, CategoricalKernel):
            check_kernel_bad_input(subject, small, evidence)
            return
        if subject.target.kind == "cuda" and not self._isolated:
            why = "an assertion on the GPU would break this process; the command checks it."
            evidence.not_checked["sampler.bad-input"] = why
            return
        self.stage = "invalid rows"
        fix = "Check the rows first, and raise an error that names the row."
        self.invalid_input = InvalidInput("Given an invalid row", "sampler.bad-input", fix)
        yield  # The report is complete, should this kill the process.
        evidence.add(["sampler.bad-input"], check_bad_input(subject, *small))

    def _continuous(self, subject: ContinuousSubject) -> Steps:
        evidence, (envs, agents, _) = self._evidence, self._fixed or (8, 64, 0)
        if self._fixed:
            subject.components = self._fixed[2]
            self._fixed = (envs, agents * subject.components, stream_sample.SYMBOLS)
        self._check_log_probs((envs, agents, 0))
        yield from self._streams()
        if not subject.has_repeated:  # Noise of the wrong size can stay in one bin, and yet move.
            evidence.findings.pop("stream.frozen", None)

        self.stage = "the shape of the noise"
        row = targets.normal_row(targets.BODY_EDGES + targets.TAIL_EDGES)
        seen = yield from self._count(row, self._fixed or (64, 64, 0), self._effort.rest(0.75))
        pooled = self._pool(seen, 1)
        evidence.smallest_bias = pooled.smallest_bias()
        evidence.add(["sampler.out-of-range", "sampler.bias", "sampler.tail"])
        evidence.add([], subject.check_range(seen, envs, agents), subject.check_noise(seen, pooled))
        evidence.findings = {code: subject.reword(f) for code, f in evidence.findings.items()}
        for code in ("sampler.impossible-action", "sampler.layout", "sampler.bad-input"):
            evidence.not_checked[code] = "it is checked for categorical samplers only."

    def _shape(self, *wanted: int) -> Shape:
        envs, agents, width = self._fixed or wanted
        with self._effort.resting():
            return self._subject.fit((envs, agents, width), exact=bool(self._fixed))

    def _check_log_probs(self, shape: Shape) -> None:
        self.stage = "log-probabilities"
        finding = self._subject.check_log_probs(*shape)
        self._effort.start_again()
        if self._subject.gives_log_probs:
            self._evidence.add(["sampler.log-prob"], finding)
        else:
            self._evidence.not_checked["sampler.log-prob"] = "none returned."

    def _streams(self) -> Steps:
        plans = [_StreamPlan(self._fixed, 0.25, 70_000)] if self._fixed else _STREAM_PLANS
        for number, plan in enumerate(plans):
            envs, agents, width = shape = self._shape(*plan.shape)
            self.stage = f"streams of {envs} × {agents} threads"
            draw = self._subject.bind(targets.tile(targets.uniform_row(width), envs, agents))
            verdict = yield from self._judge_streams(draw, plan._replace(shape=shape))
            if verdict.finding:
                verdict = replace(verdict, finding=self._subject.explain(verdict.finding))
            self._evidence.add_streams(verdict, sets_power=number == 0)
            if verdict.finding:
                return

    def _replayed_streams(self, subject: CategoricalSubject) -> Steps:
        if isinstance(subject, KernelSubject):
            return
        if subject.target.device.type != "cuda" or subject.settings.numpy:
            self._evidence.not_checked["stream.graph-replay"] = (
                "replay in a CUDA graph needs a GPU."
            )
            return
        self.stage = "streams under CUDA-graph replay"
        envs, agents, width = shape = self._fixed or (64, 64, stream_sample.SYMBOLS)
        try:
            draw = bind_replayed(subject, targets.tile(targets.uniform_row(width), envs, agents))
        except (MisbehavedError, RuntimeError):
            self._evidence.not_checked["stream.graph-replay"] = (
                "it cannot be captured in a CUDA graph."
            )
            return
        verdict = yield from self._judge_streams(draw, _StreamPlan(shape, 0.03, 256))
        self._evidence.add([], self._in_context(verdict.finding))

    def _judge_streams(
        self, draw: Draw, plan: _StreamPlan
    ) -> Generator[None, None, stream_sample.StreamVerdict]:
        envs, agents, width = plan.shape
        most = max(1, min(plan.most_rounds, _SAMPLE_DRAWS // (envs * agents)))
        rounds = range(min(_LEAST_STREAM_ROUNDS, most), most + 1)
        batches: list[torch.Tensor] = []
        yield from self._effort.spend(
            draw, batches.append, envs * agents, plan.share, plan.cost, rounds
        )
        return stream_sample.check_uniform(torch.cat(batches).cpu().numpy(), width, self._alpha)

    def _tail(self) -> Steps:
        shape = self._shape(4, 16, 2048)
        if shape[2] < _LEAST_TAIL_WIDTH:
            self._evidence.not_checked["sampler.tail"] = (
                f"it needs {_LEAST_TAIL_WIDTH} actions or more."
            )
            return
        self.stage = "thousands of rare actions"
        rows = targets.rare_rows(shape[2])
        seen = yield from self._count(rows, shape, 0.15, cost=50)
        self._evidence.add(
            ["sampler.tail"], seen.invalid(), check_tail(self._pool(seen, len(rows)))
        )

    def _count(
        self, rows: Floats, shape: Shape, share: float, cost: float = 1
    ) -> Generator[None, None, Frequencies]:
        envs, agents, _ = shape
        # A shape with fewer threads than there are rows takes several calls a round.
        calls = -(-len(rows) // (envs * agents))
        probs = targets.tile(rows, calls * envs, agents)
        parts = [self._subject.bind(part) for part in np.split(probs, calls)]

        def in_parts(rounds: int) -> torch.Tensor:
            return torch.cat([draw(rounds) for draw in parts], 1)

        counts = ActionCounts(self._subject.target, *probs.shape)
        threads, start = calls * envs * agents, self._effort.seconds
        draw = in_parts if calls > 1 else parts[0]
        yield from self._effort.spend(draw, counts.add, threads, share, cost)
        self._counting_rate = counts.draws * threads / (self._effort.seconds - start)
        self._evidence.draws_with_zeros += counts.draws * int((probs == 0).any(-1).sum())
        return Frequencies(
            *counts.read(), probs, counts.draws, self._alpha, self._subject.tolerance
        )

    def _pool(self, seen: Frequencies, kinds: int) -> Pooled:
        counts = seen.counts.reshape(seen.strays.size, -1)
        target = seen.target.reshape(counts.shape)
        return pool_by(np.arange(len(counts)) % kinds, counts, target, self._alpha, seen.tolerance)

    def _in_context(self, finding: Finding | None) -> Finding | None:
        return finding and replace(finding, message=f"With {self.stage}: {finding.message}")
