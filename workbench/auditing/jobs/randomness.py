"""The Randomness view's job: per-thread statistics under a uniform target."""

import math

import numpy as np
import torch

from workbench.auditing.jobs.drawing import DrawingJob, History, pool
from workbench.auditing.opening import choose_device_for, open_subject
from workbench.auditing.snapshots import RandomnessSnapshot
from workbench.auditing.statistics.repeats import find_repeats
from workbench.auditing.statistics.sequential import ALPHA
from workbench.auditing.statistics.stream_sample import CODES
from workbench.auditing.stream_sums import StreamSums
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.core.snapshots import Array, Focus
from workbench.cuda.memory import require_memory
from workbench.samplers.settings import RandomnessSettings

MAX_THREADS = 4096  # every pair is tested, so the work grows with the square
RASTER_DRAWS = 64
RASTER_THREADS = 128
MAP_SIDE = 128
OPENING_DRAWS = 256
_SUMS_ALPHA = 0.9 * ALPHA
_REPEATS_ALPHA = (ALPHA - _SUMS_ALPHA) / OPENING_DRAWS  # for each of up to that many looks
CONCLUSIVE_CORRELATION = 0.05
_BYTES_PER_PAIR = 48


class RandomnessJob(DrawingJob):
    def __init__(self, settings: RandomnessSettings) -> None:
        choice = choose_device_for(settings)
        envs, agents, width = settings.envs, settings.agents, settings.actions
        threads, larger = envs * agents, "envs" if envs >= agents else "agents"
        what = f"Correlating {threads:,} threads"
        require_memory(choice.target, threads**2 * _BYTES_PER_PAIR, what, larger)
        if threads > MAX_THREADS:
            raise SettingError(
                larger, f"{threads:,} threads; this view's limit is {MAX_THREADS:,}."
            )
        super().__init__(
            settings,
            choice,
            open_subject(settings, choice),
            np.full((envs, agents, width), 1 / width),
        )
        self._sums = StreamSums(self.target, *self.shape)
        self._streams = self._sums.read(_SUMS_ALPHA)
        self._raster = np.zeros((0, min(threads, RASTER_THREADS)), dtype=np.uint8)
        self._numpy = np.random.default_rng(settings.seed)
        self._summed_variances = np.zeros(2)
        self._spreads = History(3)
        self._opening: list[Array] = []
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
        if self.draws - len(actions) < OPENING_DRAWS:
            self._opening.append(actions[:OPENING_DRAWS].cpu().numpy())
            likeliest = np.maximum(self._streams.counts.max(-1) / self.draws, 1 / self.shape[2])
            likeliest[likeliest == 1] = 1 / self.shape[2]  # frozen, rather than lopsided
            self._repeat = find_repeats(np.concatenate(self._opening), likeliest, _REPEATS_ALPHA)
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
                "randomness", [*CODES, "sampler.bias"], conclusive=bound <= CONCLUSIVE_CORRELATION
            ),
            summary=f"{self.effort}, "
            f"no two correlate by more than {min(bound, 1):.2g}, as chance allows.",
            shape=self.shape,
            draws=self.draws,
            raster=self._raster.T.copy(),
            means=(width - 1) / 2 + deviation * streams.means.ravel(),
            mean_bound=deviation * streams.mean_bound,
            uniformity=streams.uniformity.deviations.max(-1).ravel(),
            correlations=pool(streams.correlations, MAP_SIDE),
            correlation_bound=bound,
            lag_means=by_lag.mean(axis=1),
            lag_extremes=by_lag[np.arange(len(by_lag)), np.abs(by_lag).argmax(axis=1)],
            lag_bound=streams.autocorrelation_bound,
            spread_draws=spread_draws,
            spreads=spreads,
            numpy_spreads=numpy_spreads,
            expected_spread=deviation * math.sqrt((agents - 1) / agents),
        )
