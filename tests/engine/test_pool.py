"""The engine, with real worker processes."""

import json
import os
import signal

import psutil
import pytest

from tests.support import wait_until
from workbench.engine.pool import Engine
from workbench.learn.ppo.settings import TrainSettings
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.settings import TimingSettings


@pytest.fixture
def engine(runs):
    engine = Engine(workers=2)
    yield engine
    pids = engine.worker_pids
    engine.close()
    assert not any(map(psutil.pid_exists, pids))


def reaches(job, state):
    return wait_until(lambda: (status := job.status).state == state and status)


def draws(job):
    return getattr(job.status.snapshot, "draws", 0)


def let_time_pass(other):
    """Until a running job has had several more slices."""
    for _ in range(4):
        before = other.status.snapshot
        wait_until(lambda before=before: other.status.snapshot is not before)


def test_run_pause_step_reset_and_refusal(engine):
    job, clock = engine.submit(SamplerSettings()), engine.submit(RandomnessSettings())
    clock.run()
    assert reaches(job, "paused").snapshot.draws == 0
    job.step()
    job.step()
    wait_until(lambda: draws(job) == 2)
    let_time_pass(clock)
    assert draws(job) == 2

    job.look_at((1, 3))
    wait_until(lambda: job.status.snapshot.focus == (1, 3))
    job.configure(SamplerSettings(table="(1, 2) (3)"))
    status = wait_until(lambda: (now := job.status).problem and now)
    assert (status.problem.setting, status.state, status.snapshot) == ("table", "failed", None)
    for again in (job.run, job.step, job.reset):
        again()
        status = reaches(job, "failed")
        assert (status.problem.setting, status.snapshot) == ("table", None)

    job.configure(SamplerSettings())
    job.run()
    wait_until(lambda: draws(job) > 10)
    job.pause()
    job.reset()
    status = reaches(job, "paused")
    assert (status.problem, status.snapshot.draws, status.snapshot.shape) == (None, 0, (2, 5, 3))


def test_other_jobs_wait_for_an_exclusive_one_but_not_for_a_shared_one(engine):
    others = [engine.submit(SamplerSettings()) for _ in range(2)]
    for other in others:
        other.run()
    wait_until(lambda: all(draws(other) for other in others))
    long = TimingSettings(rounds=200)

    shared = engine.submit(long)
    shared.run()
    reaches(shared, "running")
    let_time_pass(others[0])
    shared.close()

    timing = engine.submit(long, exclusive=True)
    timing.run()
    reaches(timing, "running")
    before = [reaches(other, "waiting").snapshot for other in others]
    let_time_pass(timing)
    assert all(o.status.snapshot is s for o, s in zip(others, before, strict=True))
    timing.pause()
    let_time_pass(others[1])


def test_a_killed_worker_is_reported_and_replaced_and_training_resumes(engine, runs):
    sampler = engine.submit(SamplerSettings())
    training = engine.submit(TrainSettings(total_steps=150_000, checkpoint_seconds=0.2))
    reaches(sampler, "paused")
    training.run()
    wait_until(lambda: getattr(training.status.snapshot, "step", 0) > 40_000)
    killed = engine.worker_pids
    for pid in killed:
        os.kill(pid, signal.SIGKILL)

    wait_until(lambda: "died (signal 9) and was replaced" in sampler.status.notice)
    sampler.step()
    wait_until(lambda: draws(sampler) == 1)
    assert "resumed from its checkpoint" in reaches(training, "finished").notice
    (run,) = runs.iterdir()
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(2048, 152_000, 2048))
    assert not set(killed) & set(engine.worker_pids)


def test_a_job_that_keeps_killing_its_worker_is_stopped(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    engine = Engine(workers=1)
    job = engine.submit(SamplerSettings())
    job.run()
    assert "lost 3 workers" in reaches(job, "failed").problem.message
    monkeypatch.delenv("PYTHONPATH")
    job.run()
    wait_until(lambda: draws(job))
    engine.close()


def test_the_users_code_gets_its_own_process_which_a_hang_ends_and_closing_frees(engine, tmp_path):
    (tmp_path / "mine.py").write_text("def stuck(probs):\n    while True: pass\n")
    other = engine.submit(SamplerSettings())
    other.run()
    job = engine.submit(SamplerSettings(own=f"{tmp_path}/mine.py:stuck", timeout=15))
    reaches(job, "paused")
    wait_until(lambda: len(engine.worker_pids) == 3)
    job.step()
    let_time_pass(other)
    assert (
        "mine.py, line 2: It did not return within 15 s" in reaches(job, "failed").problem.message
    )
    assert other.status.notice == ""
    job.close()
    wait_until(lambda: len(engine.worker_pids) == 2)


def test_closing_a_job_saves_its_run_and_an_idle_one_leaves_none(engine, runs):
    idle, training = engine.submit(TrainSettings()), engine.submit(TrainSettings())
    training.step()
    wait_until(lambda: getattr(training.status.snapshot, "step", 0) == 2048)
    reaches(idle, "paused")
    training.close()
    (run,) = runs.iterdir()
    wait_until(lambda: json.loads((run / "status.json").read_text())["state"] == "stopped")
    assert json.loads((run / "status.json").read_text())["step"] == 2048
