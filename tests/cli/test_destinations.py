"""--json, --html, --out and --csv replace an earlier output of ours, and no other file."""

import json
import shutil
from pathlib import Path

import pytest

import workbench
from tests import forked

STORED = Path(__file__).parents[1] / "stored/format-1"
LOG = '[{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.4}]'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.json").write_text(LOG)
    (tmp_path / "b.json").write_text(LOG)
    (tmp_path / "notes.html").write_text("<!DOCTYPE html>\n<html><body>mine</body></html>")
    (tmp_path / "mine.csv").write_text("series,step,value\nloss,1,0.5\n")
    (tmp_path / "link.json").symlink_to("b.json")
    shutil.copytree(next(STORED.rglob("manifest.json")).parent, tmp_path / "run")
    assert forked.run("inspect", "a.json", "--json", "old.json", cwd=tmp_path).returncode == 0
    shutil.copy(tmp_path / "old.json", tmp_path / "run/report.json")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect a.json --json a.json", "this command's input"),
        ("inspect --json b.json a.json", "no JSON report"),
        ("inspect a.json --json link.json", "no JSON report"),
        ("inspect a.json --html notes.html", "no HTML report"),
        ("inspect a.json --html old.json", "no HTML report"),
        ("inspect a.json --json new --html ./new", "both name"),
        ("inspect a.json --json run/report.json", "a part of that run"),
        ("inspect a.json --json run/manifest.json", "no JSON report"),
        ("audit cumulative --json b.json", "no JSON report"),
        ("report old.json --json old.json", "this command's input"),
        ("report run --out notes.html", "no HTML report"),
        ("report run --csv mine.csv", "no table of curves"),
        ("compare old.json ol?.json --json ./old.json", "this command's input"),
    ],
)
def test_another_file_is_refused_before_any_work(folder, line, cause):
    before = contents(folder)
    done = forked.run(*line.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert contents(folder) == before


def test_an_earlier_output_or_an_empty_file_is_replaced(folder):
    (folder / "empty").touch()
    for _ in range(2):
        line = "report run --out empty --csv curves.csv --json old.json"
        assert forked.run(*line.split(), cwd=folder).returncode == 0
    assert (folder / "empty").read_text().startswith("<!DOCTYPE html>")
    assert forked.run("inspect", "b.json", "--json", "old.json", cwd=folder).returncode == 0
    assert json.loads((folder / "old.json").read_text())["target"] == "b.json"


def test_a_file_that_the_watched_script_makes_meanwhile_is_kept(tmp_path):
    (tmp_path / "t.py").write_text("open('results.json', 'w').write('[1]')")
    done = forked.run("watch", "--json", "results.json", "t.py", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "results.json").read_text()) == (2, "[1]")
    assert "Verdict:" in done.stderr


def test_an_inconclusive_verdict_exits_3_with_its_reason_first(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n")
    done = forked.run("inspect", "log.csv", "--json", "r.json", cwd=tmp_path)
    reason = json.loads((tmp_path / "r.json").read_text())["reason"]
    assert done.returncode == 3
    assert done.stdout.index(f"Inconclusive: {reason}") < done.stdout.index("note file.no-data")
    assert forked.run("report", "r.json", "--json", "-", cwd=tmp_path).returncode == 3
    with pytest.raises(AssertionError, match=f"inconclusive\n{reason}"):
        workbench.inspect(tmp_path / "log.csv").raise_for_errors()
