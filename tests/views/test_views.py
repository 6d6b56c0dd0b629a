"""Every view, through `panel serve app.py`."""

import json
import math
import re

import pytest

from tests.support import wait_until
from workbench.runs.writer import RunWriter

pytestmark = pytest.mark.browser

BARS, MAP = "Sampled beside target", "Each thread's worst share of its band (click one)"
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
    tab.type("Agents", "2000")
    tab.sees("each of 2,000 threads")


@pytest.mark.parametrize(
    ("control", "wrong", "message", "right"),
    [
        ("Seed", "abc", "Must be a whole number from 0", "5"),
        ("Target", f"(.5, {MARKUP[:12]}>)", "'<img src=x o>' is not a number", "(1, 2)"),
        ("Envs", "1e9", r"would need about [\d,.]+ GB of memory; the limit", "3"),
        ("Device", "cuda", "driver|CUDA", "cpu"),
    ],
)
def test_a_wrong_setting_gets_a_message_and_the_job_carries_on(tab, control, wrong, message, right):
    enter = tab.choose if control == "Device" else tab.type
    wait_until(lambda: tab.count() > 200)
    before = tab.count()
    enter(control, wrong)
    wait_until(lambda: re.search(message, tab.control(control).inner_text()))
    assert tab.count() >= before
    tab.wait_for_change(BARS)
    enter(control, right)
    wait_until(lambda: not re.search(message, tab.control(control).inner_text()))


def test_randomness_passes_ours_and_fails_the_shared_stream(tab):
    tab.open("Randomness", "stream of its own")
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
    tab.choose("Sampler", "environments share a stream")
    tab.sees(r"Fail \(stream.duplicate\)")
    # The alarm can come a few draws before the whole pattern is known.
    wait_until(lambda: "All 8 environments draw the same actions" in tab.verdict.inner_text())


def test_a_local_timing_pauses_other_tabs(tab, visit, server):
    other = visit(server.url)
    tab.open("Timing", "How fast")
    tab.type("Rounds", "200")
    tab.wait_for("Paused")
    tab.press("Run")
    other.wait_for("Waiting while a timing run")
    tab.press("Pause")
    other.wait_for_change(BARS)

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
    if route == "a proxy":
        tab = visit(server.url, extra_http_headers={"X-Forwarded-For": "127.0.0.1"})
    else:
        tab = visit(server.url.replace("127.0.0.1", "classroom.test"))
    tab.open("Timing", "How fast")
    tab.sees("Contended: other jobs keep running")


def test_training_learns_live_and_overlays_the_earlier_run(tab):
    tab.open("Training", "Is the agent learning")
    tab.wait_for("Paused · 0 of")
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


def test_training_follows_a_run_from_elsewhere_and_keeps_its_spike_and_its_nan(visit, start_server):
    server = start_server()
    tab = visit(server.url)
    tab.open("Training", "Press Run to train")
    writer = RunWriter.create(server.runs, "train", MARKUP, {"seed": 0}, MARKUP)
    for step in range(20_000):
        writer.log(step, {"value_loss": {7_777: 1e6, 12_345: math.nan}.get(step, step % 7)})
    tab.sees(re.escape(f"on {MARKUP}"))
    wait_until(lambda: tab.data("Value loss")[1]["x"][-1:] == [19_999])
    _, curve, marks, *_ = tab.data("Value loss")
    assert (len(curve["y"]) <= 801, max(curve["y"])) == (True, 1e6)
    assert (marks["x"], marks["value"]) == ([12_345], ["nan"])
    assert json.loads((writer.folder / "manifest.json").read_text())["device"] == MARKUP


def test_each_wrong_field_gets_its_own_message(tab):
    tab.type("Seed", "-1")
    tab.type("Agents", "1e9")
    tab.sees("Must be a whole number")
    tab.sees("would need about")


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
