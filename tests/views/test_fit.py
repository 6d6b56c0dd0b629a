"""Every view can be read on a phone, a tablet and a laptop, in both themes, and used by touch."""

import re

import pytest
from playwright.sync_api import expect

from tests.runs.made_up import make_run
from tests.views.fit import assert_fits
from workbench.views.common.file_choice import MAX_GUEST_UPLOAD_BYTES
from workbench.views.debug.view import SECTIONS
from workbench.views.page import VIEWS

pytestmark = pytest.mark.browser

_WORDS = {
    "Sampler": "draws? on each",
    "Randomness": "draws? on each",
    "Offline": "Press Run to learn",
    "Lessons": "Predict first",
}
_GROUNDS = ("rgb(18, 18, 18)", "rgb(255, 255, 255)")
_LOOK = "el => { const {color, borderColor} = getComputedStyle(el); return [color, borderColor] }"


def test_every_view_fits_in_both_themes(server, visit):
    for seed in range(2):
        make_run(server.runs, seed)
    tab = visit(server.url, has_touch=True)
    page = tab.page
    for number, view in enumerate(VIEWS):
        page.get_by_role("tab", name=view).click()
        expect(page).to_have_url(re.compile(f"view={view.lower()}"))
        tab.sees(_WORDS.get(view, "."))
        if view in ("Sampler", "Randomness"):
            tab.press("Pause")
        for section in SECTIONS if view == "Debug" else ():
            tab.press(section)
            expect(page).to_have_url(re.compile(f"section={section[:4]}"))
            assert_fits(page)
        assert_fits(page)
        tab.press("Toggle theme")
        expect(page.locator("body")).to_have_css("background-color", _GROUNDS[number % 2])
        assert_fits(page, [390])


def test_a_guests_phone_in_the_dark_theme(server, visit, tmp_path):
    tab = visit(f"{server.guest_url}?view=offline", status="Paused", has_touch=True)
    page = tab.page
    page.set_viewport_size({"width": 390, "height": 844})
    tab.type("Episodes", "40")
    tab.sees("in 40 episodes")
    tab.press("Toggle theme")
    expect(page).to_have_url(re.compile("episodes=40.*theme=dark"))
    tab.reload("Paused")
    tab.sees("in 40 episodes")
    for name in ("Step", "Reset"):
        button = page.get_by_role("button", name=re.compile(f"{name}$"))
        assert button.evaluate(_LOOK) == ["rgb(124, 192, 240)"] * 2

    helps = [page.locator(f"{place} .help").last for place in (".in-plot", "th")]
    for mark in [*helps, tab.control("Episodes").locator("label svg")]:
        mark.tap()
        box = page.locator("[role=tooltip]:visible").last.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
        assert 0 <= box["y"] < box["y"] + box["height"] <= 844

    with (tmp_path / "huge.npz").open("wb") as huge:
        huge.truncate(MAX_GUEST_UPLOAD_BYTES + 1)
    page.locator("input[type=file]").set_input_files(huge.name)
    tab.sees("That is over the limit of 20 MB")
    tab.problems[:] = [text for text in tab.problems if not text.startswith("Upload error")]
