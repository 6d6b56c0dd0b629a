"""What a released version stored, every later one opens. Mend the reader, never the samples."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import workbench
from benchmarks.strain.common import SMALL, require_refusal, require_works
from tests.forked import run
from tests.learn.support import curves, finish
from tests.stored.make import observations
from workbench.learn.job import TrainingJob, resumed_settings
from workbench.runs.folder import list_runs
from workbench.runs.follower import RunFollower
from workbench.runs.record import open_record
from workbench.views.export.commands import html_report_of
from workbench.views.export.html_report import command_of

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def answers(stored):
    return json.loads((stored / "answers.json").read_text())


def resume(folder, **changes):
    return finish(TrainingJob(resumed_settings(folder, changes), folder))


def edit(path, change):
    document = torch.load(path) if path.suffix == ".pt" else json.loads(path.read_text())
    change(document)
    torch.save(document, path) if path.suffix == ".pt" else path.write_text(json.dumps(document))


def test_the_runs_are_listed_followed_reported_and_inspected(stored):
    assert {folder.name for folder in list_runs(stored)} == {*SMALL, "watched"}
    for folder in list_runs(stored):
        follower = RunFollower(folder)
        assert follower.poll()
        assert (follower.status["state"], follower.damaged_lines) == ("stopped", 0)
        record = open_record(folder.name, stored)
        assert command_of(record).startswith(("workbench train", "workbench watch"))
        assert record.report.data["run"] == str(folder)
        assert command_of(record).split()[2].encode() in html_report_of(record).html()
        assert workbench.inspect(folder).data


@pytest.mark.parametrize("preset", SMALL)
def test_a_run_gives_its_policy_and_resumes(stored, answers, preset):
    folder, answer = stored / preset, answers[preset]
    outputs = workbench.load_policy(folder)(observations(answer["width"]))
    torch.testing.assert_close(outputs, torch.tensor(answer["outputs"]), atol=1e-4, rtol=1e-4)
    before = curves(folder)
    report, after = resume(folder), curves(folder)
    assert (report.data["state"], report.verdict) == ("finished", "pass")
    assert "train.restarted" not in [finding.code for finding in report.findings]
    assert RunFollower(folder).manifest["resumes"][-1]["step"] == before[-1]["step"]
    assert after[: len(before)] == before
    assert after[-1]["step"] == report.data["total_steps"] > before[-1]["step"]


def test_a_new_run_starts_from_stored_networks(stored):
    (networks,) = stored.glob("rbc-small/networks-*.pt")
    for start in (stored / "cartpole", networks):
        require_works(run("train", "--from", start, "--set=total_steps=1", cwd=stored))


def test_a_watched_run_keeps_its_fault(stored):
    record = open_record(stored / "watched/report.json", stored)
    fault = record.report.findings[0]
    assert (fault.code, fault.where.file, fault.where.line) == ("value.nan", "script.py", 6)
    assert record.series["score"].count == 3
    assert record.health["layers"]
    for name in ("batch.pt", "weights.pt"):
        assert workbench.inspect(stored / "watched" / name).data


def test_reports_and_runs_are_compared(stored):
    for name, code in (("audit.json", "stream.duplicate"), ("watched", "value.nan")):
        done = run("compare", name, name, "--html=page.html", cwd=stored)
        assert f"stayed: error {code}" in require_works(done).stdout
    assert "preset" in require_works(run("compare", "cartpole", "wall-sac", cwd=stored)).stdout


def test_a_dataset_and_an_agent_load(stored, answers):
    dataset = workbench.load_dataset(stored / "dataset.npz")
    assert {"rows": len(dataset), "rewards": dataset.rewards.tolist()} == answers["dataset"]
    agent = workbench.SAC.load(stored / "agent.pt", device="cpu")
    expected = torch.tensor(answers["agent"])
    torch.testing.assert_close(agent.predict(observations(3)), expected, atol=1e-4, rtol=1e-4)
    agent.train()
    assert agent.updates == 2


def test_nothing_names_a_class_of_ours_or_a_machine(stored):
    for path in filter(Path.is_file, stored.rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".pt":
            if find := getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None):
                assert find(path) == []
            else:  # Before torch 2.6
                torch.load(path, weights_only=True)
            archive = zipfile.ZipFile(io.BytesIO(content))
            content = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".pkl"))
        assert not any(word in content for word in (b'"/', b"/tmp/", b"site-packages", b"CPU (")), (
            path
        )


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("cartpole/manifest.json", ["report", "cartpole"]),
        ("cartpole/checkpoint.pt", ["train", "--resume", "cartpole"]),
        ("watched/report.json", ["report", "watched"]),
        ("audit.json", ["report", "audit.json"]),
    ],
)
def test_a_later_format_is_refused_whatever_it_holds(stored, name, command):
    edit(stored / name, lambda document: (document.clear(), document.update(format=99)))
    require_refusal(run(*command, cwd=stored), "has format 99.*Upgrade")


def test_keys_that_a_later_version_adds_are_passed_over(stored):
    def add(report):
        for part in (report, report["findings"][0], report["findings"][0]["where"]):
            part["novel"] = 1

    edit(stored / "audit.json", add)
    assert open_record(stored / "audit.json", stored).report.verdict == "fail"


def test_a_setting_that_the_run_lacks_has_its_default(stored):
    for name in ("manifest.json", "checkpoint.pt"):
        edit(stored / "cartpole" / name, lambda document: document["settings"].pop("value_clip"))
    assert resume(stored / "cartpole").data["state"] == "finished"


def test_an_unknown_setting_stops_only_the_training(stored):
    for name in ("manifest.json", "checkpoint.pt"):
        edit(stored / "cartpole" / name, lambda document: document["settings"].update(novel=1))
    assert open_record("cartpole", stored).settings["novel"] == 1
    assert workbench.load_policy(stored / "cartpole")(observations(4)).shape == (2, 2)
    for flag in ("--resume", "--from"):
        require_refusal(run("train", flag, "cartpole", cwd=stored), "novel.*upgrade")
