"""The job behind the Sampler view, for a sampler of tokens."""

import numpy as np
import torch

from workbench.auditing.live import MAX_PROBABILITIES, DrawingJob, SamplerJob
from workbench.auditing.snapshots import RankBins, TokenSnapshot
from workbench.auditing.statistics.count_bounds import frequency_band
from workbench.auditing.statistics.sequential import ALPHA, CONCLUSIVE_BIAS
from workbench.auditing.subjects.opening import choose_device_for, open_subject
from workbench.auditing.tokens.filters import Filters
from workbench.auditing.tokens.judging import Judge
from workbench.auditing.tokens.rows import lifelike_row
from workbench.auditing.tokens.tally import Tally
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.core.job import Job
from workbench.core.snapshots import Focus
from workbench.cuda.memory import require_memory
from workbench.samplers.checks import FREQUENCY_CHECKS
from workbench.samplers.settings import SamplerSettings

_CALL_ENTRIES, _MOST_AGENTS = 2**16, 64  # unless the user says how many threads
_BYTES_PER_ENTRY = 64


class TokenJob(DrawingJob):
    """Gives every thread one lifelike row, and compares their draws together with its target."""

    def __init__(self, settings: SamplerSettings) -> None:
        choice, filters = choose_device_for(settings), Filters.declared(settings)
        envs, width = settings.envs or 1, settings.vocabulary
        agents = settings.agents or max(1, min(_CALL_ENTRIES // width, _MOST_AGENTS))
        if width < filters.top_k:
            raise SettingError("vocabulary", f"must be at least top-k, which is {filters.top_k:,}.")
        size, what = envs * agents * width, f"{envs:,} × {agents:,} × {width:,} tokens"
        larger = "envs" if envs >= agents else "agents"
        if size > MAX_PROBABILITIES:
            raise SettingError(
                larger, f"{what} is {size:,}; this view's limit is {MAX_PROBABILITIES:,}."
            )
        require_memory(choice.backend, size * _BYTES_PER_ENTRY, what, larger)
        subject = open_subject(settings, choice)
        subject.prepare((envs, agents, width))
        self._judge = Judge(filters)
        self._tally = Tally(subject, lifelike_row(width), self._judge.orders, ALPHA)
        draw = self._tally.bind(envs, agents)[0]
        super().__init__(settings, choice, subject, (envs, agents, width), draw)
        self._failed_at = 0

    def count(self, actions: torch.Tensor) -> list[Finding]:
        self._tally.add(actions)
        if self.draws < 2 * self._failed_at:  # Seeking a cause is slow, and needs new evidence.
            return []
        finding = self._judge.check(self._tally)
        self._failed_at = self.draws if finding else 0
        return [finding] if finding else []

    def snapshot(self, focus: Focus = (0, 0)) -> TokenSnapshot:
        tally, bins = self._tally, len(self._tally.edges) - 1
        seen = min(map(tally.compare, self._judge.orders), key=lambda each: each.misfit)
        draws, target = int(tally.trials.sum()), seen.target
        counts, least, most = (values[0, :bins] for values in (seen.counts, seen.low, seen.high))
        low = frequency_band(least, draws, tally.alpha_per_count)[0]
        high = frequency_band(most, draws, tally.alpha_per_count)[1]
        band = float(np.maximum(high - most, least - low).max())
        uncut = np.exp(tally.rows.log_probs(target.filters.temperature)[0])
        kept = uncut * (np.arange(tally.width) < target.least.item())
        return TokenSnapshot(
            device=self.subject.hardware,
            why_not_gpu=self.why_not_gpu,
            report=self.report("sampler", FREQUENCY_CHECKS, conclusive=band <= CONCLUSIVE_BIAS),
            summary=f"{self.draws_so_far}, every frequency is within {band:.2g} of its target, "
            f"as chance allows. The target: {target.filters}.",
            shape=self.shape,
            draws=self.draws,
            bins=RankBins(
                tally.edges,
                counts,
                counts / max(draws, 1),
                np.add.reduceat(kept / kept.sum(), tally.edges[:-1]),
                np.add.reduceat(uncut, tally.edges[:-1]),
                low,
                high,
            ),
            kept=(target.least.item(), target.most.item()),
        )


def sampler_job(settings: SamplerSettings) -> Job:
    return TokenJob(settings) if settings.samples_tokens else SamplerJob(settings)
