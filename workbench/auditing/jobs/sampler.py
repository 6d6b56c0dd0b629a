"""The Sampler view's job: sampled frequencies against the target."""

import numpy as np
import torch

from workbench.auditing.continuous import ContinuousSubject
from workbench.auditing.counting import ActionCounts
from workbench.auditing.jobs.drawing import SLICE_BYTES, DrawingJob, History, pool
from workbench.auditing.opening import choose_device_for, open_subject
from workbench.auditing.snapshots import Bars, SamplerSnapshot
from workbench.auditing.statistics.frequencies import CODES, Frequencies
from workbench.auditing.statistics.sequential import CONCLUSIVE_BIAS, Floats, frequency_band
from workbench.auditing.targets import normal_row
from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding
from workbench.core.snapshots import Focus
from workbench.cuda.memory import require_memory
from workbench.cuda.target import Target
from workbench.formats.probability_table import read_probability_table
from workbench.samplers.categorical import MAX_ACTIONS
from workbench.samplers.settings import SamplerSettings

MAX_PROBABILITIES = 2**23
MAX_BARS = 64
MAP_SIDE = 48
_BYTES_PER_PROBABILITY = 96
_NOISE_EDGES = np.linspace(-4, 4, 41)


class SamplerJob(DrawingJob):
    def __init__(self, settings: SamplerSettings) -> None:
        choice = choose_device_for(settings)
        continuous = settings.sampler_kind != "categorical"
        bins = np.tile(normal_row(_NOISE_EDGES), (2, 5, 1))
        table = bins if continuous else _read_table(settings.table)
        self._rescaled = not np.allclose(table.sum(-1), 1, atol=0.01)
        self._wanted = _fit_table(table, settings, choice.target)
        subject, self._edges = open_subject(settings, choice), None
        if isinstance(subject, ContinuousSubject):
            self._edges = subject.use_everywhere(settings.mean, settings.log_std, _NOISE_EDGES)
        self._tolerance = subject.tolerance
        super().__init__(settings, choice, subject, self._wanted)
        self._counts = ActionCounts(self.target, *self.shape)
        self._frequencies = Frequencies(*self._counts.read(), self._wanted, 0)
        self._errors = History(2)
        self._error_at_one_draw = float(np.sqrt(np.mean(self._wanted * (1 - self._wanted))))
        typed = self._wanted[: len(table), : table.shape[1]]
        weights = np.exp(typed)
        gap = np.abs(weights / weights.sum(-1, keepdims=True) - typed).max()
        self._softmax_gap = round(float(gap), 12)

    def count(self, actions: torch.Tensor) -> list[Finding]:
        self._counts.add(actions)
        self._frequencies = Frequencies(
            *self._counts.read(), self._wanted, self.draws, tolerance=self._tolerance
        )
        differences = self._frequencies.counts / self.draws - self._wanted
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
            report=self.report("sampler", CODES, conclusive=band <= CONCLUSIVE_BIAS),
            summary=f"{self.effort}, "
            f"every frequency is within {band:.2g} of its target, as chance allows."
            + (" Rows of the target were rescaled to sum to 1." if self._rescaled else ""),
            shape=self.shape,
            draws=self.draws,
            focus=focus,
            bars=self._bars(focus),
            deviations=pool(self._frequencies.deviations.max(-1), MAP_SIDE),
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
        wanted = np.minimum(np.add.reduceat(self._wanted[focus], starts), 1)
        band = frequency_band(wanted, self.draws, self._frequencies.alpha_per_count)
        return Bars(per_bar, counts, counts / max(self.draws, 1), wanted, *band)


def _read_table(text: str) -> Floats:
    try:
        return read_probability_table(text)
    except InputError as error:
        raise SettingError("table", str(error)) from error


def _fit_table(table: Floats, settings: SamplerSettings, target: Target) -> Floats:
    """With rows that sum to 1, repeated to the chosen size."""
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
        target, size * _BYTES_PER_PROBABILITY + min(SLICE_BYTES, size * 10**5), what, larger
    )
    if size > MAX_PROBABILITIES:
        raise SettingError(
            larger, f"{what} is {size:,}; this view's limit is {MAX_PROBABILITIES:,}."
        )
    table /= table.max(-1, keepdims=True)  # first, so that the sum cannot overflow
    table /= table.sum(-1, keepdims=True)
    table = table[np.arange(envs) % len(table)]
    return table[:, np.arange(agents) % table.shape[1]].copy()
