"""The sources of built-in samplers side by side, line for line."""

from collections.abc import Sequence
from itertools import zip_longest

from workbench.reporting.html import Element, element
from workbench.samplers.catalogue import FROM_EXAMPLES, LANGUAGES, built_in_source


def side_by_side(samplers: Sequence[str]) -> list[Element]:
    """Returns a row of headings, and then a row for each line's number."""
    headings = [LANGUAGES[FROM_EXAMPLES[name]].label for name in samplers]
    lines = zip_longest(*(built_in_source(name).splitlines() for name in samplers), fillvalue="")
    rows = [_row(str(number), texts) for number, texts in enumerate(lines, 1)]
    return [_row("", headings), *rows] if samplers else []


def _row(number: str, texts: Sequence[str]) -> Element:
    return element("div", "", element("i", "", number), *(element("span", "", t) for t in texts))
