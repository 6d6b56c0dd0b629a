"""The user's list of runs folders, and the keys by which links name runs."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench
from tests.runs.made_up import make_run
from workbench.core.errors import InputError
from workbench.reporting.run_keys import folder_digest, run_key, split_key
from workbench.runs.index import RunIndex, find_by_key
from workbench.runs.places import forget_folder, note_folder, noted_folders, notes_folder
from workbench.runs.writer import RunWriter
from workbench.views.runs.folders import follow_folder


def test_writers_at_the_same_moment_lose_no_folder(tmp_path):
    roots = [tmp_path / f"project {number}\n" for number in range(16)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda root: make_run(root, 0), roots * 2))
    assert noted_folders() == sorted(roots)
    assert len({entry.label for entry in RunIndex().look().entries}) == 32


def test_a_home_that_cannot_be_written_fails_no_run(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for variable in ("WORKBENCH_STATE", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    assert notes_folder() == tmp_path / "home/.local/state/workbench/runs-folders"
    assert make_run(tmp_path / "elsewhere", 0).is_dir()
    assert noted_folders() == []
    with pytest.raises(InputError, match="Cannot write to"):
        follow_folder(str(tmp_path / "elsewhere"))


def test_folders_that_have_gone_are_unreadable_or_are_linked(tmp_path, runs, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    gone, brief, file, moved = (tmp_path / name for name in ("gone", "tmp/runs", "file", "moved"))
    for root in (gone, brief, file, moved):
        run = make_run(root, 0)
    for root in (gone, brief, file):
        shutil.rmtree(root)
    file.touch()
    moved.symlink_to(real := moved.rename(tmp_path / "real"))
    note_folder(real)
    runs.mkdir()
    (runs / "latest").symlink_to(real / run.name)
    (notes_folder() / "damaged.path").write_bytes(b"/\0")
    listing = RunIndex().look()
    assert [entry.folder for entry in listing.entries] == [real / run.name]
    assert listing.folders == {
        runs: "",
        real: "",
        gone: "It is not there at present.",
        file: "It cannot be read: Not a directory.",
    }
    forget_folder(real)
    assert noted_folders() == [file, gone]


def test_a_resumed_run_of_the_last_release_makes_its_folder_known(tmp_path):
    run = make_run(tmp_path / "old", 0)
    forget_folder(run.parent)
    writer = RunWriter(run)
    writer.note_resume(3, {"seed": 0}, "CPU")
    writer.close()
    assert noted_folders() == [run.parent]


def test_a_folder_is_added_by_its_project_or_one_of_its_runs(tmp_path):
    run = make_run(root := tmp_path / "project/workbench-runs", 0)
    for typed in (root, root.parent, run, f'"{root}/" '):
        forget_folder(root)
        assert (follow_folder(str(typed)), noted_folders()) == (root, [root])
    for typed, cause in ((" ", "Type the"), (tmp_path, "no runs in"), (run / "x", "No such")):
        with pytest.raises(InputError, match=cause):
            follow_folder(str(typed))


def test_a_printed_link_names_that_very_run_among_namesakes(tmp_path, runs):
    with workbench.watch(runs=tmp_path / "mine") as report:
        pass
    (run,) = (tmp_path / "mine").iterdir()
    (key,) = parse_qs(urlsplit(report.summary().page.link).query)["run"]
    assert find_by_key(run.name).folder == run  # As the last release's links have it.
    twin = shutil.copytree(run, runs / run.name)
    assert (find_by_key(key).folder, find_by_key(run.name).folder) == (run, twin)
    shutil.rmtree(run)
    for other in (key, f"../runs/{run.name}", str(twin), "", "\0", "x" * 9000):
        assert find_by_key(other) is None


@given(st.binary(min_size=1).filter(lambda name: not ({0, 47} & set(name) or name[:1] == b".")))
def test_any_folder_name_comes_back_from_its_key(name):
    folder = notes_folder() / os.fsdecode(name)
    assert split_key(key := run_key(folder)) == (folder.name, folder_digest(folder.parent))
    assert not set(key) & set(",/ ")
