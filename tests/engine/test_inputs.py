"""A job's result belongs to the newest settings, and to the files as they are now."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import wait_until
from workbench.core.findings import Where
from workbench.engine.handle import JobHandle
from workbench.engine.input_files import stamp_of
from workbench.engine.messages import Problem, Progress
from workbench.engine.pool import Engine
from workbench.engine.process import Death
from workbench.engine.quota import Account
from workbench.inspecting.settings import BrowseSettings
from workbench.samplers.catalogue import example_source
from workbench.samplers.settings import SamplerSettings

SAMPLER = """\
import json, pathlib, torch
import helper
here = pathlib.Path(__file__).parent

def draw(probs):
    (here / "calls.log").write_text("written, and so no input")
    (here / "calls.log").read_text()
    power = helper.POWER * json.loads((here / "power.json").read_text())
    return torch.distributions.Categorical(probs ** power).sample()
"""
REFUSED_BY_THE_WORKER = 13
ACTIONS = ["run", "step", "reset", "pause", "hold", "release", "turn", "turn", "turn", "die"]
ACTIONS += [1, 2, REFUSED_BY_THE_WORKER, "forbidden"]


@pytest.fixture
def engine(runs):
    with closing(Engine(workers=1)) as engine:
        yield engine


def changed(job):
    return [os.path.basename(path) for path in job.status.changed_files]  # noqa: PTH119


def codes(job):
    snapshot = job.status.snapshot
    return [f.code for f in snapshot.report.findings if f.severity == "error"] if snapshot else []


def draws(job):
    return getattr(job.status.snapshot, "draws", 0)


@given(st.lists(st.sampled_from(ACTIONS), max_size=40))
def test_in_any_order_of_events_only_the_newest_input_is_shown_or_advanced(actions):
    """The worker is played by hand, so that its replies can come at any moment."""
    changed, on_screen, in_worker, request, held = threading.Condition(), 0, None, None, False
    job = JobHandle(0, changed, Account(guest=True), exclusive=False)
    job.configure(SamplerSettings())
    for action in actions:
        with changed:
            if action == "turn" and request:
                in_worker = request.settings.seed if request.settings else in_worker
                refused = in_worker == REFUSED_BY_THE_WORKER
                reply = Problem("no", refused=True) if refused else Progress(in_worker, 0, 0, None)
                job.take_reply(request, reply)
                request = None
            elif action == "turn" and job.has_work:
                request = job.next_request()
                assert not request.advance or (in_worker == on_screen and not held)
                assert not request.settings or request.settings.seed == on_screen
            elif action == "die":
                job.lose_worker(Death("signal 9", False, Where()), request)
                in_worker = request = None
            elif action in ("hold", "release"):
                held = action == "hold"
                job.hold(Problem("a typing error", refused=True) if held else None)
            elif action == "forbidden":
                on_screen = action
                job.configure(SamplerSettings(own="mine.py:f"))
            elif isinstance(action, int):
                on_screen = action
                job.configure(SamplerSettings(seed=action))
            elif action != "turn":
                getattr(job, action)()
        assert job.status.snapshot in ((None,) if held else (None, on_screen))


def test_a_stamp_follows_a_folder_and_a_rewrite_that_keeps_size_and_date(tmp_path):
    (file := tmp_path / "log.csv").write_text("1.0")
    facts, stamps = file.stat(), (stamp_of(str(file)), stamp_of(str(tmp_path)))
    file.read_text()
    assert (stamp_of(str(file)), stamp_of(str(tmp_path))) == stamps

    def rewritten():
        file.write_text("nan")
        os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        return stamp_of(str(file)) != stamps[0]

    wait_until(rewritten)
    assert stamp_of(str(tmp_path)) != stamps[1]
    assert stamp_of(str(tmp_path / "none")) is None


def test_modules_and_the_data_that_they_read_are_inputs_and_load_again(engine, tmp_path):
    for name, power in (("good", 1), ("bad", 0.2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(SAMPLER)
        (tmp_path / name / "helper.py").write_text(f"POWER = {power}")
        (tmp_path / name / "power.json").write_text("1")
    settings = SamplerSettings(own=f"{tmp_path}/good/mine.py:draw")
    job = engine.submit(settings)
    job.run()
    wait_until(lambda: draws(job) > 50)
    workers = engine.worker_pids
    job.configure(settings.changed({"seed": 1}))
    wait_until(lambda: draws(job) > 50)
    assert (changed(job), codes(job), engine.worker_pids) == ([], [], workers)

    (tmp_path / "good/power.json").write_text("1.0")
    (tmp_path / "good/helper.py").write_text("POWER = 1.0")
    wait_until(lambda: sorted(changed(job)) == ["helper.py", "power.json"])
    assert job.status.state == "paused"

    # Another folder's module of the same name.
    job.configure(SamplerSettings(own=f"{tmp_path}/bad/mine.py:draw"))
    wait_until(lambda: codes(job) == ["sampler.bias"])
    assert changed(job) == []


def test_a_kernels_header_is_an_input(engine, tmp_path):
    (tmp_path / "keep.cuh").write_text("#define KEEP states[i] = state;\n")
    source = example_source().replace("states[i] = state;", "KEEP")
    source = f'#include "keep.cuh"\n{source}'
    job = engine.submit(SamplerSettings(source=source, include=str(tmp_path)))
    job.run()
    wait_until(lambda: draws(job) > 50)
    assert (changed(job), codes(job)) == ([], [])
    (tmp_path / "keep.cuh").write_text("#define KEEP\n")
    wait_until(lambda: changed(job) == ["keep.cuh"])
    job.run()
    wait_until(lambda: codes(job) == ["sampler.bias"])


def test_another_slice_of_a_rewritten_file_is_not_taken_from_the_old_reading(engine, tmp_path):
    np.save(path := tmp_path / "a.npy", np.random.default_rng(0).normal(size=(8, 8)))
    job = engine.submit(BrowseSettings(path=str(path)))
    assert wait_until(lambda: job.status.snapshot).report.verdict == "pass"
    np.save(path, np.full((8, 8), np.nan))
    job.configure(BrowseSettings(path=str(path), selection="0"))
    assert wait_until(lambda: job.status.snapshot).report.verdict == "fail"
