"""Cheap cases of benchmarks/strain, and what it found."""

import errno
import json
import os
import resource
import signal
import time

import pytest

from benchmarks.strain import sizes
from benchmarks.strain.common import SMALL, require_refusal, require_works, train_arguments
from benchmarks.strain.kills import Ordeal, partials, require_same_run
from benchmarks.strain.machine import ODD, TINY
from tests.forked import run
from tests.learn.support import finish, job_for, resume
from workbench.core.errors import SettingError
from workbench.core.files import PARTIALS, partial_beside, saving
from workbench.core.scratch import GRACE_SECONDS, ScratchFolder
from workbench.learn.presets import PRESETS

KILLED_AT_A_RENAME = """
import itertools, os, signal, sys
calls = itertools.count(1)
def hook(event, arguments):
    name = str(arguments[0]) if event == "os.rename" else ""
    is_of_the_run = ".partial" in name and "runs-folders" not in name
    if is_of_the_run and next(calls) == {number}:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
sys.argv[1:] = {arguments}
import workbench.__main__
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    require_works(run(*train_arguments("cartpole"), "--runs=.", cwd=folder))
    return next(folder.iterdir())


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - GRACE_SECONDS - 1,) * 2)


def test_a_trainer_killed_at_a_random_moment_resumes_exactly(tmp_path):
    ordeal = Ordeal(tmp_path, seed=0)
    ordeal.trainer("rbc-small")
    assert ordeal.counts["run folders opened"] == 1


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 9])
def test_a_kill_inside_each_of_the_first_writes_loses_nothing(tmp_path, runs, whole, number):
    code = KILLED_AT_A_RENAME.format(number=number, arguments=train_arguments("cartpole"))
    assert run("-c", code, cwd=tmp_path).returncode == -signal.SIGKILL
    if number <= 2:  # The manifest, and the folder itself.
        age(*runs.glob(PARTIALS))
        require_works(run(*train_arguments("cartpole"), cwd=tmp_path))
    else:
        assert partials(runs.iterdir())
        require_works(run("train", "--resume", *runs.iterdir(), cwd=tmp_path))
    require_same_run(*runs.iterdir(), whole)


def test_an_economy_stopped_after_its_last_update_still_logs_that_episode(runs):
    report = resume(finish(job_for(runs, preset="rbc-small", **SMALL["rbc-small"]), updates=8))
    assert report.data["state"] == "finished"
    assert list(runs.glob("*/dense-0000008.npz"))


def test_a_full_disk_stops_a_run_which_then_resumes(tmp_path, runs, whole):
    # The first checkpoint fits. The second, which has the optimiser's moments, does not.
    limits = {resource.RLIMIT_FSIZE: (whole / "checkpoint.pt").stat().st_size - 2000}
    done = run(*train_arguments("cartpole"), cwd=tmp_path, limits=limits)
    (folder,) = runs.iterdir()
    require_refusal(done, f"{os.strerror(errno.EFBIG)}.*--resume {folder}")
    assert not partials([folder])
    require_works(run("train", "--resume", folder, cwd=tmp_path))
    require_same_run(folder, whole)


def test_a_run_that_cannot_start_leaves_no_folder(tmp_path, runs, whole):
    require_refusal(run(*TINY, cwd=tmp_path, limits={resource.RLIMIT_FSIZE: 500}), "Cannot write")
    assert not list(runs.iterdir())


def test_a_line_that_did_not_fit_is_taken_back(tmp_path):
    code = """
import pathlib, workbench.runs.lines
lines = workbench.runs.lines.LineWriter(pathlib.Path("lines"))
for text in ("a", "b" * 2000, "c"):
    try:
        lines.append({"text": text})
    except OSError:
        pass
"""
    require_works(run("-c", code, cwd=tmp_path, limits={resource.RLIMIT_FSIZE: 1000}))
    assert (tmp_path / "lines").read_text() == '{"text": "a"}\n{"text": "c"}\n'


def test_a_report_that_does_not_fit_leaves_the_earlier_one(tmp_path, whole):
    (tmp_path / "page.html").write_text("earlier")
    limits = {resource.RLIMIT_FSIZE: 10_000}
    require_refusal(run("report", whole, "--out=page.html", cwd=tmp_path, limits=limits), "page")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_saving_keeps_links_and_permissions_and_writes_to_streams(tmp_path, whole):
    (real := tmp_path / ("é" * 120)).touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    partial_beside(real).touch()
    age(*partials([tmp_path]))
    with saving(link) as file:
        file.write(b"new")
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o600)
    assert (link.is_symlink(), partials([tmp_path])) == (True, [])
    done = run("report", whole, "--json=/dev/stdout", cwd=tmp_path)
    assert '"verdict"' in require_works(done).stdout


def test_only_abandoned_scratch_folders_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = "import os, workbench.core.scratch as s; kept = s.ScratchFolder('a'); os._exit(0)"
    run("-c", code, cwd=tmp_path, env={"TMPDIR": tmp_path})
    (tmp_path / "workbench-runs").mkdir()
    with ScratchFolder("used") as used:
        assert len(list(tmp_path.glob("workbench-*"))) == 3
        age(*tmp_path.glob("workbench-*"))
        ScratchFolder("next").cleanup()
        assert set(map(str, tmp_path.glob("workbench-*"))) == {used, f"{tmp_path}/workbench-runs"}


def test_odd_paths_and_a_narrow_encoding(tmp_path):
    arguments = [*TINY, "--runs", ODD, "--json", f"{ODD}.json"]
    code = f"import sys; sys.stdout.reconfigure(encoding='ascii'); sys.argv[1:] = {arguments}"
    done = require_works(run("-c", f"{code}; import workbench.__main__", cwd=tmp_path))
    assert "\\u6771" in done.stdout
    assert ODD in json.loads((tmp_path / f"{ODD}.json").read_text())["data"]["run"]
    for name in ("~nobody-at-all/run", "x" * 300):
        for command in (["report"], ["train"], ["train", "--resume"], ["train", "--from"]):
            require_refusal(run(*command, name, cwd=tmp_path), name)


@pytest.mark.parametrize("kind", PRESETS.values())
def test_every_number_has_bounds_that_its_refusal_names(kind):
    for name, field in kind.fields().items():
        for value, bound in sizes.just_past(field) if hasattr(field, "bounds") else ():
            with pytest.raises(SettingError) as refused:
                kind.from_values({name: value})
            assert (refused.value.setting, bound in refused.value.problem) == (name, True)


@pytest.mark.parametrize("name", ["settings", "saved report", "nesting", "metrics of a dataset"])
def test_a_limit_on_a_file_from_both_sides(tmp_path, name):
    assert sizes.CASES[f"file {name}"](tmp_path).startswith("works")


def test_a_cap_on_memory_is_heeded_before_it_is_met(tmp_path):
    done = sizes.capped(train_arguments("cartpole", num_envs=200_000), tmp_path)
    require_refusal(done, "num_envs.*the limit on CPU")


def test_memory_that_runs_out_all_the_same_is_one_message(tmp_path):
    code = "import torch, workbench.cli.main as m; m.workbench = lambda **_: torch.ones(10**9)"
    require_refusal(sizes.capped(["-c", f"{code}; m.main()"], tmp_path), "Memory ran out")


def test_copies_of_a_heavy_environment_are_weighed_first(tmp_path):
    (tmp_path / "heavy.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    env = gymnasium.make('CartPole-v1')\n"
        "    env.scenery = b'x' * 5_000_000\n"
        "    return env\n"
    )
    done = sizes.capped(["train", "heavy.py:make", "--set=num_envs=1000"], tmp_path)
    require_refusal(done, "num_envs: 1,000 environments would need")
