"""SAC in the Training view."""

import json

import pytest

from tests.support import wait_until
from workbench.runs.follower import RunFollower
from workbench.runs.writer import RunWriter
from workbench.views.training.scenes.sac import SacScene

DRAWN_CURVES = """() => [...Bokeh.documents[0].all_models]
    .filter((plot) => plot.title && plot.renderers?.[1]?.data_source?.data.y?.length)
    .map((plot) => plot.title.text)"""


@pytest.mark.browser
def test_a_run_is_drawn_and_a_planted_pitfall_is_named(visit, server):
    link = "?view=training&preset=wall-sac&num_envs=1000&total_steps=3000"
    tab = visit(server.url + link, status="Paused · 0 of 3,000")
    tab.choose("Plant a pitfall", "column-major")
    tab.type("Total steps", "36000")
    tab.wait_for("Paused · 0 of 36,000")
    tab.press("Run")
    tab.sees(r"Warning \(bytes.layout\)")
    tab.sees("Fresh episodes after 12 updates")
    bars, bounds, *_ = tab.data("Actions against their bounds")
    assert (sum(bars["share"]), bounds["x"]) == (pytest.approx(1, abs=1e-3), [0.9, 1.1])
    assert len(tab.data("Q against realised return")[0]["q"]) > 100
    assert len(tab.data("Policy beside the optimum")[0]["optimal"]) == 256
    wait_until(lambda: {"Saturation", "Log-probability"} <= {*tab.page.evaluate(DRAWN_CURVES)})


@pytest.mark.parametrize("value", [None, 3, "text", [], [[1]], ["nan", 1], {"z": 1}, [10**400]])
def test_a_malformed_document_draws_nothing_or_what_it_can(runs, value):
    writer = RunWriter.create(runs, "train", "sac", {"seed": 0}, "CPU")
    names = ("bounds", "shares", "q", "realised", "policy", "updates")
    (writer.folder / "sac.json").write_text(json.dumps(dict.fromkeys(names, value)))
    writer.close()
    scene = SacScene()
    scene.display(RunFollower(writer.folder), True)
    assert list(scene._pairs.data["q"]) == ([1] if value == ["nan", 1] else [])
