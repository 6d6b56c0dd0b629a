"""The audit: a fixed series of probes, each with its share of the effort and of alpha."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import numpy as np
import torch

from workbench.auditing import targets
from workbench.auditing.continuous import ContinuousSubject
from workbench.auditing.counting import ActionCounts
from workbench.auditing.evidence import Evidence
from workbench.auditing.odd_inputs import bind_replayed, check_bad_input, check_layout
from workbench.auditing.subjects import CategoricalSubject, Draw, Subject
from workbench.checks import stream_sample
from workbench.checks.bias import Pooled, pool_by
from workbench.checks.frequencies import CODES, Frequencies
from workbench.checks.sequential import Floats
from workbench.checks.tail import check_tail
from workbench.cuda.memory import require_memory
from workbench.findings import Finding, Report
from workbench.samplers.calling import MisbehavedError
from workbench.settings.audit import LAST_STAGE, AuditSettings

Shape = tuple[int, int, int]
Steps = Iterator[None]

SLICE_SECONDS = 0.1
_BATCH_DRAWS = 2**18  # stays in the cache between drawing and counting
_SAMPLE_DRAWS = 2**22
_LEAST_TAIL_WIDTH = 64
_LEAST_STREAM_ROUNDS = 32  # fewer cannot tell one stream fault from another
_STATISTICAL_TESTS = 10  # alpha is split evenly among them


class Audit:
    """`steps` does the work a slice at a time; `report` may be read between any two."""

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
        self._seconds = self._counting_rate = 0.0
        self.stage = "starting"
        self.finished = False
        self.steps = self._timed(self._run())

    @property
    def progress(self) -> float:
        effort = self._settings.draws
        done = self._evidence.draws / effort if effort else self._seconds / self._settings.seconds
        return 1.0 if self.finished else min(done, 0.99)

    def report(self) -> Report:
        target = self._subject.target
        data = {
            "seconds": self._seconds,
            "draws_per_second": self._counting_rate,
            "alpha": self._settings.alpha,
            "seed": self._settings.seed,
            "hardware": target.label,
        }
        judged = self.finished or self.stage == LAST_STAGE
        return self._evidence.report(self._name, target.kind, judged, data)

    def _timed(self, steps: Steps) -> Steps:
        """Only time spent working counts, so a pause costs the audit nothing."""
        self._resumed = time.perf_counter()
        for _ in steps:
            self._seconds = self._now()
            yield
            self._resumed = time.perf_counter()
        self._seconds = self._now()
        self.finished = True

    def _now(self) -> float:
        return self._seconds + time.perf_counter() - self._resumed

    def _run(self) -> Steps:
        subject = self._subject
        try:
            if isinstance(subject, CategoricalSubject):
                yield from self._categorical(subject)
            elif isinstance(subject, ContinuousSubject):
                yield from self._continuous(subject)
        except MisbehavedError as error:
            self._evidence.add([], error.finding)
            for code in (*CODES, *stream_sample.CODES, "sampler.tail"):
                if code not in self._evidence.checked:
                    self._evidence.not_checked[code] = "the audit stopped at the first finding."

    def _categorical(self, subject: CategoricalSubject) -> Steps:
        evidence, small = self._evidence, self._fixed or (8, 16, 5)
        self._check_log_probs(small)
        yield from self._streams()
        yield from self._replayed_streams(subject)

        self.stage = "one-hot rows and strided views"
        one_hot = targets.one_hot_rows(small[0] * small[1], small[2])
        certain = yield from self._count(one_hot, small, share=0)
        evidence.add(CODES[:2], certain.invalid())
        if certain.invalid():
            evidence.not_checked["sampler.layout"] = "contiguous one-hot rows already fail."
        else:
            evidence.add(["sampler.layout"], check_layout(subject, certain.target))

        self.stage = "rows that sum to 0.999"
        shape = self._fixed or (64, 64, 4)
        try:
            # Where the missing mass goes is free, as long as the action is possible.
            short = yield from self._count(targets.short_rows(shape[2]), shape, 0.05)
            evidence.add([], self._in_context(short.invalid()))
        except MisbehavedError as error:
            if error.finding.evidence.get("exception") not in ("ValueError", "AssertionError"):
                raise
        yield from self._tail()

        self.stage = "a different row for each thread"
        wide = self._fixed or (3, 1500, 5)
        own = yield from self._count(targets.own_rows(wide[0] * wide[1], wide[2]), wide, 0.08)

        self.stage = "zeros first, middle and last"
        rows = targets.hard_rows(shape[2])
        hard = yield from self._count(rows, shape, 0.6, last=True)
        pooled = self._pool(hard, len(rows))
        evidence.smallest_bias = pooled.smallest_bias()
        by_thread = [hard.invalid(), own.invalid(), hard.bias(), own.bias()]
        evidence.add(CODES, pooled.finding(), *by_thread, self._pool(own, 1).finding(False))

        if subject.target.kind == "cuda" and not self._isolated:
            why = "an assertion on the GPU would break this process; the command checks it."
            evidence.not_checked["sampler.bad-input"] = why
            return
        self.stage = LAST_STAGE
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
        seen = yield from self._count(row, self._fixed or (64, 64, 0), 0.75, last=True)
        pooled = self._pool(seen, 1)
        evidence.smallest_bias = pooled.smallest_bias()
        evidence.add(["sampler.out-of-range", "sampler.bias", "sampler.tail"])
        if seen.strays.any() or subject.escapes(envs, agents):
            outside = f", or outside {list(subject.bounds)}" if subject.bounds else ""
            fix = "Squash or clip after adding the noise, and keep logarithms away from 0."
            message = f"Some actions are not finite{outside}."
            evidence.add([], Finding("sampler.out-of-range", "error", message, fix))
        in_tails = len(targets.TAIL_EDGES) // 2
        body_is_off = np.abs(pooled.seen - row)[pooled.deviations >= 1].max(initial=0) > 0.004
        body_is_off &= pooled.deviations[0, in_tails:-in_tails].max() >= 1
        if pooled.finding(False) or seen.findings():
            tails_only = (
                not body_is_off
                and pooled.deviations[0, [*range(in_tails), *range(-in_tails, 0)]].max() >= 1
            )
            code, part = (
                ("sampler.tail", "tails are") if tails_only else ("sampler.bias", "noise is")
            )
            fix = (
                "Use mean + exp(log_std) × a float32 standard normal, and check kind, low and high."
            )
            message = f"The {part} not Gaussian as asked. {subject.describe_noise()}"
            rows = {"seen": pooled.seen[0].tolist(), "target": row[0].tolist()}
            largest = {"largest": float(np.abs(pooled.seen - row).max())}
            evidence.add([], Finding(code, "error", message, fix, evidence=rows | largest))
        for code in ("sampler.impossible-action", "sampler.layout", "sampler.bad-input"):
            evidence.not_checked[code] = "it is checked for categorical samplers only."

    def _check_log_probs(self, shape: Shape) -> None:
        self.stage = "log-probabilities"
        start = self._now()
        finding = self._subject.check_log_probs(*shape)
        self._resumed += self._now() - start  # The first call may compile; that is no effort.
        if self._subject.gives_log_probs:
            self._evidence.add(["sampler.log-prob"], finding)
        else:
            self._evidence.not_checked["sampler.log-prob"] = "none returned."

    def _streams(self) -> Steps:
        """Many threads; then more than 1,024 agents; then few threads for a long time."""
        width = stream_sample.SYMBOLS
        plans = [
            ((64, 64, width), 0.18, 1024),
            ((3, 1500, width), 0.07, 256),
            ((2, 5, width), 0.01, 70_000),
        ]
        for number, (shape, share, most) in enumerate(
            [(self._fixed, 0.25, 70_000)] if self._fixed else plans
        ):
            envs, agents, width = shape
            self.stage = f"streams of {envs} × {agents} threads"
            draw = self._subject.bind(targets.tile(targets.uniform_row(width), envs, agents))
            verdict = yield from self._judge_streams(draw, shape, share, most)
            self._evidence.add_streams(stream_sample.CODES, verdict, sets_power=number == 0)
            if verdict.finding:
                return

    def _replayed_streams(self, subject: CategoricalSubject) -> Steps:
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
        verdict = yield from self._judge_streams(draw, shape, 0.03, 256)
        self._evidence.add([], self._in_context(verdict.finding))

    def _judge_streams(
        self, draw: Draw, shape: Shape, share: float, most: int
    ) -> Generator[None, None, stream_sample.StreamVerdict]:
        threads, batches = shape[0] * shape[1], []
        most = max(1, min(most, _SAMPLE_DRAWS // threads))
        if self._settings.draws:
            share = max(share, _LEAST_STREAM_ROUNDS * threads / self._settings.draws)
        yield from self._draw(draw, threads, share, lambda x: batches.append(x.cpu().numpy()), most)
        return stream_sample.check_uniform(np.concatenate(batches), shape[2], self._alpha)

    def _tail(self) -> Steps:
        shape = self._fixed or (4, 16, 2048)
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
        self, rows: Floats, shape: Shape, share: float, cost: float = 1, last: bool = False
    ) -> Generator[None, None, Frequencies]:
        probs = targets.tile(rows, *shape[:2])
        counts = ActionCounts(self._subject.target, *probs.shape)
        threads, start = shape[0] * shape[1], self._now()
        if not self._settings.draws and last:
            share = max(0.3, 1 - start / self._settings.seconds)
        share /= cost if self._settings.draws else 1
        yield from self._draw(self._subject.bind(probs), threads, share, counts.add)
        self._counting_rate = counts.draws * threads / (self._now() - start)
        self._evidence.draws_with_zeros += counts.draws * int((probs == 0).any(-1).sum())
        return Frequencies(
            *counts.read(), probs, counts.draws, self._alpha, self._subject.tolerance
        )

    def _draw(
        self,
        draw: Draw,
        threads: int,
        share: float,
        take: Callable[[torch.Tensor], object],
        most: int = 2**62,
    ) -> Steps:
        """At least one round, then until this share of the draws, or of the seconds, is spent."""
        effort = self._settings.draws
        # A call costs about as much for ten threads as for hundreds.
        left = min(most, math.ceil(effort * share / max(threads, 50))) if effort else most
        deadline = math.inf if effort else self._now() + self._settings.seconds * share
        rounds, rested = 1, self._now()
        while True:
            start = self._now()
            take(draw(rounds))
            self._evidence.draws += rounds * threads
            left, now = left - rounds, self._now()
            if left <= 0 or now >= deadline:
                break
            affordable = rounds * min(SLICE_SECONDS, deadline - now) / (now - start)
            rounds = max(1, min(int(affordable), left, _BATCH_DRAWS // threads))
            if now - rested > SLICE_SECONDS:
                yield
                rested = self._now()
        yield

    def _pool(self, seen: Frequencies, kinds: int) -> Pooled:
        counts = seen.counts.reshape(seen.strays.size, -1)
        target = seen.target.reshape(counts.shape)
        return pool_by(np.arange(len(counts)) % kinds, counts, target, self._alpha, seen.tolerance)

    def _in_context(self, finding: Finding | None) -> Finding | None:
        return finding and replace(finding, message=f"With {self.stage}: {finding.message}")
