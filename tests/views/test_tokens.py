"""A sampler of tokens in the page."""

import csv

import pytest
from playwright.sync_api import expect

from tests.auditing.tokens import zoo
from tests.support import wait_until

pytestmark = pytest.mark.browser

PLOT = "Sampled beside target, by rank"


def test_tokens_are_drawn_by_rank_saved_linked_and_audited(visit, server, tmp_path):
    right, wrong, options = zoo.FAULTS["top-k-long"]
    (script := tmp_path / "mine.py").write_text(zoo.edited(options, right, wrong))
    tab = visit(server.url)
    expect(tab.control("Top-k")).to_be_hidden()
    tab.choose_file(f"{script}:sample")
    tab.page.get_by_label("Logits", exact=True).click()
    tab.type("Temperature", "0.7")
    tab.type("Top-k", "51")
    tab.type("Vocabulary", "262,144")
    expect(tab.control("Target")).to_be_hidden()
    wait_until(lambda: "vocabulary=262144" in tab.page.url)

    tab.reload("Running")
    tab.sees("The target: temperature 0.7, then top-k 51")
    tab.wait_for_plot(PLOT)
    assert tab.limits(PLOT, "x")[1] > 262_144
    with tab.page.expect_download() as download:
        tab.press("Plot data as CSV")
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert {"sampled", "target", "before the cut", "cut-off"} <= {row["series"] for row in rows}

    tab.type("Vocabulary", "256")
    tab.type("Top-k", "50")
    tab.sees(r"^Fail \(sampler.impossible-action\)")
    tab.press("Audit it fully")
    tab.sees(r"^Audit failed\.[^$]*one token too many, 51")
    tab.press("Built-in")
    expect(tab.control("Target")).to_be_visible()
    tab.wait_for_plot("Error against number of draws")
