"""Training runs that outlive their tab: their pauses, their owners, and their bounds."""

import json
import threading
from collections import Counter
from contextlib import closing

import pytest

from tests.support import wait_until
from workbench.core.errors import InputError
from workbench.core.locks import may_be_held
from workbench.engine import quota, unattended
from workbench.engine.handle import JobHandle
from workbench.engine.pool import Engine
from workbench.engine.quota import Account, Quotas
from workbench.engine.turns import Turns, payer_of
from workbench.learn.ppo.settings import TrainSettings
from workbench.runs.editing import delete_run
from workbench.runs.record import read_run

NOW = 1e6
HOST = Account()


def guest(browser):
    return Account(True, "room", browser)


def left(account, seconds, running=True):
    job = JobHandle(0, threading.Condition(), account, False)
    job.configure(TrainSettings())
    if running:
        job.run()
    job.left_at = None if seconds is None else NOW - seconds
    return job


def test_runs_without_a_tab_are_bounded_in_time_and_number_and_give_way():
    shown, paused = left(HOST, None, running=False), left(HOST, 119, running=False)
    late = [left(HOST, 24 * 3600 + 1), left(HOST, 121, running=False)]
    assert set(unattended.overdue([shown, paused, left(HOST, 86_000), *late], NOW)) == set(late)

    hosts = [left(HOST, 200 + age) for age in range(5)]
    greedy = [left(guest("a"), 200 + age) for age in range(3)]
    stopped = unattended.overdue([*hosts, *greedy, paused, left(guest("b"), 900)], NOW)
    assert set(stopped) == {hosts[-1], greedy[-1], paused}
    crowd = [left(guest(str(age)), age) for age in range(61)]
    assert unattended.overdue(crowd, NOW) == crowd[-1:]

    queued = left(guest("c"), None)
    queued.queued, queued.needs_memory = True, 1
    assert unattended.overdue([queued, hosts[0], greedy[0], crowd[5]], NOW) == greedy[:1]


def test_any_number_of_them_get_one_visitors_time():
    jobs = [left(guest("a"), None), *(left(Account(True, str(n)), 9) for n in range(9))]
    turns, had = Turns(), Counter()
    for now in range(1, 400):
        job = turns.choose(jobs)
        turns.charge(payer_of(job), 1, jobs)
        had[job.left_at is None] += 1
        job.due = now
    assert had[True] == pytest.approx(had[False], rel=0.05)


def test_a_guests_run_stays_theirs_and_paused_and_within_its_time(runs, monkeypatch):
    def stored():
        return json.loads((run / "status.json").read_text())

    with closing(Engine(workers=1)) as engine:
        tab, stranger = (engine.for_tab(True, "room", browser) for browser in "ab")
        job = tab.submit(TrainSettings())
        job.is_kept = True
        job.step()
        wait_until(lambda: job.saved_in and job.status.state == "paused")
        run = job.saved_in
        assert (stored()["state"], stored()["step"]) == ("paused", 2048)
        tab.close()
        assert (tab.kept_jobs(), stranger.kept_jobs(), engine.kept_jobs()) == ([job], [], [job])

        monkeypatch.setattr(unattended, "RETURN_SECONDS", 0)
        job.set_attended(False)
        wait_until(lambda: not may_be_held(run / ".lock"))
        assert read_run(run).report.summary().reason == "The run is paused."
        assert (Quotas().runs_of("a"), Quotas().runs_of("b")) == ({run}, set())
        with pytest.raises(InputError, match="only their own"):
            stranger.resume(TrainSettings(), run)

        monkeypatch.setattr(quota, "JOB_CPU_SECONDS", 1e-9)
        again = tab.resume(TrainSettings(), run)
        problem = wait_until(lambda: again.status.problem)
        assert problem.refused
        assert "minutes of work" in problem.message
        assert stored()["state"] == "paused"
        delete_run(run)
        assert not run.exists()
