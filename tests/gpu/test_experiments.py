"""The lessons' experiments find on a GPU what they find on the CPU."""

import pytest

from workbench.core.job import start_job
from workbench.lessons.experiments import settings

pytestmark = pytest.mark.gpu


def outcome(kind, **values):
    job = start_job(kind.from_values(values))
    job.advance()
    return job.snapshot().outcome


@pytest.mark.parametrize(
    "kind",
    [
        settings.BroadcastSettings,
        settings.NanSettings,
        settings.BytesSettings,
        settings.SquashingSettings,
        settings.ReturnsSettings,
        settings.LogsSettings,
    ],
)
def test_an_experiment_finds_the_same(kind):
    on_cpu, on_gpu = (outcome(kind, device=device) for device in ("cpu", "cuda"))
    assert [f.code for f in on_gpu.report.findings] == [f.code for f in on_cpu.report.findings]
    assert on_gpu.measures.keys() == kind.measures.keys()


def test_the_stopwatch_reads_the_gpus_queue(double):
    # The double has no streams to ask.
    timed = outcome(settings.StopwatchSettings, device="cuda", rows="250000", wait=bool(double))
    assert 0 <= timed.measures["finished"] <= 1
    assert "second thread" not in timed.summary
