"""Views at ten times their usual size: what they send is bounded, and they say what they leave out.

No browser is needed for that, so a view is read as its HTML report would copy it.
"""

import json
import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from bokeh.document import Document
from panel.io.state import set_curdoc

from tests.runs.made_up import HOSTILE, make_run
from tests.support import wait_until
from workbench.core.findings import Finding, Report
from workbench.engine.pool import Engine
from workbench.learn.ppo.settings import TagGridSettings
from workbench.reporting.html import MAX_CARDS, OPEN_CARDS
from workbench.runs.folder import set_shared
from workbench.runs.writer import RunWriter
from workbench.views.common.run_choice import LISTED_RUNS, RunChoice
from workbench.views.debug.files import LISTED_ARRAYS, FileSection
from workbench.views.debug.watched import WatchedSection
from workbench.views.export.html_report import HtmlReport
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.training.comparison import MAX_SIDE, RunComparison
from workbench.views.training.view import TrainingView
from workbench.watching.folders import new_run
from workbench.watching.options import Options


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(workers=1)) as engine:
        yield engine


def once_it_says(view, words):
    """Its text, and its plots."""
    layout = view.__panel__()

    def copy():
        view.refresh()
        saved = HtmlReport("")
        saved.add_figures([layout])
        text = "".join(part.html for part in saved._parts if part)
        return re.search(words, text) and (text, saved.plots)

    return wait_until(copy)


def drawn_numbers(plots):
    sources = {renderer.data_source for plot in plots for renderer in plot.renderers}
    return sum(np.size(v) for source in sources for values in source.data.values() for v in values)


@pytest.mark.parametrize(
    ("kind", "values", "threads"),
    [
        (SamplerView, {"table": "1 " * 640, "envs": 200, "agents": 50}, "10,000"),
        (RandomnessView, {"envs": 80, "agents": 50, "actions": 40}, "4,000"),
    ],
)
def test_many_threads_and_actions_are_pooled(engine, kind, values, threads):
    with closing(kind(engine)) as view:
        view.form.fill(values)
        view.job.run()
        _, plots = once_it_says(view, f"each of {threads} threads")
    assert drawn_numbers(plots) < 70_000


def test_training_among_many_runs_series_and_points(engine, runs):
    first = make_run(runs, 0)
    for number in range(LISTED_RUNS + 50):
        (runs / f"old{number}").mkdir()
        shutil.copy2(first / "manifest.json", runs / f"old{number}")
    writer = RunWriter.create(runs, "train", "wide", TagGridSettings().stored(), "CPU")
    names = [f"agents/group/member_of_a_large_team_{n}" for n in range(300)]
    writer.log(0, {f"{name}/return": 1.0 for name in names})
    writer.add_points([{"step": n, f"{names[0]}/return": n % 97} for n in range(1, 20_000)])
    writer.close()
    with set_curdoc(Document()), closing(TrainingView(engine)) as view:
        text, plots = once_it_says(view, "Only its first 200 series are read")
        cut = view._runs.controls[0].helper_text
    assert cut == "The newest 200 of 252 are listed. The Runs tab has all."
    assert "There are 200 roles" in text
    assert max(len(plot.title.text) for plot in plots) <= 30
    assert [f"Return, {names[3]}"] in [plot.title.tags for plot in plots]
    assert drawn_numbers(plots) < 4000


def test_a_watched_run_with_many_findings_and_layers(engine, runs):
    writer = new_run(runs, "train.py", Options(arguments=["train.py"]))
    findings = [Finding("grad.none", "warning", f"`layer{n}` is <i>dead") for n in range(500)]
    writer.write_document("report.json", Report("watch", "train.py", "cpu", findings).to_dict())
    sizes = [[1.0, "nan" if layer == 333 else 2.0] for layer in range(400)]
    layers = [f"encoder.layers.{n}.self_attention.query" for n in range(400)]
    health = {"steps": [0, 1], "layers": layers, "gradient": sizes, "weight": sizes}
    (writer.folder / "health.json").write_text(json.dumps(health))
    writer.close()
    text, plots = once_it_says(WatchedSection(engine), "40 of 400 layers")
    unfolded = text.partition("<details")[0]
    assert [part.count('"card ') for part in (unfolded, text)] == [OPEN_CARDS, MAX_CARDS]
    assert "497 more findings" in text
    assert "<code>layer0</code> is &lt;i&gt;dead" in text
    assert {f"enco.laye.{n}.self_atte.query" for n in (0, 333, 399)} <= {*plots[0].y_range.factors}


def test_any_of_many_arrays_can_be_found(engine, tmp_path):
    np.savez(tmp_path / "many.npz", **{f"layer{n}": np.full(2, n) for n in range(600)})
    with closing(FileSection(engine)) as view:
        view._open(tmp_path / "many.npz", "many.npz")
        once_it_says(view, "and 540 more")
        assert len(view._array.options) == LISTED_ARRAYS
        view._find.value = "R599"
        view._array.value = view._array.options[-1]
        once_it_says(view, r"layer599\[:\]")


@pytest.mark.parametrize("guest", [False, True])
def test_a_comparison_has_a_limit_and_keeps_the_hosts_script_from_guests(engine, runs, guest):
    writer = new_run(runs, "train.py", Options(arguments=["train.py", "--key=SECRET"]))
    context = {"context": {"first": 1, "lines": ["SECRET"]}}
    writer.write_findings([Finding("script.error", "error", HOSTILE, evidence=context)])
    writer.close()
    made = [make_run(runs, seed) for seed in range(MAX_SIDE + 2)]
    for run in (*made, writer.folder):
        set_shared(runs, run, True)
    seeds = [run.name for run in made]
    view = RunComparison(guest, RunChoice(engine.for_tab(guest), "Run", "Any"))
    view.choose(0, seeds)
    view.choose(1, [writer.folder.name, "../elsewhere"])
    view.refresh()
    assert (view.verdict[1], view.record()) == ("These cannot be compared.", None)
    view.choose(1, [writer.folder.name])
    text, plots = once_it_says(view, "Findings that came")
    assert view.chosen == [seeds[:MAX_SIDE], [writer.folder.name]]
    assert list(plots[0].renderers[1].data_source.data["highest"]) == [9, 19, 29]
    assert ("SECRET" in f"{text}{view.record()}", "<img" in text) == (not guest, False)
