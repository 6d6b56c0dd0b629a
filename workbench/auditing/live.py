"""The jobs behind the Sampler and Randomness views. They draw slowly at first, for the eye."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np
import scipy
import torch

from workbench.auditing.counting import ActionCounts, StreamSums
from workbench.auditing.rows import EvenRow, normal_row, tile, uniform_row
from workbench.auditing.snapshots import Bars, PooledMap, RandomnessSnapshot, SamplerSnapshot
from workbench.auditing.statistics.count_bounds import frequency_band
from workbench.auditing.statistics.frequencies import Frequencies
from workbench.auditing.statistics.sequential import ALPHA, CONCLUSIVE_BIAS, Floats
from workbench.auditing.statistics.streams import find_repeats
from workbench.auditing.subjects.base import Draw, MisbehavedError, Shape, Subject
from workbench.auditing.subjects.continuous import ContinuousSubject
from workbench.auditing.subjects.opening import choose_device_for, open_subject
from workbench.auditing.tokens.filters import Filters
from workbench.auditing.tokens.rows import even_row, least_width
from workbench.core.checks import Check
from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding, Report
from workbench.core.job import Job
from workbench.core.snapshots import Array, Focus, counted
from workbench.cuda.backend import Backend
from workbench.cuda.devices import Choice
from workbench.cuda.memory import require_memory
from workbench.formats.probability_table import read_probability_table
from workbench.samplers.checks import BIAS, FREQUENCY_CHECKS, NOT_EMULATED, STREAM_CHECKS
from workbench.samplers.settings import (
    MAX_ACTIONS,
    DrawSettings,
    RandomnessSettings,
    SamplerSettings,
)

SLICE_SECONDS = 0.03
_SLOW_CALL_SECONDS = 0.5
MAX_SLICE_DRAWS = 2**21
SLICE_BYTES = 48 * MAX_SLICE_DRAWS

MAX_PROBABILITIES = 2**23
MAX_BARS = 64
MAX_DEVIATIONS_SIDE = 48
_BYTES_PER_PROBABILITY = 96
_NOISE_EDGES = np.linspace(-4, 4, 41)

MAX_THREADS = 4096  # every pair is tested, so the work grows with the square
RASTER_DRAWS = 64
RASTER_THREADS = 128
MAX_CORRELATIONS_SIDE = 128
FIRST_DRAWS = 256
_SUMS_ALPHA = 0.9 * ALPHA
_REPEATS_ALPHA = (ALPHA - _SUMS_ALPHA) / FIRST_DRAWS  # for each of up to that many looks
CONCLUSIVE_CORRELATION = 0.05
_BYTES_PER_PAIR = 48


class DrawingJob(Job):
    """A job that draws from one table of probabilities until it is stopped."""

    period = 0.2

    def __init__(
        self, settings: DrawSettings, choice: Choice, subject: Subject, shape: Shape, draw: Draw
    ) -> None:
        self.settings = settings
        self.backend, self.why_not_gpu = choice
        self.shape, self.draws = shape, 0
        self.subject, self._draw = subject, draw
        self._affordable_rounds, self._quickest_call = 1, math.inf
        self._findings: list[Finding] = []

    @abstractmethod
    def count(self, actions: torch.Tensor) -> list[Finding]:
        """Takes in [rounds, envs, agents], and returns the findings so far."""

    def advance(self) -> None:
        envs, agents, _ = self.shape
        # One draw, then half as many again each time: chance is seen to even out.
        most = min(self._affordable_rounds, MAX_SLICE_DRAWS // (envs * agents))
        rounds = max(1, min(self.draws // 2, int(most * self.share)))
        start = time.perf_counter()
        try:
            actions = self._draw(rounds)
        except MisbehavedError as error:
            self._findings, self.finished = [error.finding], True
            return
        call_seconds = (time.perf_counter() - start) / rounds
        self._affordable_rounds = int(SLICE_SECONDS / call_seconds)
        self._quickest_call = min(self._quickest_call, call_seconds)
        self.draws += rounds
        findings = self.count(actions)
        if isinstance(self.subject, ContinuousSubject):
            findings = list(map(self.subject.without_bins, findings))
        # A sequential test rejects for good: its alarm is not taken back.
        self._findings = list(map(self.subject.explain, findings)) or self._findings

    def close(self) -> None:
        self.subject.close()

    @property
    def draws_so_far(self) -> str:
        threads = self.shape[0] * self.shape[1]
        where = "one thread" if threads == 1 else f"each of {threads:,} threads"
        return f"After {counted(self.draws, 'draw')} on {where}"

    def report(self, command: str, checks: Iterable[Check], conclusive: bool) -> Report:
        reason = "" if conclusive else "There are too few draws so far."
        if reason and self.draws > 2 and self._quickest_call > _SLOW_CALL_SECONDS:
            reason += f" Each call takes {self._quickest_call:.2g} s: try fewer threads."
        for finding in self._findings:
            reason = finding.message if finding.code == NOT_EMULATED.code else reason
        return Report(
            command,
            self.settings.subject_name,
            self.backend.kind,
            [*self._findings, *self.subject.remarks()],
            checked=[check.code for check in checks],
            reason=reason,
        )


class History:
    """Rows that start with a number of draws, evenly spaced on a log axis, and the newest."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._rows: list[tuple[float, ...]] = []

    def add(self, *row: float) -> None:
        if len(self._rows) >= 2 and self._rows[-1][0] < 1.05 * self._rows[-2][0]:
            self._rows.pop()
        self._rows.append(row)

    def columns(self) -> Array:
        return np.transpose(np.array(self._rows, dtype=np.float64).reshape(-1, self._columns))


def pool(matrix: Array, most: int) -> PooledMap:
    """Shrinks a matrix to `most` cells a side, by maxima: a mean would hide one bad thread."""
    height, width = matrix.shape
    tall, wide = -(-height // most), -(-width // most)
    padded = np.pad(matrix.astype(np.float32), ((0, -height % tall), (0, -width % wide)))
    rows, columns = padded.shape[0] // tall, padded.shape[1] // wide
    blocks = padded.reshape(rows, tall, columns, wide).swapaxes(1, 2).reshape(rows, columns, -1)
    worst = np.abs(blocks).argmax(axis=-1)
    return PooledMap(
        shape=(height, width),
        block=(tall, wide),
        values=np.take_along_axis(blocks, worst[..., None], axis=-1)[..., 0],
        rows=np.arange(rows)[:, None] * tall + worst // wide,
        columns=np.arange(columns) * wide + worst % wide,
    )


class SamplerJob(DrawingJob):
    """Compares each thread's frequencies with the target distribution that the user typed."""

    def __init__(self, settings: SamplerSettings) -> None:
        choice = choose_device_for(settings)
        continuous = settings.sampler_kind != "categorical"
        bins = np.tile(normal_row(_NOISE_EDGES), (2, 5, 1))
        table = bins if continuous else _read_table(settings.table)
        self._rescaled = not np.allclose(table.sum(-1), 1, atol=0.01)
        self._expected_probs = _fit_table(table, settings, choice.backend)
        subject, self._edges = open_subject(settings, choice), None
        if isinstance(subject, ContinuousSubject):
            self._edges = subject.use_everywhere(settings.mean, settings.log_std, _NOISE_EDGES)
        envs, agents, width = self._expected_probs.shape
        draw = subject.bind(self._expected_probs)
        super().__init__(settings, choice, subject, (envs, agents, width), draw)
        self._counts = ActionCounts(self.backend, *self.shape)
        self._frequencies = Frequencies(*self._counts.read(), self._expected_probs, 0)
        self._errors = History(2)
        self._error_at_one_draw = float(
            np.sqrt(np.mean(self._expected_probs * (1 - self._expected_probs)))
        )
        typed = self._expected_probs[: len(table), : table.shape[1]]
        gap = np.abs(scipy.special.softmax(typed, -1) - typed).max()
        self._softmax_gap = round(float(gap), 12)

    def count(self, actions: torch.Tensor) -> list[Finding]:
        self._counts.add(actions)
        self._frequencies = Frequencies(
            *self._counts.read(), self._expected_probs, self.draws, tolerance=self.subject.tolerance
        )
        differences = self._frequencies.counts / self.draws - self._expected_probs
        self._errors.add(self.draws, float(np.sqrt(np.mean(differences**2))))
        return self._frequencies.findings()

    def snapshot(self, focus: Focus = (0, 0)) -> SamplerSnapshot:
        envs, agents, _ = self.shape
        focus = (min(focus[0], envs - 1), min(focus[1], agents - 1))
        band = self._frequencies.widest_band()
        error_draws, errors = self._errors.columns()
        return SamplerSnapshot(
            device=self.subject.hardware,
            why_not_gpu=self.why_not_gpu,
            report=self.report("sampler", FREQUENCY_CHECKS, conclusive=band <= CONCLUSIVE_BIAS),
            summary=f"{self.draws_so_far}, "
            f"every frequency is within {band:.2g} of its target, as chance allows."
            + (" Rows of the target were rescaled to sum to 1." if self._rescaled else ""),
            shape=self.shape,
            draws=self.draws,
            focus=focus,
            bars=self._bars(focus),
            deviations=pool(self._frequencies.deviations.max(-1), MAX_DEVIATIONS_SIDE),
            error_draws=error_draws,
            errors=errors,
            error_at_one_draw=self._error_at_one_draw,
            softmax_gap=self._softmax_gap,
            edges=self._edges,
        )

    def _bars(self, focus: Focus) -> Bars:
        per_bar = -(-self.shape[2] // MAX_BARS)
        starts = np.arange(0, self.shape[2], per_bar)
        counts = np.add.reduceat(self._frequencies.counts[focus], starts)
        wanted = np.minimum(np.add.reduceat(self._expected_probs[focus], starts), 1)
        band = frequency_band(wanted, self.draws, self._frequencies.alpha_per_count)
        return Bars(per_bar, counts, counts / max(self.draws, 1), wanted, *band)


def _read_table(text: str) -> Floats:
    try:
        return read_probability_table(text)
    except InputError as error:
        raise SettingError("table", str(error)) from error


def _fit_table(table: Floats, settings: SamplerSettings, backend: Backend) -> Floats:
    """Scales the table's rows to sum to 1, and repeats them to the chosen size."""
    envs, agents, width = (
        settings.envs or len(table),
        settings.agents or table.shape[1],
        table.shape[2],
    )
    if width > MAX_ACTIONS:
        raise SettingError("table", f"Rows have {width:,} actions; the limit is {MAX_ACTIONS:,}.")
    size, what = envs * agents * width, f"{envs:,} × {agents:,} × {width:,} probabilities"
    larger = "envs" if envs >= agents else "agents"
    require_memory(
        backend, size * _BYTES_PER_PROBABILITY + min(SLICE_BYTES, size * 10**5), what, larger
    )
    if size > MAX_PROBABILITIES:
        raise SettingError(
            larger, f"{what} is {size:,}; this view's limit is {MAX_PROBABILITIES:,}."
        )
    table /= table.max(-1, keepdims=True)  # first, so that the sum cannot overflow
    table /= table.sum(-1, keepdims=True)
    table = table[np.arange(envs) % len(table)]
    return np.ascontiguousarray(table[:, np.arange(agents) % table.shape[1]])


def _even_tokens(subject: Subject, envs: int, agents: int, most: int) -> EvenRow:
    """Returns a row of which the filters keep as many equal tokens as they can, up to `most`."""
    filters = Filters.declared(subject.settings)
    width = max(least_width(filters), most)
    size, what = envs * agents * width, f"{envs:,} × {agents:,} × {width:,} tokens"
    require_memory(subject.backend, size * _BYTES_PER_PROBABILITY, what, "envs")
    subject.prepare((envs, agents, width))
    if row := even_row(filters.orders(), subject, width, most):
        return row
    subject.close()
    raise InputError("With these filters no row is sure to keep two tokens, so there is no stream.")


class RandomnessJob(DrawingJob):
    """Draws uniformly, and compares each thread's stream with every other and with its past."""

    def __init__(self, settings: RandomnessSettings) -> None:
        choice = choose_device_for(settings)
        envs, agents, width = settings.envs, settings.agents, settings.actions
        threads, larger = envs * agents, "envs" if envs >= agents else "agents"
        what = f"Correlating {threads:,} threads"
        require_memory(choice.backend, threads**2 * _BYTES_PER_PAIR, what, larger)
        if threads > MAX_THREADS:
            raise SettingError(
                larger, f"{threads:,} threads; this view's limit is {MAX_THREADS:,}."
            )
        subject, row = open_subject(settings, choice), EvenRow(uniform_row(width), width)
        if settings.samples_tokens:
            row = _even_tokens(subject, envs, agents, width)
        draw = row.as_symbols(subject.bind(tile(row.probs, envs, agents)))
        super().__init__(settings, choice, subject, (envs, agents, row.width), draw)
        self._sums = StreamSums(self.backend, *self.shape)
        self._streams = self._sums.read(_SUMS_ALPHA)
        self._raster = np.zeros((0, min(threads, RASTER_THREADS)), dtype=np.uint8)
        self._numpy = np.random.default_rng(settings.seed)
        self._summed_variances = np.zeros(2)
        self._spreads = History(3)
        self._first_draws: list[Array] = []
        self._repeat: Finding | None = None

    def count(self, actions: torch.Tensor) -> list[Finding]:
        self._sums.add(actions)
        self._streams = self._sums.read(_SUMS_ALPHA)
        newest = actions[-RASTER_DRAWS:].flatten(1)[:, :RASTER_THREADS].byte().cpu().numpy()
        self._raster = np.concatenate([self._raster, newest])[-RASTER_DRAWS:]
        theirs = self._numpy.integers(self.shape[2], size=tuple(actions.shape))
        ours = float(actions.double().var(-1, correction=0).sum())
        self._summed_variances += (ours, theirs.var(-1).sum())
        self._spreads.add(self.draws, *np.sqrt(self._summed_variances / self.draws / self.shape[0]))
        # Shifts and cycles show at once, so only the first draws are searched for them.
        if self.draws - len(actions) < FIRST_DRAWS:
            self._first_draws.append(actions[:FIRST_DRAWS].cpu().numpy())
            likeliest = np.maximum(self._streams.counts.max(-1) / self.draws, 1 / self.shape[2])
            likeliest[likeliest == 1] = 1 / self.shape[2]  # frozen, rather than lopsided
            self._repeat = find_repeats(
                np.concatenate(self._first_draws), likeliest, _REPEATS_ALPHA
            )
        return [self._repeat] if self._repeat else self._streams.findings()

    def snapshot(self, focus: Focus = (0, 0)) -> RandomnessSnapshot:
        streams, (_, agents, width) = self._streams, self.shape
        bound = streams.correlation_bound
        by_lag = streams.autocorrelations
        deviation = math.sqrt((width**2 - 1) / 12)
        spread_draws, spreads, numpy_spreads = self._spreads.columns()
        return RandomnessSnapshot(
            device=self.subject.hardware,
            why_not_gpu=self.why_not_gpu,
            report=self.report(
                "randomness", [*STREAM_CHECKS, BIAS], conclusive=bound <= CONCLUSIVE_CORRELATION
            ),
            summary=f"{self.draws_so_far}, "
            + (
                f"no two correlate by more than {bound:.2g}, as chance allows."
                if bound < 1
                else "any correlation could still be chance."
            ),
            shape=self.shape,
            draws=self.draws,
            raster=self._raster.T.copy(),
            means=(width - 1) / 2 + deviation * streams.means.ravel(),
            mean_bound=deviation * streams.mean_bound,
            uniformity=streams.uniformity.deviations.max(-1).ravel(),
            correlations=pool(streams.correlations, MAX_CORRELATIONS_SIDE),
            correlation_bound=bound,
            lag_means=by_lag.mean(axis=1),
            lag_extremes=by_lag[np.arange(len(by_lag)), np.abs(by_lag).argmax(axis=1)],
            lag_bound=streams.autocorrelation_bound,
            spread_draws=spread_draws,
            spreads=spreads,
            numpy_spreads=numpy_spreads,
            expected_spread=deviation * math.sqrt((agents - 1) / agents),
        )
