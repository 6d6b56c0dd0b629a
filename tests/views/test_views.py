"""Every view, through `panel serve app.py`."""

import json
import math
import re
from pathlib import Path

import pytest

from tests.runs.made_up import make_run
from tests.support import wait_until
from tests.views.harness import TOKEN
from workbench.core.findings import Finding
from workbench.runs.writer import RunWriter

pytestmark = pytest.mark.browser

BARS, MAP = "Sampled beside target", "Each thread's worst share of its band (click one)"
Y_AXIS = """name => {
    const {start, end} = Bokeh.documents[0].get_model_by_name(name).y_range
    return [start, end]
}"""
MARKUP = "<img src=x onerror=console.error(1)>"


@pytest.fixture
def tab(visit, server):
    return visit(server.url)


def test_sampler_opens_sampling_and_its_buttons_act(tab):
    tab.wait_for(r"draws per thread · CPU \(")
    tab.sees("Not on a GPU: ")
    for plot in (BARS, MAP, "Error against number of draws"):
        tab.wait_for_change(plot)
    tab.sees(r"^Pass\.")

    tab.press("Pause")
    tab.wait_for("Paused")

    def first_draws():
        tab.wait_for("Paused · 0 draws")
        for draws in (1, 2):
            tab.press("Step")
            tab.wait_for(f"Paused · {draws} draw")
        return tab.data(MAP)[0]["image"]

    tab.press("Reset")
    with_seed_0 = first_draws()
    tab.type("Seed", "1")
    assert first_draws() != with_seed_0
    tab.type("Seed", "0")
    assert first_draws() == with_seed_0
    tab.press("Run")
    wait_until(lambda: tab.count() > 10)


def test_sampler_drills_in_and_takes_targets(tab):
    wait_until(lambda: tab.count() > 10)
    tab.click_plot(MAP, 3, 1)
    wait_until(lambda: tab.data(BARS)[0]["target"] == [0, 0.5, 0.5])
    assert tab.data(BARS)[0]["seen"][0] == 0

    tab.choose("Preset", "A fair die")
    tab.sees("each of 64 threads")
    tab.type("Target", "left;right\n0,25;0,75\n")
    tab.sees("on one thread")
    wait_until(lambda: tab.data(BARS)[0]["target"] == [0.25, 0.75])
    area = tab.control("Target").locator("textarea").first
    area.fill("(1, 1) (1, 3)")
    hint = area.evaluate("area => getComputedStyle(area.parentElement, '::after').content")
    assert "Shift+Enter" in hint
    area.press("Shift+Enter")
    tab.sees("each of 2 threads")
    tab.type("Agents", "2000")
    tab.sees("each of 2,000 threads")


def test_each_wrong_setting_gets_its_own_message_and_nothing_runs_until_it_is_mended(tab):
    cases = [
        ("Seed", "abc", "Must be a whole number from 0", "5"),
        ("Envs", "1e9", r"would need about [\d,.]+ GB of memory; the limit", "3"),
        ("Target", f"(.5, {MARKUP[:12]}>)", "'<img src=x o>' is not a number", "(1, 2)"),
        ("Device", "cuda", "driver|CUDA", "cpu"),
    ]

    def enter(control, value, message, shown):
        (tab.choose if control == "Device" else tab.type)(control, value)
        wait_until(lambda: bool(re.search(message, tab.control(control).inner_text())) == shown)

    for (control, wrong, message, right), threads in zip(cases, (10, 15, 3, 3), strict=True):
        enter(control, wrong, message, shown=True)
        tab.wait_for("^Stopped$")
        assert tab.verdict.inner_text().startswith("Not run.")
        enter(control, right, message, shown=False)
        tab.sees(f"each of {threads} threads")
        tab.wait_for_change(BARS)


def test_randomness_passes_ours_and_fails_the_shared_stream(visit, server):
    tab = visit(f"{server.url}?view=randomness")
    tab.sees("each of 64 threads")
    plots = ["Latest actions", "Correlation between threads", "Autocorrelation by lag"]
    for plot in [
        *plots,
        "Mean of each thread",
        "Uniformity of each thread",
        "Spread across agents",
    ]:
        tab.wait_for_change(plot)
    tab.sees(r"^Pass\.")
    tab.choose_broken("environments share a stream")
    tab.sees(r"Fail \(stream.duplicate\)")
    # The alarm can come a few draws before the whole pattern is known.
    wait_until(lambda: "All 8 environments draw the same actions" in tab.verdict.inner_text())


def test_a_local_timing_pauses_other_tabs(visit, server):
    tab, other = visit(f"{server.url}?view=timing&rounds=200", status="Paused"), visit(server.url)
    tab.press("Run")
    other.wait_for("Waiting while a timing run")
    tab.press("Pause")
    other.wait_for_change(BARS)
    other.page.context.close()

    tab.type("Rounds", "3")
    tab.type("Largest input", "50000")
    tab.press("Run")
    tab.wait_for("Finished")
    tab.sees(r"Speed-ups on CPU \([^,]*$")
    assert "ontended" not in tab.verdict.inner_text()
    for plot, glyphs in (("Sampling, 4 actions", 18), ("CartPole step", 6)):
        assert [len(glyph["median"]) > 1 for glyph in tab.data(plot)] == [True] * glyphs


@pytest.mark.parametrize("route", ["another name", "a proxy"])
def test_any_other_timing_is_labelled_contended(visit, server, route):
    url = f"{server.url}?view=timing"
    if route == "a proxy":
        tab = visit(url, status=None, extra_http_headers={"X-Forwarded-For": "127.0.0.1"})
    else:
        elsewhere = url.replace("127.0.0.1", "classroom.test")
        tab = visit(f"{elsewhere}&token={TOKEN}", status=None)
    tab.sees("Contended: other jobs keep running")


def test_training_learns_live_and_overlays_the_earlier_run(visit, server):
    tab = visit(f"{server.url}?view=training", status="Paused · 0 of")
    tab.press("Step")
    tab.wait_for("Paused · 2,048 of")
    tab.press("Run")
    tab.wait_for_change("Return")
    tab.sees(r"Policy after [1-9][\d,]+ steps: step \d+")
    tab.sees(r"^Solved\.")
    titles = ["Return", "Policy loss", "Value loss", "Entropy", "KL"]
    for title in [*titles, "Clip fraction", "Explained variance", "Gradient norm", "Speed"]:
        assert len(tab.data(title)[1]["y"]) > 150
    returns = tab.data("Return")[1]["y"]

    tab.type("Reward scale", "1e30")
    tab.wait_for("Paused · 0 of")
    tab.press("Run")
    tab.sees(r"Fail \(value\.")
    wait_until(lambda: tab.data("Value loss")[2]["count"] == [1])
    assert returns in tab.data("Return")[0]["ys"]


def test_runs_from_elsewhere_keep_their_spikes_and_nans_and_are_compared(visit, start_server):
    server = start_server()
    tab = visit(f"{server.url}?view=training", status="Paused")
    tab.sees("Press Run to train")
    assert tab.page.evaluate(Y_AXIS, "Value loss") == pytest.approx([-0.05, 1.05])
    writer = RunWriter.create(server.runs, "train", MARKUP, {"seed": 0}, MARKUP)
    for step in range(20_000):
        writer.log(step, {"value_loss": {7_777: 1e6, 12_345: math.nan}.get(step, step % 7)})
    tab.sees(re.escape(f"on {MARKUP}"))
    wait_until(lambda: tab.data("Value loss")[1]["x"][-1:] == [19_999])
    _, curve, marks, *_ = tab.data("Value loss")
    assert (len(curve["y"]) <= 801, max(curve["y"])) == (True, 1e6)
    assert (marks["x"], marks["value"]) == ([12_345], ["NaN"])
    assert json.loads((writer.folder / "manifest.json").read_text())["device"] == MARKUP

    for seed, clip in ((0, 0.1), (4, 0.1), (1, 0.5)):
        findings = [Finding("train.unsolved", "warning", MARKUP)] * (clip == 0.1)
        make_run(server.runs, seed, *findings, clip=clip)
    tab.sees("seed1, on CPU")
    tab.page.get_by_label("Compare runs").press("Space")
    tab.sees("0 came, 1 went, 0 stayed. The return ends at 22 before and 21 after")
    tab.sees(r"clip\s*0.1\s*0.5")
    wait_until(lambda: "compare=" in tab.page.url)
    tab.page.reload()
    tab.sees(re.escape(f"In 2 of 2 runs: {MARKUP}"))
    with tab.page.expect_download() as download:
        tab.press("HTML report")
    report = Path(download.value.path()).read_text()
    assert re.search(r"workbench compare \S+seed4 \S+seed0 \S+seed1<", report)
    tab.page.get_by_label("Compare runs").click()
    tab.sees("Total steps")


def test_a_browser_that_falls_behind_is_sent_no_backlog(tab):
    wait_until(lambda: tab.count() > 100)
    received = tab.page.evaluate(
        """async () => {
            const source = Bokeh.documents[0].get_model_by_name("Sampled beside target")
                .renderers[0].data_source
            let updates = 0
            source.properties.data.change.connect(() => updates++)
            for (const end = Date.now() + 8000; Date.now() < end;);
            await new Promise((done) => source.properties.data.change.connect(done))
            await new Promise((done) => setTimeout(done, 1000))
            return updates
        }"""
    )
    assert received < 20, "the 40 snapshots of those 8 seconds are skipped"
    tab.wait_for_change(BARS)
