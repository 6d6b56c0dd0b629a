"""Reports from the page and from a command draw their plots offline."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.runs.made_up import make_run

pytestmark = pytest.mark.browser


def open_offline(browser, path, plots):
    page, problems = browser.new_context(offline=True).new_page(), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request))
    page.goto(path.as_uri())
    page.wait_for_function("() => Bokeh.documents[0]?.is_idle")
    assert (page.locator(".plot .bk-Figure").count(), problems) == (plots, [])
    backgrounds = """[...Bokeh.documents[0].all_models]
        .filter((model) => model.type == "Figure").map((plot) => plot.background_fill_color)"""
    assert set(page.evaluate(backgrounds)) <= {"#ffffff", "white"}
    text = page.inner_text("main")
    page.context.close()
    return text


def test_a_view_downloads_as_it_is_drawn(server, visit, browser, tmp_path):
    tab = visit(server.url + "?sampler=softmax-twice&seed=7&theme=dark")
    tab.sees(r"Fail \(sampler.bias\)")
    with tab.page.expect_download() as download:
        tab.press("HTML report")
    download.value.save_as(tmp_path / "view.html")
    text = open_offline(browser, tmp_path / "view.html", plots=4)
    for words in ("sampler.bias", "workbench audit softmax-twice --seed=7", "torch", "seed=7"):
        assert words in text
    tab.wait_for_change("Error against number of draws")
    tab.press("Pause")
    tab.wait_for("Paused")
    with tab.page.expect_download() as download:
        tab.press("Plot data as CSV")
    rows = csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines())
    targets = [float(row["value"]) for row in rows if row["column"] == "target"]
    assert targets[:3] == pytest.approx([1 / 3] * 3)


def test_a_comparison_and_a_slice_write_their_plots(cli, browser, tmp_path):
    runs = [make_run(tmp_path, seed, clip=clip) for seed, clip in ((0, 0.1), (1, 0.5))]
    assert cli("compare", *map(str, runs), "--html", "runs.html").returncode == 0
    assert "Findings: 0 came" in open_offline(browser, tmp_path / "runs.html", plots=2)
    np.save(tmp_path / "obs.npy", np.random.default_rng(0).normal(size=(9, 3, 7)))
    assert cli("inspect", "obs.npy", "--html", "obs.html").returncode == 0
    assert "obs[:, 0, :]" in open_offline(browser, tmp_path / "obs.html", plots=2)


def test_an_audit_writes_its_plots(cli, browser, tmp_path):
    done = cli("audit", "shared-stream", "--draws", "50000", "--html", "audit.html")
    assert done.returncode == 1
    text = open_offline(browser, tmp_path / "audit.html", plots=10)
    assert "stream.duplicate" in text
    assert "workbench audit shared-stream --draws 50000\n" in text
