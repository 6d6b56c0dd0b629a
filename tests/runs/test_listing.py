"""What the list says of each run, how it is searched and sorted, and renaming and deleting."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.runs.made_up import HOSTILE, make_run, make_watched
from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.runs.editing import contents_to_delete, delete_run, rename_run
from workbench.runs.entry import named_arguments, read_entry, without_paths
from workbench.runs.folder import set_shared, shared_folders
from workbench.runs.follower import RunFollower
from workbench.runs.index import RunIndex
from workbench.runs.record import read_run
from workbench.runs.writer import RunWriter
from workbench.views.common.run_picker import legend_labels
from workbench.views.runs.destinations import comparing, overlaying
from workbench.views.runs.table import ORDERS, in_order, matching, rows_of

STORED = Path(__file__).parents[1] / "stored/format-1"


def rows():
    return rows_of(RunIndex().look().entries, with_paths=False)


@pytest.mark.parametrize("severity", ["note", "warning", "error"])
@pytest.mark.parametrize("state", ["finished", "running", "stopped", "interrupted", "failed"])
def test_the_list_is_green_or_red_just_when_the_report_is(runs, state, severity):
    found = Finding("value.nan", severity, "Found.")
    trained = make_run(runs, 0, found)
    (trained / "status.json").write_text(json.dumps({"state": state}))
    watched = [make_watched(runs, found, state=state, steps=steps) for steps in (0, 9)]
    for run in (trained, *watched):
        entry, tone = read_entry(run), read_run(run).report.summary().tone
        assert (entry.tone, entry.verdict == "pass") == (tone, tone == "pass")
        assert entry.state == ("interrupted" if state == "running" else state)


def test_stored_runs_are_listed_whole(runs):
    shutil.copytree(STORED, runs)
    listed = {row.entry.label: row for row in rows()}
    assert sorted(listed) == ["cartpole", "catch-offline", "rbc-small", "wall-sac", "watched"]
    watched, trained = listed["watched"].entry, listed["cartpole"].entry
    assert (watched.script, watched.verdict, watched.remark) == ("script.py", "fail", "value.nan")
    assert (trained.state, trained.verdict, trained.can_resume) == ("stopped", "inconclusive", True)
    assert trained.last_return == read_run(trained.folder).series["return"].last[1]
    assert trained.settings["learning_rate"] == "0.004"


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 9}', '{"format": 1, "data": 3}'])
def test_a_damaged_run_is_listed_and_never_passes(runs, content):
    damaged = [make_run(runs, 0) / name for name in ("manifest.json", "status.json")]
    for file in (*damaged, make_watched(runs) / "report.json"):
        file.write_text(content)
    (make_watched(runs) / "report.json").unlink()
    (make_run(runs, 0) / "findings.jsonl").write_text(f"{content}\n")
    make_run(runs, 1)
    for order in ORDERS:
        listed = in_order(rows(), order)
        passed = [row.entry.name for row in listed if row.entry.verdict == "pass"]
        assert (len(listed), passed) == (6, ["cartpole-seed1"])


def test_arguments_are_compared_whatever_their_form():
    words = [
        "--",
        "uv",
        "run",
        "a.py",
        "in",
        "--lr",
        "-1e-3",
        "--fast",
        "--n=2",
        "k=v",
        "-m",
        "a=b",
    ]
    assert named_arguments(words, "a.py") == {
        "started by": "uv run",
        "arguments": "in",
        "--lr": "-1e-3",
        "--fast": "",
        "--n": "2",
        "k": "v",
        "-m": "a=b",
    }


def test_searching_and_sorting(runs):
    for seed, clip in ((1, 0.1), (10, 0.1), (9, 0.3)):
        make_run(runs, seed, clip=clip)
    for rate, final in (("0.001", 5), ("3e-4", "nan"), ("0.01", -2)):
        make_watched(runs, arguments=["--lr", rate, "--token", "sesame!"], final=final)

    def found(search, order="settings"):
        return [" ".join(row.settings) for row in in_order(matching(rows(), search), order)]

    assert found("CARTPOLE", "name") == ["seed=1 clip=0.1", "seed=9 clip=0.3", "seed=10 clip=0.1"]
    assert (found("seed=1"), len(found("gamma=0.99")), found("gamma")) == (
        ["seed=1 clip=0.1"],
        3,
        [],
    )
    low, middle, high = (f"--lr={rate} --token=***" for rate in ("3e-4", "0.001", "0.01"))
    assert (found("train.py pass"), found("sesame")) == ([low, middle, high], [])
    assert found("--lr", "-return") == [middle, high, low]
    assert found("--lr", "return") == [high, middle, low]
    assert without_paths(matching(rows(), "--lr")[0].entry).settings == {}


def test_sides_and_overlays_are_refused_with_their_limit(runs):
    made = [make_run(runs, n % 2, clip=0.1 * (1 + n // 2)) for n in range(6)]
    entries = [read_entry(run) for run in made]
    a, b, c, d = (entry.key for entry in entries[:4])
    assert comparing(entries[3::-1]).settings["compare"] == f"{a},{b}/{c},{d}"
    assert comparing(entries[:2]).settings["compare"] == f"{a}/{b}"
    for lead, some, why in ((comparing, 6, "3 sets"), (overlaying, 6, "5"), (comparing, 1, "two")):
        with pytest.raises(InputError, match=why):
            lead(entries[:some])


def test_no_two_runs_read_alike_whatever_they_are_named(runs):
    made = [make_run(runs, 0) for _ in range(6)]
    first = read_entry(made[0]).label
    long = (
        "a name that is much too long for any legend, number {}, and goes on and on and on and on"
    )
    for run, name in zip(made[1:], (first, HOSTILE, HOSTILE, *map(long.format, "12")), strict=True):
        rename_run(run, name)
    followers = []
    for entry in RunIndex().look().entries:
        followers.append(RunFollower(entry.folder))
        followers[-1].label = entry.label
    assert len({run.label for run in followers}) == len(set(legend_labels(followers))) == 6


def test_a_live_run_is_renamed_but_not_deleted(runs):
    index = RunIndex()
    with closing(RunWriter.create(runs, "train", "live", {"seed": 0}, "CPU")) as writer:
        (before,) = index.look().entries
        rename_run(writer.folder, " ../my\n 最好 run ")
        writer.log(1, {"return": 7.0})
        (after,) = index.look().entries
        assert (after.label, after.key, after.last_return) == ("../my 最好 run", before.key, 7)
        assert (after.state, after.verdict) == ("running", "not yet known")
        writer.write_document("status.json", {"state": "finished"})  # Its lock is still held.
        with pytest.raises(InputError, match="still being written"):
            delete_run(writer.folder)
        with pytest.raises(InputError, match="200 characters, not 201"):
            rename_run(writer.folder, "x" * 201)
    rename_run(writer.folder, "")
    assert index.look().entries[0].label == before.label
    assert index.look() is index.look()


def test_deleting_takes_the_run_and_nothing_else(runs, tmp_path):
    run, other = make_run(runs, 0), make_run(tmp_path / "other", 0)
    (run / "data").symlink_to(other)
    (runs / "link").symlink_to(other)
    (runs / "site").mkdir()
    (runs / "site/manifest.json").write_text('{"name": "A web page"}')
    set_shared(runs, run, True)
    assert (contents_to_delete(run).files, contents_to_delete(runs / "link")) == (6, None)
    (run / "manifest.json").write_text("damaged")
    delete_run(run)
    delete_run(runs / "link")
    for folder, why in (
        (runs / "site", "may not be a run"),
        (run, "no longer"),
        (runs, "no longer"),
    ):
        with pytest.raises(InputError, match=why):
            delete_run(folder)
    assert sorted(each.name for each in runs.iterdir()) == [".shared.json", "site"]
    assert (read_entry(other).verdict, shared_folders(runs)) == ("pass", set())


def test_a_row_gives_arguments_before_the_versions_that_differ(tmp_path):
    entry = read_entry(make_watched(tmp_path))
    entries = [
        replace(entry, settings=settings, conditions={"torch version": version})
        for settings, version in (({}, "2.4"), ({"--lr": "1"}, "2.5"))
    ]
    assert rows_of(entries, with_paths=False)[1].settings == ["--lr=1", "torch version=2.5"]
