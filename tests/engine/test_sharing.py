"""Turns and quotas. tests/views/test_guests.py reaches the others through the page."""

import sys
import threading
from collections import Counter

import pytest
import torch

from tests.support import wait_until
from workbench.core.errors import InputError, SettingError
from workbench.engine import quota, scheduler
from workbench.engine.confinement import Usage, confined, require_room
from workbench.engine.handle import JobHandle
from workbench.engine.pool import Engine
from workbench.engine.quota import Account, Quotas, admit, uploads_folder
from workbench.engine.turns import Turns
from workbench.inspecting.settings import BrowseSettings, EnvSettings, FollowSettings
from workbench.learn.ppo.settings import TrainSettings
from workbench.runs.folder import set_shared
from workbench.samplers.settings import SamplerSettings

GUEST = Account(guest=True)


def test_a_guest_reads_only_uploads_and_shared_logs(runs):
    runs.mkdir()
    set_shared(runs, runs / "sb3", True)
    upload, elsewhere = uploads_folder() / "a" / "x.npy", runs.parent / "secret.npy"
    admit(GUEST, BrowseSettings(path=str(upload)))
    admit(GUEST, FollowSettings(paths=f"{upload}\n{runs}/sb3"))
    with pytest.raises(SettingError, match="Only a trusted"):
        admit(GUEST, BrowseSettings(path=str(upload)), typed=True)
    for settings in (
        BrowseSettings(path=str(elsewhere)),
        FollowSettings(paths=f"{runs}/private"),
        BrowseSettings(path=f"{runs}/../secret.npy"),
        FollowSettings(paths=f"{upload}\n{elsewhere}"),
        SamplerSettings(own=f"{upload}:f"),
        SamplerSettings(source="__global__ void f() {}"),
        EnvSettings(),
    ):
        assert admit(Account(), settings) is settings
        with pytest.raises(SettingError, match="Only a trusted"):
            admit(GUEST, settings)


@pytest.mark.parametrize("greed", ["long slices", "many jobs", "many tabs"])
def test_greed_gains_no_time(greed):
    modest, greedy = Account(True, "a"), Account(True, "b")
    accounts = [modest, greedy]
    accounts += {
        "many jobs": [greedy] * 5,
        "many tabs": [Account(True, "b") for _ in range(5)],
    }.get(greed, [])
    jobs = [JobHandle(0, threading.Condition(), account, False) for account in accounts]
    turns, had, now = Turns(), Counter(), 1
    while now < 100:
        job = turns.choose(jobs)
        seconds = 1 if greed == "long slices" and job.account is greedy else 0.02
        turns.charge(job.account, seconds, jobs)
        had[job.account.address] += seconds
        job.due = now = now + seconds
    assert had["a"] == pytest.approx(had["b"], rel=0.05)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="no such ceiling")
def test_memory_that_no_estimate_covers_is_refused_too():
    allowance = Quotas().allowance(GUEST, [], None)
    with (
        pytest.raises(InputError, match="more memory than a guest"),
        confined(allowance, Usage(), TrainSettings()),
    ):
        torch.empty(1_500_000_000, dtype=torch.uint8)
    assert len(torch.empty(1_500_000_000, dtype=torch.uint8))


def test_a_run_ends_at_its_limits_of_time_and_disk(runs, monkeypatch):
    quotas, settings = Quotas(), TrainSettings()
    require_room(quotas.allowance(GUEST, [], None), Usage(), settings, None)
    with pytest.raises(InputError, match="after 15 minutes"):
        require_room(quotas.allowance(GUEST, [], None), Usage(cpu_seconds=901), settings, runs)
    quotas.record(Account(True, "a"), runs, quota.ADDRESS_DISK)
    with pytest.raises(InputError, match="share of the server's disk"):
        require_room(quotas.allowance(Account(True, "a"), [], None), Usage(), settings, None)
    monkeypatch.setattr(quota, "FREE_DISK", 10**18)
    with pytest.raises(InputError, match="nearly full"):
        require_room(quotas.allowance(Account(True, "b"), [], None), Usage(), settings, None)


def test_one_address_leaves_memory_for_the_others():
    quotas, greedy = Quotas(), Account(True, "a")
    quotas.memory = 2000 * quota.MB
    claims = [(greedy, 1000 * quota.MB)]
    assert quotas.memory_now(Account(True, "a"), claims) == quota.SMALL_JOB_MEMORY
    assert quotas.memory_now(Account(True, "b"), claims) == 1000 * quota.MB


def test_work_queues_for_memory_and_for_a_process_and_a_closed_tab_frees_both(runs, monkeypatch):
    def reaches(job, state):
        wait_until(lambda: job.status.state == state)

    monkeypatch.setattr(scheduler, "MAX_OWN_WORKERS", 0)
    engine = Engine(workers=1)
    engine.scheduler.quotas.memory = 150 * quota.MB
    first, second = engine.for_tab(guest=True), engine.for_tab(guest=True)
    large = SamplerSettings(envs=100)
    reaches(first.submit(large), "paused")
    waiting, small = second.submit(large), second.submit(SamplerSettings())
    own = engine.submit(BrowseSettings(path=str(runs / "none.npy")))
    for job, state in ((waiting, "queued"), (small, "paused"), (own, "queued")):
        reaches(job, state)
    assert len(engine.worker_pids) == 1
    first.close()
    reaches(waiting, "paused")
    monkeypatch.setattr(scheduler, "MAX_OWN_WORKERS", 1)
    reaches(own, "failed")
    held = set(engine.worker_pids)
    engine.submit(BrowseSettings(path=str(runs / "other.npy")))
    wait_until(lambda: set(engine.worker_pids) - held)
    assert (len(engine.worker_pids), own.status.state) == (2, "failed")
    engine.close()
