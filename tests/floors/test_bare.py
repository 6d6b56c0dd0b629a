"""`workbench watch -- python`, where that Python has only the oldest torch, NumPy and Gymnasium."""

import json
import linecache
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.build_floors import BARE
from tests.floors.environments import ROOT, python_of, variables

SCRIPT = Path(__file__).with_name("old_ppo.py")


@pytest.fixture
def watch(tmp_path):
    """Runs the bare Python under watch. Gives the report and what was printed."""

    def run(*arguments):
        report = tmp_path / "report.json"
        command = [sys.executable, "-m", "workbench", "watch", "--json", report, "--"]
        command += [python_of(BARE), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables())
        assert report.exists(), done.stderr
        return json.loads(report.read_text()), done

    return run


def installed():
    files = (
        path for path in BARE.glob("lib/python*/site-packages/*") if path.name != "__pycache__"
    )
    return {path: path.is_file() and path.stat().st_mtime_ns for path in files}


def blames(report):
    """The code of each error and warning, by the comment on its line."""
    found = [each for each in report["findings"] if each["severity"] != "note"]
    lines = (linecache.getline(f["where"]["file"], f["where"]["line"]) for f in found)
    return {
        line.rpartition("# ")[2].strip(): finding["code"]
        for line, finding in zip(lines, found, strict=True)
    }


def test_a_healthy_script_is_understood_and_nothing_about_it_changes(watch):
    command, before = [python_of(BARE), SCRIPT], installed()
    alone = subprocess.run(command, capture_output=True, text=True, env=variables(), check=True)
    report, done = watch(SCRIPT)
    assert (report["verdict"], report["findings"]) == ("pass", [])
    wanted = {"shape.broadcast", "policy.direction", "ppo.ratio", "rollout.boundary"}
    assert wanted | {"data.misaligned", "optimizer.loop", "acting.draws"} <= set(report["checked"])
    target = report["data"]["learning"]["target"]
    assert (target["gamma"], target["gae_lambda"]) == pytest.approx((0.97, 0.9), abs=1e-3)
    assert "Warning" not in done.stderr

    plain, watched = (json.loads(run.stdout.partition("\n")[0]) for run in (alone, done))
    assert (watched["weights"], watched["path"]) == (plain["weights"], plain["path"])
    assert plain["modules"].items() <= watched["modules"].items()
    added = {
        name: watched["modules"][name] for name in watched["modules"].keys() - plain["modules"]
    }
    assert {name for name, file in added.items() if "site-packages" in str(file)} <= {"workbench"}
    assert installed() == before


def test_a_script_is_profiled_there_too(tmp_path):
    script = [python_of(BARE), ROOT / "benchmarks/watch/batched_ppo.py", "6"]
    ours = [sys.executable, "-m", "workbench", "profile", "--json", tmp_path / "out.json", "--"]
    alone, profiled = (
        subprocess.run(command, capture_output=True, cwd=ROOT, env=variables(), check=True).stdout
        for command in (script, ours + script)
    )
    data = json.loads((tmp_path / "out.json").read_text())["data"]
    assert (profiled, data["env_steps"], data["trace"]) == (alone, 192, "trace.json")
    assert min(data["phases"][name] for name in ("environment", "policy", "update")) > 0


def test_faults_of_several_families_get_their_lines(watch):
    report, _ = watch(SCRIPT, "broadcast", "detach", "clip", "nan")
    assert blames(report) == {
        "broadcast": "shape.broadcast",
        "detach": "policy.detached",
        "clip": "optimizer.loop",
        "nan": "value.nan",
    }


def test_a_wrong_mask_is_found_under_the_old_vector_convention(watch):
    assert blames(watch(SCRIPT, "mask")[0]) == {"mask": "rollout.boundary"}


WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
import torch
critic = torch.nn.Linear(3, 1)
(critic(torch.randn(8, 3)) - torch.randn(8)).pow(2).mean().backward()  # blame
print("trained")
"""


def test_gymnasium_is_not_needed(watch, tmp_path):
    (script := tmp_path / "train.py").write_text(WITHOUT)
    assert blames(watch(script, "gymnasium")[0]) == {"blame": "shape.broadcast"}


def test_without_numpy_the_script_runs_and_the_report_says_what_is_missing(watch, tmp_path):
    (script := tmp_path / "train.py").write_text(WITHOUT)
    report, done = watch(script, "numpy")
    assert "trained" in done.stdout
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert "NumPy" in report["reason"]
