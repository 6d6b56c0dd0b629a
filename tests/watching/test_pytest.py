"""The marker and the fixture `workbench_watch`, in a real pytest."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import forked

TESTS = """
import unittest, pytest, torch

watched = pytest.mark.workbench_watch

def train(crossed=False, spoiled=False, accepted=False):
    torch.manual_seed(0)
    critic = torch.nn.Linear(4, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.01)
    for step in range(14):
        values, returns = critic(torch.randn(8, 4)), torch.randn(8)
        if accepted:
            loss = (values - returns).pow(2).mean()  # workbench: ignore[shape.broadcast]
        else:
            loss = ((values if crossed else values[:, 0]) - returns).pow(2).mean()
        optimiser.zero_grad()
        (loss * torch.tensor(1.0 - 2 * (spoiled and step == 3)).sqrt()).backward()
        optimiser.step()

@watched
def test_healthy(): train()
@watched
def test_crossed(): train(crossed=True)
def test_unmarked(): train(crossed=True)
@watched(ignore=["shape.broadcast"])
def test_ignored(): train(crossed=True)
@watched
def test_accepted(): train(accepted=True)
@watched
def test_stopped(): train(spoiled=True)
@watched
def test_idle(): pass
@watched
def test_skipped(): pytest.skip("not today")
@watched
def test_own_failure():
    train(crossed=True)
    assert 1 == 2
@watched(keep_gong=True)
def test_misspelt(): train()
@watched(ignore=["shape.brodcast"])
def test_unknown_code(): train()
@watched(runs="kept")
def test_kept(): train()
def test_late(request): request.getfixturevalue("workbench_watch")

@pytest.fixture
def report(workbench_watch):
    yield workbench_watch
    assert (workbench_watch.verdict, workbench_watch.data["steps"]) == ("fail", 14)
def test_fixture(report):
    train(crossed=True)
    assert [found.code for found in report.findings] == ["shape.broadcast"]

@watched
def test_warned():
    weight = torch.ones(1, requires_grad=True)
    optimiser = torch.optim.SGD([weight], 0.01)
    for step in range(14):
        optimiser.zero_grad()
        loss = (weight * torch.tensor(1.0 - 2 * (step == 3)).sqrt()).sum()
        loss.backward()
        if loss.isfinite():
            optimiser.step()

@watched
class TestOldStyle(unittest.TestCase):
    def test_method(self): train(crossed=True)
"""
CROSSED = "error shape.broadcast: "
OUTCOMES = {
    **dict.fromkeys(["healthy", "unmarked", "ignored", "accepted", "kept", "warned"], ""),
    **dict.fromkeys(["crossed", "fixture", "method"], CROSSED),
    "stopped": "error value.nan: ",
    "idle": "inconclusive. No backward pass or optimiser step was seen",
    "skipped": "not today",
    "own_failure": "assert 1 == 2",
    "misspelt": "Did you mean 'keep_going'?",
    "unknown_code": "Did you mean 'shape.broadcast'?",
    "late": "Make workbench_watch one of its arguments",
}
OPTIONS = ["-p", "workbench.pytest_plugin", "--strict-markers", "--junitxml=out.xml"]
OPTIONS += ["--basetemp=temporary"]
VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "WORKBENCH_RUNS": None}
VARIABLES |= dict.fromkeys(["PYTEST_XDIST_WORKER", "PYTEST_CURRENT_TEST"])


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/test_it.py").write_text(TESTS)
    return tmp_path / "project"


def run_pytest(folder, *more):
    options = [*OPTIONS, *more]
    return forked.run("-c", f"import pytest; pytest.main({options})", cwd=folder, env=VARIABLES)


def check_outcomes(folder, names):
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    said = {c.get("name")[5:]: "".join(each.get("message") for each in c) for c in cases}
    assert said.keys() == set(names)
    for name in names:
        assert OUTCOMES[name] in said[name], name
        assert bool(OUTCOMES[name]) == bool(said[name]), said[name]


def test_a_test_passes_only_if_its_training_does(project):
    done = run_pytest(project)
    check_outcomes(project, OUTCOMES)
    assert "1 skipped" in done.stdout
    assert "  >   15 |     loss = ((values if crossed" in done.stdout
    assert "WatchWarning: warning value.nan" in done.stdout.partition("warnings summary")[2]
    assert CROSSED in done.stdout.partition("Captured workbench call")[2]
    assert len(list(project.glob("kept/*/report.json"))) == 1
    assert not (project / "workbench-runs").exists()
    assert list(project.glob("temporary/workbench-runs/*-test_healthy"))


def test_xdist_brings_back_failures_and_warnings(project):
    done = run_pytest(project, "-p", "xdist", "-n", "1", "-k", "crossed or warned")
    check_outcomes(project, ["crossed", "warned"])
    assert "WatchWarning: warning value.nan" in done.stdout


def test_inside_a_watched_command_each_test_is_judged_alone_and_the_command_hears_all(project):
    names = ["healthy", "crossed", "unmarked", "stopped", "idle", "kept"]
    command = [sys.executable, "-m", "pytest", *OPTIONS, "-k", " or ".join(names)]
    done = forked.run("watch", "--json", "r.json", "--", *command, cwd=project, env=VARIABLES)
    check_outcomes(project, names)
    report = json.loads((project / "r.json").read_text())
    assert (done.returncode, report["data"]["steps"]) == (1, 4 * 14 + 3)
    assert {"shape.broadcast", "value.nan"} <= {found["code"] for found in report["findings"]}


def test_other_peoples_tests_import_nothing_for_it(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n"
        "    ours = {name for name in sys.modules if name.startswith('workbench')}\n"
        "    assert ours == {'workbench', 'workbench.pytest_plugin'}\n"
        "    assert not {'torch', 'numpy'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-m", "pytest", *OPTIONS]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
