"""The plots that HoloViews draws on request, in a real browser: linked zoom, and sliders."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.runs.made_up import make_run
from tests.support import wait_until
from workbench.runs.folder import METRICS

pytestmark = pytest.mark.browser

HEAT_MAP, HISTOGRAM = "Heat map", "Histogram of the finite values"
COMPARED = """() => {
    const grid = [...Bokeh.documents[0].all_models].find((model) => model.type == "GridBox")
    return grid?.children.map(([plot]) => plot.id)
}"""


def test_a_slider_moves_through_a_further_axis_and_keeps_the_zoom(visit, server, tmp_path):
    obs = np.random.default_rng(0).normal(size=(40, 5, 30)) + 100 * np.arange(5)[:, None]
    obs[7, 3, 12], obs[20, 3, 4] = np.nan, np.inf
    np.save(tmp_path / "obs.npy", obs)
    tab = visit(server.url + "?view=debug&section=files", status=None)
    tab.type("Path of a file", str(tmp_path / "obs.npy"))
    tab.sees(r"\[:, 3, :\] as float64 · 1 NaN · 1 infinite")
    tab.wait_for_plot(HEAT_MAP)
    assert tab.limits(HEAT_MAP, "x") == [-0.5, 29.5]
    tab.drag_plot(HEAT_MAP, (5, 5), (20, 25))
    wait_until(lambda: tab.limits(HEAT_MAP, "x") == pytest.approx([5, 20], abs=0.5))

    tab.page.get_by_role("slider").press("ArrowLeft")
    tab.sees(r"\[:, 2, :\] as float64 · 0 NaN · 0 infinite")
    assert tab.control("Slice").locator("input").input_value() == ":, 2, :"
    image, nans, _ = tab.data(HEAT_MAP)
    assert np.sort(np.ravel(image["image"])) == pytest.approx(np.sort(obs[:, 2], axis=None))
    assert nans["x"] == []
    assert tab.limits(HEAT_MAP, "x") == pytest.approx([5, 20], abs=0.5)
    wait_until(lambda: tab.limits(HISTOGRAM, "x") == pytest.approx([200, 200], abs=6))

    tab.type("Slice", "7, 3, 10:20")
    tab.sees("1 NaN · 0 infinite")
    expect(tab.page.get_by_role("slider")).to_have_count(2)


def test_zooming_one_curve_of_a_comparison_zooms_the_steps_of_all(visit, server):
    before = [make_run(server.runs, seed).name for seed in (0, 4)]
    after = [make_run(server.runs, seed, learning_rate=0.01).name for seed in (8, 9)]
    link = f"?view=training&compare={','.join(before)}/{','.join(after)}"
    tab = visit(server.url + link, status=None)
    tab.sees("Findings: 0 came")
    first, other = wait_until(lambda: tab.page.evaluate(COMPARED))
    tab.wait_for_plot(other)
    # Each plot has a height of its own, and the steps follow the runs as they grow.
    assert tab.limits(first, "y") == pytest.approx([0, 29], abs=2)
    assert tab.limits(other, "y") == pytest.approx([0.5, 0.5], abs=2)
    for name in after:
        with (server.runs / name / METRICS).open("a") as metrics:
            metrics.write('{"step": 10, "return": 50}\n')
    wait_until(lambda: tab.limits(other, "x")[1] >= 10)
    heights = tab.limits(other, "y")
    tab.drag_plot(first, (2, 15), (6, 16))
    wait_until(lambda: tab.limits(other, "x") == pytest.approx([2, 6], abs=0.2))
    assert tab.limits(other, "y") == heights != tab.limits(first, "y")
    tab.page.get_by_title("Reset").click()
    wait_until(lambda: tab.limits(other, "x")[1] >= 10)
