"""Whether what is on screen can be read, at a phone's, a tablet's and a laptop's width."""

from pathlib import Path

WIDTHS = (390, 820, 1400)
_MEASURE = Path(__file__).with_name("fit.js").read_text(encoding="utf-8")


def misfits(page):
    return page.evaluate(_MEASURE)
