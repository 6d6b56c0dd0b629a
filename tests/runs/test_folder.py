import json
import math
import os

import pytest

from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.runs.folder import MANIFEST, METRICS, REPORT, STATUS, WRITER, find_run, list_runs
from workbench.runs.follower import RunFollower
from workbench.runs.writer import RunWriter


def create(root):
    return RunWriter.create(root, "train", "demo", {"seed": 1}, "CPU (test)")


def test_a_follower_sees_each_line_once_it_is_whole(runs):
    writer = create(runs)
    follower = RunFollower(writer.folder)
    writer.log(1, {"loss": 0.5})
    writer.log(2, {"loss": math.nan})
    with (writer.folder / METRICS).open("a") as file:
        file.write('{"step": 3, "lo')
        file.flush()
        assert follower.poll()
        assert (follower.series["loss"].count, follower.series["loss"].nonfinite) == (2, 1)
        assert not follower.poll()
        file.write('ss": 2}\nnot json\n{"loss": 9}\n{"step": 4, "loss": [], "note": "text"}\n')
    follower.poll()
    assert follower.series["loss"].points() == [(1, 0.5), (3, 2)]
    assert (follower.damaged_lines, list(follower.series)) == (2, ["loss"])


def test_a_new_writer_mends_a_torn_line_and_repeats_no_step(runs):
    first = create(runs)
    first.log(1, {"loss": math.inf})
    first.log(2, {"loss": 2})
    with pytest.raises(InputError, match="Another process is still writing"):
        RunWriter(first.folder)
    first.close()
    with (first.folder / METRICS).open("a") as file:
        file.write('{"step": 3, "lo')
    second = RunWriter(first.folder)
    for step in (2, 3):
        second.log(step, {"loss": 7})
    records = [json.loads(line) for line in (first.folder / METRICS).read_text().splitlines()]
    assert [(r["step"], r["loss"]) for r in records] == [(1, "inf"), (2, 2), (3, 7)]


def test_runs_started_together_get_folders_of_their_own(runs):
    folders = [create(runs).folder for _ in range(3)]
    (runs / "stray.txt").touch()
    assert len(set(folders)) == 3
    assert set(list_runs(runs)) == set(folders)
    for name in (folders[0], folders[0].name, folders[0] / MANIFEST):
        assert find_run(name, runs) == folders[0]
    with pytest.raises(InputError, match=r"not a run folder.* Did you mean"):
        find_run(folders[0].name[:-1], runs)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2, "settings": {}}', "Upgrade")],
)
def test_a_manifest_that_cannot_be_read_says_why(runs, content, message):
    folder = create(runs).folder
    (folder / MANIFEST).write_text(content)
    with pytest.raises(InputError, match=message):
        RunFollower(folder)


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write to .*file/runs"):
        create(tmp_path / "file" / "runs")


def test_a_run_without_a_writer_is_not_running(runs):
    writer = create(runs)
    writer.write_document(STATUS, {"state": "running"})
    writer.write_document(REPORT, {"data": {"state": "running"}})
    follower = RunFollower(writer.folder)
    assert follower.status["state"] == "running"
    writer.close()
    assert follower.status["state"] == follower.document(REPORT)["data"]["state"] == "interrupted"


def test_another_machines_run_is_running_until_it_has_long_been_silent(runs):
    writer = create(runs)
    writer.write_document(STATUS, {"state": "running"})
    writer.write_file(WRITER, b"another")
    writer.close()
    assert RunFollower(writer.folder).status["state"] == "running"
    for name in (STATUS, METRICS):
        os.utime(writer.folder / name, (0, 0))
    assert RunFollower(writer.folder).status["state"] == "interrupted"


def test_a_follower_drops_findings_that_no_longer_hold(runs):
    writer = create(runs)
    follower = RunFollower(writer.folder)
    for codes in (["rank.lost"], [], ["value.nan", "env.mask"]):
        writer.write_findings([Finding(code, "error", "") for code in codes])
        follower.poll()
        assert [found["code"] for found in follower.findings] == codes
