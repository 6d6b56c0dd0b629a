"""Whether what is on screen can be read, at a phone's, a tablet's and a laptop's width."""

from pathlib import Path

import pytest

from tests.support import wait_until

WIDTHS = (390, 820, 1400)
_MEASURE = Path(__file__).with_name("fit.js").read_text(encoding="utf-8")
_NEXT_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def misfits(page):
    page.evaluate(_NEXT_FRAMES)
    return page.evaluate(_MEASURE)


def assert_fits(page, widths=WIDTHS):
    """Plots and colours take a moment to follow a change, so only a misfit that stays fails."""
    before = page.viewport_size
    for width in widths:
        page.set_viewport_size({"width": width, "height": 844})
        try:
            wait_until(lambda: not misfits(page), seconds=20)
        except AssertionError:
            pytest.fail(f"At {width} px: {misfits(page)}")
    page.set_viewport_size(before)
