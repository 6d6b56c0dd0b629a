"""Each click saves one current file, whose numbers are those of their source, with their names."""

import base64
import csv
import io
import json
import math
import re
import zipfile
from contextlib import closing

import numpy as np
import pytest
from bokeh.document import Document
from hypothesis import given
from hypothesis import strategies as st
from panel.io.state import set_curdoc

from tests.runs.made_up import HOSTILE, make_run
from tests.support import wait_until
from workbench.core.findings import Finding, Report, Where
from workbench.core.job import start_job
from workbench.engine.pool import Engine
from workbench.inspecting.settings import BrowseSettings
from workbench.learn.presets import PRESETS
from workbench.reporting.html import table
from workbench.runs.comparison import Comparison
from workbench.runs.record import read_run
from workbench.runs.writer import RunWriter
from workbench.views.debug.slices import SlicePlots
from workbench.views.export import csv_file
from workbench.views.export.buttons import Downloads
from workbench.views.export.commands import html_report_of, html_report_of_comparison
from workbench.views.export.html_report import HtmlReport
from workbench.views.export.reading_off import tables_in
from workbench.views.runs.view import PAGE_ROWS, RunsView
from workbench.views.training.view import TrainingView
from workbench.watching.folders import new_run
from workbench.watching.options import Options

CSV, HTML = "Plot data as CSV", "HTML report"
LOSSES = [math.sin(step) for step in range(3000)]


def parsed(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def points(rows, **wanted):
    return [(float(r["x"]), float(r["value"])) for r in rows if wanted.items() <= r.items()]


def linked_rows(page):
    """The CSV file that an HTML report holds."""
    kind, packed = re.search(rb'href="data:(\S+);base64,(.*?)"', page).groups()
    content = base64.b64decode(packed)
    is_zip = kind.endswith(b"zip")
    return parsed(zipfile.ZipFile(io.BytesIO(content)).read("plots.csv") if is_zip else content)


def write_run(root, preset, name, metrics, **documents):
    writer = RunWriter.create(root, "train", name, PRESETS[preset]().stored(), "CPU (made up)")
    writer.add_points([{"step": step, **each} for step, each in enumerate(metrics)])
    for file, document in ({"status": {"state": "finished"}} | documents).items():
        writer.write_document(f"{file}.json", document)
    writer.close()
    return writer.folder


def write_log(path, series=2):
    names = ["loss", *(f"extra{n}" for n in range(1, series))]
    lines = [f"{step},{loss!r}" + f",{step}" * (series - 1) for step, loss in enumerate(LOSSES)]
    path.write_text("\n".join([",".join(["step", *names]), *lines]) + "\n")
    return path


@pytest.mark.browser
def test_each_click_saves_one_current_and_whole_file(start_server, visit, tmp_path):
    server = start_server()
    tab, saved, clicks = visit(server.url), [], []
    tab.page.on("download", lambda download: saved.append(download.suggested_filename))

    def save(button=CSV):
        with tab.page.expect_download() as download:
            tab.press(button)
        clicks.append(download.value.suggested_filename)
        content = download.value.path().read_bytes()
        return parsed(content) if button == CSV else content

    tab.press("Pause")
    tab.wait_for("Paused")
    first = save()
    assert save() == first
    assert [p for _, p in points(first, series="target")] == pytest.approx([1 / 3] * 3)
    assert all(row["series"] and row["unit"] and row["device"].startswith("CPU") for row in first)
    tab.type("Target", "(.25, .75)")
    assert points(save(), series="target", unit="probability") == [(0, 0.25), (1, 0.75)]

    write_run(server.runs, "cartpole", "cartpole-seed0", [{"return": 7}] * 5)
    write_run(server.runs, "cartpole", "cartpole-seed1", [{"return": y} for y in LOSSES])
    tab.open("Training", "cartpole-seed1")
    for restarts in (False, True):
        if restarts:
            server.restart()
            tab.reload()
            tab.sees("cartpole-seed1")
        wait_until(lambda: tab.data("Return")[0]["xs"])
        rows = save()
        by_run = {seed: [r for r in rows if f"seed{seed}" in r["series"]] for seed in (0, 1)}
        assert sorted(points(each, plot="Return") for each in by_run.values()) == [
            [*enumerate(LOSSES)],
            [(step, 7) for step in range(5)],
        ]
        labels = {(row["column"], row["unit"], row["x_unit"], row["device"]) for row in rows}
        assert labels == {("return", "reward per episode", "steps", "CPU (made up)")}

    tab.open("Debug", "Files")
    tab.press("Files")
    tab.sees("What is in this file")
    assert [row["text"] for row in save()] == ["This view has no plot or table yet."]
    log = write_log(tmp_path / "progress.csv", series=4)
    tab.page.locator("input[type=file]").last.set_input_files(log)
    tab.sees("Its curves are in the Training tab")
    rows = save()
    assert points(rows, column="loss", series="progress.csv") == [*enumerate(LOSSES)]
    assert {r["series"]: r["value"] for r in rows if r["column"] == "count"}["extra3"] == "3000"
    page = save(HTML)
    assert (page.count(b'<div class="plot"'), linked_rows(page)) == (5, rows)
    assert save("Export the table as CSV") == save("Export the table as CSV")
    tab.open("Training", r"progress.csv.*5 series")
    assert points(save(), column="loss") == [*enumerate(LOSSES)]
    assert saved == clicks
    assert clicks[0] == "workbench-sampler.csv"


def test_a_commands_report_has_a_logs_curves_and_every_point(cli, tmp_path):
    (tmp_path / "logs").mkdir()
    write_log(tmp_path / "logs/progress.csv", series=12)
    assert cli("inspect", "logs", "--html", "log.html").returncode == 0
    page = (tmp_path / "log.html").read_bytes()
    assert (page.count(b'<div class="plot"'), b"plots.zip" in page) == (13, True)
    assert points(linked_rows(page), column="loss") == [*enumerate(LOSSES)]


def test_a_pooled_slice_is_saved_value_by_value(tmp_path):
    np.save(tmp_path / "a.npy", values := np.random.default_rng(0).normal(size=(450, 3)))
    settings = BrowseSettings.from_values({"path": str(tmp_path / "a.npy"), "title": "a.npy"})
    (plots := SlicePlots()).display(start_job(settings).snapshot().slice)
    (saved := HtmlReport("")).add_figures([plots])
    cells = [row for row in parsed(saved.csv().content) if row["column"].startswith("image[")]
    assert [float(row["value"]) for row in cells] == values.ravel().tolist()
    assert [cells[-1][name] for name in ("series", "row", "column")] == [
        "axis 0: 449",
        "449",
        "image[2]",
    ]


def test_names_stay_text_and_nonfinite_points_are_kept(runs):
    rows = parsed(html_report_of(read_run(make_run(runs, 0))).csv().content)
    assert [row["value"] for row in rows if row["column"] == f"'{HOSTILE}"] == [
        "0.5",
        "'-inf",
        "nan",
    ]


def test_a_file_that_has_to_stay_thinned_says_so(runs, monkeypatch):
    run = write_run(runs, "cartpole", "long", [{"return": y} for y in LOSSES])
    saved = html_report_of(read_run(run))
    monkeypatch.setattr(csv_file, "MAX_SAVED_POINTS", 2999)
    note, *rows = parsed(saved.csv().content)
    assert "3,000 points, and the limit is 2,999" in note["text"]
    assert 400 < len(rows) < 1000
    monkeypatch.undo()
    (run / "metrics.jsonl").unlink()
    assert "could not be read again" in saved.csv().shortfall


def test_a_comparison_has_its_bands_and_the_runs_behind_them(runs):
    before = [read_run(make_run(runs, seed)) for seed in (0, 4)]
    after = read_run(write_run(runs, "cartpole", "long", [{"return": y} for y in LOSSES]))
    rows = parsed(html_report_of_comparison(Comparison(before, [after]), "").csv().content)
    band = points(rows, plot="Return", series="before, 2 runs", column="mean")
    assert band == [(0, 2), (1, 12), (2, 22)]
    assert points(rows, series=f"after: {after.name}") == [*enumerate(LOSSES)]


@given(st.lists(st.tuples(st.text("a<>&\"',=/ tdr"), st.integers(0, 10**12)), min_size=1))
def test_any_table_in_the_page_is_read_back(rows):
    shown = [(name, f"{number:,}") for name, number in rows]
    html = table("A <title>", ["Name", "Count"], shown, {"Count": "Help."}).html
    found = [(s.title, s.name, *s.columns[0]) for s in tables_in(html)]
    assert found == [("A <title>", name, "Count", "", [number]) for name, number in rows]


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(workers=1)) as engine:
        yield engine


def downloaded(kind, engine, is_ready):
    """Returns a view's HTML and CSV, once `is_ready` accepts them."""
    with set_curdoc(Document()), closing(kind(engine)) as view:
        layout = view.__panel__()

        def copy():
            view.refresh()
            saved = Downloads(lambda: None).html_report("", view, layout, "")
            both = "".join(p.html for p in saved._parts if p), parsed(saved.csv().content)
            return both if is_ready(*both) else None

        return wait_until(copy)


MARKETS = ("price", "wage", "income_tax", "corporate_tax", "consumption", "hours")
SCENES = {
    "tag-grid": (
        {"tagger/return": 1, "runner/return": 2},
        {},
        {"Return, tagger", "Return, runner"},
    ),
    "rbc-small": (
        {"firm/return": 1, "price": 2},
        {"episode": {"series": {name: [1, 2] for name in MARKETS}}},
        {"Return, firm", "Price", "Hours in an episode"},
    ),
    "wall-sac": (
        {"q": 1},
        {
            "sac": {"bounds": [0, 1], "shares": [0.5, 0.5], "q": [1], "realised": [2]}
            | {"policy": {"z": [1], "learned": [2], "optimal": [3]}}
        },
        {"Actions against their bounds", "Q against realised return", "Policy beside the optimum"},
    ),
    "catch-offline": (
        {"td_loss": 1},
        {"status": {"estimates": {"dr": {"value": 0.5, "low": 0.25, "high": 1, "per": "step"}}}},
        {"Reward of one step", "TD loss"},
    ),
}


@pytest.mark.parametrize("preset", SCENES)
def test_an_earlier_run_is_overlaid_in_every_plot_of_a_scene(engine, runs, preset):
    metrics, documents, plots = SCENES[preset]
    for seed in (0, 1):
        write_run(runs, preset, f"{preset}-seed{seed}", [metrics] * 3, **documents)

    def has_both(_, rows):
        series = {plot: {r["series"] for r in rows if r["plot"] == plot} for plot in plots}
        return all(len(names) > 1 and any("-seed" in n for n in names) for names in series.values())

    _, rows = downloaded(TrainingView, engine, has_both)
    assert all(row["unit"] or row["text"] for row in rows)


def test_the_list_of_runs_is_saved_beyond_its_first_page(engine, runs):
    for seed in range(PAGE_ROWS + 5):
        make_run(runs, seed)

    def seeds(rows):
        return sorted(int(row["value"]) for row in rows if row["column"] == "setting seed")

    html, rows = downloaded(RunsView, engine, lambda _, rows: len(seeds(rows)) > PAGE_ROWS)
    assert (seeds(rows), html.count("<tr")) == ([*range(PAGE_ROWS + 5)], PAGE_ROWS + 6)


def test_training_shows_a_findings_file_and_line(engine, runs):
    writer = new_run(runs, "train.py", Options(arguments=["train.py"]))
    where, evidence = Where("/home/train.py", 14), {"source": "loss = a - b"}
    findings = [Finding("shape.broadcast", "error", HOSTILE, "Mend it.", where, evidence)]
    report = Report("watch", "train.py", "cpu", findings, data={"state": "finished"})
    (writer.folder / "report.json").write_text(json.dumps(report.to_dict()))
    writer.close()
    html, _ = downloaded(
        TrainingView, engine, lambda html, _: "Error (shape.broadcast) · train.py, line 14" in html
    )
    assert ("loss = a - b" in html, "<img" in html) == (True, False)
