"""Reports, exports and comparisons, from runs and saved reports."""

import csv
import json
import math
import shlex
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs.made_up import HOSTILE, make_run
from workbench.auditing.settings import AuditSettings
from workbench.cli.main import workbench
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.learn.presets import PRESETS
from workbench.runs.comparison import Comparison
from workbench.runs.record import read_run
from workbench.runs.writer import RunWriter
from workbench.views.export import buttons
from workbench.watching.folders import new_run
from workbench.watching.options import Options


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        options = {"standalone_mode": False, "catch_exceptions": False}
        return CliRunner().invoke(workbench, list(map(str, arguments)), **options).return_value

    return invoke


def test_a_run_is_exported_whole(run, runs, tmp_path):
    folder = make_run(runs, 3, Finding("value.nan", "error", HOSTILE), clip=0.5)
    for _ in range(2):
        files = "--out", "run.html", "--csv", "run.csv", "--tensorboard", "tb"
        assert run("report", folder.name, *files) == 1
    page = (tmp_path / "run.html").read_text()
    assert "workbench train cartpole --seed 3 --set clip=0.5" in page
    assert "value.nan" in page
    assert "<img src=x" not in page
    rows = list(csv.reader((tmp_path / "run.csv").read_text("utf-8-sig").splitlines()))
    assert [row[2] for row in rows if row[0] == f"'{HOSTILE}"] == ["0.5", "'-inf", "nan"]
    events = EventAccumulator(str(tmp_path / "tb" / folder.name)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("return")] == [(0, 3), (1, 13), (2, 23)]
    assert math.isnan(events.Scalars(HOSTILE)[2].value)


@pytest.mark.parametrize(
    ("preset", "metric", "words"),
    [
        ("pendulum-sac", "policy_loss", "It mostly mirrors Q"),
        ("catch-offline", "td_loss", "TD loss"),
        ("catch-offline", "sequential_dr", "Sequential DR"),
        ("tag-grid", "runner/entropy", "Entropy, runner"),
        ("rbc-small", "corporate_tax", "The share of profit"),
    ],
)
def test_a_report_explains_curves_as_its_preset_does(run, runs, tmp_path, preset, metric, words):
    writer = RunWriter.create(runs, "train", preset, PRESETS[preset]().stored(), "CPU")
    writer.log(1, {metric: 1.0})
    writer.close()
    run("report", writer.folder, "--out", "run.html")
    run("compare", writer.folder, writer.folder, "--html", "both.html")
    for name in ("run.html", "both.html"):
        assert words in (tmp_path / name).read_text("utf-8")


def test_seeds_are_compared_with_a_band(run, runs, tmp_path):
    old, new = Finding("train.unsolved", "warning", "Low."), Finding("value.nan", "error", "NaN.")
    folders = [make_run(runs, seed, old) for seed in (0, 4)]
    folders += [make_run(runs, seed, *[new][:seed], clip=0.5) for seed in (0, 1)]
    assert run("compare", *folders, "--json", "c.json", "--html", "c.html") == 1
    data = json.loads((tmp_path / "c.json").read_text())["data"]
    assert [[f["message"] for f in data[key]] for key in ("came", "went", "stayed")] == [
        ["In 1 of 2 runs: NaN."],
        ["In 2 of 2 runs: Low."],
        [],
    ]
    assert data["settings"].keys() == {"clip", "seed"}
    band = {"step": 2, "mean": 22, "lowest": 20, "highest": 24, "runs": 2, "nonfinite": 0}
    assert data["curves"][HOSTILE]["after"]["nonfinite"] == 4
    assert data["curves"]["return"]["before"] == band
    assert '"name": "Patch"' in (tmp_path / "c.html").read_text().partition('id="plots"')[2]
    assert run("compare", "*seed1", "*seed4") == 0


def test_a_finding_has_not_gone_from_a_run_that_has_not_ended(runs):
    before = make_run(runs, 0, Finding("train.unsolved", "warning", "Low."))
    (after := make_run(runs, 1)).joinpath("status.json").write_text('{"state": "running"}')
    comparison = Comparison([read_run(before)], [read_run(after)])
    assert (comparison.went, len(comparison.unchecked)) == ([], 1)


def test_a_check_that_did_not_run_has_not_gone(run, tmp_path):
    findings = [Finding(code, "error", "") for code in ("sampler.bias", "sampler.log-prob")]
    before = Report("audit", "a", "cpu", findings, data={"settings": {"dtype": "float16"}})
    after = Report("audit", "a", "cpu", not_checked={"sampler.log-prob": "none returned"})
    for name, report in (("a.json", before), ("b.json", after)):
        (tmp_path / name).write_text(json.dumps(report.to_dict()))
    assert run("compare", "a.json", "b.json", "--json", "c.json") == 0
    data = json.loads((tmp_path / "c.json").read_text())["data"]
    assert [data[key][0]["code"] for key in ("went", "unchecked")] == [f.code for f in findings]
    assert data["settings"] == {"dtype": {"before": "float16", "after": "(none)"}}
    run("report", "a.json")
    with pytest.raises(InputError, match="exists already"):
        run("report", "a.json")
    with pytest.raises(InputError, match="Only a run"):
        run("report", "a.json", "--csv", "a.csv")
    (tmp_path / "a.json").write_text('{"findings": 3}')
    with pytest.raises(InputError, match="not a report"):
        run("compare", "a.json", "b.json")


def test_the_command_in_a_report_gives_its_settings_again():
    values = {"own": "my file.cu:k", "define": "A=1 'B=2 3'", "logits": True, "low": -2, "seed": 4}
    settings = AuditSettings.from_values(values)
    _, name, *words = shlex.split(settings.command_line())
    given = workbench.get_command(None, name).make_context(name, words).params
    flags = {key: value for key, value in given.items() if value and key != "target"}
    assert AuditSettings.of_subject(given["target"], flags).values() == settings.values()


def test_a_notebook_shows_cards_and_keeps_text_as_text():
    shown = Report(
        "audit", HOSTILE, "cpu", [Finding("sampler.bias", "error", HOSTILE)]
    )._repr_html_()
    assert 'class="card fail"' in shown
    assert "<img" not in shown
    assert "script>" not in shown


@pytest.mark.parametrize("trusted", [True, False])
def test_a_guests_download_has_nothing_of_the_hosts_script(runs, monkeypatch, trusted):
    writer = new_run(runs, "train.py", Options(arguments=["train.py", "--key=SECRET"]))
    context = {"context": {"first": 1, "lines": ["SECRET"]}, "source": "SECRET"}
    writer.write_findings([Finding("script.error", "error", "It failed.", evidence=context)])
    writer.close()
    monkeypatch.setattr(buttons, "may_run_code", lambda: trusted)
    view = SimpleNamespace(record=lambda: read_run(writer.folder))
    page = buttons.Downloads(lambda: None).html_report("Training", view, None, "").html().decode()
    assert ("It failed." in page, "SECRET" in page) == (True, trusted)
