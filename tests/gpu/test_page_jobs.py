"""The page's jobs on a real GPU, in the engine's worker processes. It needs no browser."""

import pytest

from tests.support import wait_until
from workbench.auditing.settings import AuditSettings
from workbench.engine.pool import Engine
from workbench.inspecting.settings import EnvSettings
from workbench.learn.presets import settings_from
from workbench.lessons.experiments.settings import ReturnsSettings
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.settings import TimingSettings

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda"}


@pytest.fixture
def engine(runs, launcher):
    engine = Engine(workers=1)
    yield engine
    engine.close()


def snapshot_once(job, condition):
    """Waits for a status that meets the condition. A problem, or a lost worker, fails at once."""

    def look():
        status = job.status
        assert (status.problem, status.notice) == (None, "")
        return status.snapshot and condition(status) and status.snapshot

    snapshot = wait_until(look)
    assert snapshot.device.startswith(("GPU", "cuda"))
    return snapshot


def report_of(job):
    job.run()
    report = snapshot_once(job, lambda status: status.state == "finished").report
    job.close()
    return report


@pytest.mark.parametrize("kind", [SamplerSettings, RandomnessSettings])
def test_a_live_view_draws(engine, kind):
    job = engine.submit(kind.from_values(GPU))
    job.run()
    assert snapshot_once(job, lambda status: status.snapshot.draws > 5).report.findings == []
    job.close()


def test_runs_that_share_a_worker_and_pause_end_as_one_without_a_graph(engine):
    values = GPU | {"total_steps": 120_000, "checkpoint_seconds": 999}
    jobs = [engine.submit(settings_from(values | {"cuda_graph": on})) for on in (True, True, False)]
    for job in jobs:
        job.run()
    snapshot_once(jobs[0], lambda status: status.snapshot.step > 10_000)
    jobs[0].pause()
    snapshot_once(jobs[0], lambda status: status.state in ("paused", "finished"))
    results = [report_of(job).data for job in reversed(jobs)]  # The others' graphs go first.
    assert len({each["final_return"] for each in results}) == 1
    assert [each["graph_replays"] for each in results] == [0, 58, 58]


@pytest.mark.parametrize(
    "values",
    [
        {"preset": "wall-sac", "num_envs": 300, "warm_up_steps": 1, "total_steps": 3000},
        {"preset": "pendulum-sac", "total_steps": 1200, "eval_episodes": 2},
        {"preset": "catch-offline", "total_steps": 50},
    ],
    ids=lambda values: values["preset"],
)
def test_the_other_learners_finish(engine, values):
    assert report_of(engine.submit(settings_from(GPU | values))).data["state"] == "finished"


@pytest.mark.parametrize(
    "settings",
    [
        AuditSettings.from_values(GPU | {"draws": 300_000}),
        EnvSettings.from_values(GPU | {"steps": 200}),
        ReturnsSettings.from_values(GPU),
        TimingSettings.from_values(GPU | {"max_elements": 40, "rounds": 3}),
        TimingSettings.of_target("plain", GPU | {"max_elements": 40, "rounds": 3}),
    ],
    ids=["audit", "check-env", "lesson", "timing", "contest"],
)
def test_a_job_with_an_end_reaches_it(engine, settings):
    report = report_of(engine.submit(settings))
    assert report.verdict != "fail", report
