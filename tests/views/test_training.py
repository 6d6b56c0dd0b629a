"""The Training view on the multi-agent presets."""

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.browser


def train(tab, total):
    tab.type("Total steps", str(total))
    tab.wait_for(f"Paused · 0 of {total:,}")
    tab.press("Run")
    tab.wait_for("Finished")


def test_tag_and_the_economy_show_their_roles_scenes_and_alarms(visit, start_server):
    server = start_server()
    link = "?view=training&preset=tag-grid&sampler=shared-stream"
    tab = visit(server.url + link, status="Paused · 0 of 600,000")
    train(tab, 40_000)
    tab.sees(r"Fail \(stream\.duplicate\).*tagger role")
    tab.sees(r"Policy after 40,960 steps: step \d+")
    wait_until(lambda: tab.data("Return, runner")[1]["y"])

    tab.choose("Preset", "rbc-curriculum")
    tab.wait_for("Paused · 0 of 768,000")
    tab.sees("Press Run to train")  # not the verdict on Tag
    tab.page.get_by_role("button", name="More settings").press("Enter")
    tab.sees("CPU threads")
    tab.type("Curriculum span", "4")
    train(tab, 3200)
    tab.sees("The sampler passed its audit")
    bars = tab.data("Curriculum")[0]
    starts = dict(zip(zip(bars["lane"], bars["what"], strict=True), bars["first"], strict=True))
    assert (starts["government learns", ""], starts["wage allowed", "+ 11, 33"]) == (8, 2)
    wait_until(lambda: len(tab.data("Price")[1]["y"]) == 10)
    assert tab.data("Price in an episode")[0]["price"][0] == 1000
    tab.press("government")
    wait_until(lambda: len(tab.data("Entropy")[1]["y"]) == 2)

    (run,) = server.runs.glob("*-rbc-curriculum-*")
    tab.type("Start from", run.name)
    tab.choose("Best response of", "firm")
    train(tab, 640)
    tab.sees("Best responses, on fresh episodes")
