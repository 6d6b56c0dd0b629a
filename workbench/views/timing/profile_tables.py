"""The tables of a profile, whose downloads have each number whole and with its unit."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import panel as pn

from workbench.core.findings import Report
from workbench.reporting import slowness
from workbench.reporting.html import Element, element, line_button, table
from workbench.reporting.profiled import APART, PHASES, Profile
from workbench.reporting.words import figure, printable
from workbench.views.common.plot_data import Series, saves_as, table_series
from workbench.views.common.text import Text
from workbench.views.timing.profile_plots import step_unit

PERCENT, CHANGE = "%", "Change"
_LONGEST_TEXT, _OPEN_ROWS = 120, 8
_EXPLAINED = {
    "GPU busy, s": "An estimate, from the trace, of how long the GPU worked for this phase.",
    CHANGE: "After less Before. A line has none unless it is among the costliest of both.",
    "Needed": "The environment is on the host, so the action or the observation has to cross.",
}


class Line(NamedTuple):
    """A line of the user's, as a row's first cell. `is_kept` if the source pane can show it."""

    file: str
    number: int
    text: str
    is_kept: bool = False

    def __str__(self) -> str:
        return " ".join(self._words())

    def cell(self) -> Element:
        place, text = self._words()
        name = line_button(self.file, self.number, place) if self.is_kept else place
        return element("div", "quoted", name, " ", element("code", "", text))

    def _words(self) -> tuple[str, str]:
        place = PurePath(self.file).name + f":{self.number}" * bool(self.number)
        return printable(place), printable(self.text[:_LONGEST_TEXT])


class NumberTable:
    """A table whose numbers are rounded on the page, and whole in a download."""

    def __init__(self) -> None:
        self._text = Text("findings")
        self._series: list[Series] = []
        saves_as(self._text, lambda: self._series)

    def show(
        self, title: str, first: str, units: dict[str, str], rows: Iterable[Sequence[Any]]
    ) -> None:
        """`first` heads the rows' names, and `units` has the other headings. Rows past 8 fold."""
        rows = list(rows)
        self._series = table_series(title, list(units), rows, list(units.values()))
        headings = [first, *(f"{name}, s" if unit == "s" else name for name, unit in units.items())]
        caption = next((f"{title} (costs in {u})" for u in units.values() if " per " in u), title)
        cells = [list(map(_cell, row, headings, ["", *units.values()])) for row in rows]
        more = element("summary", "", f"{len(cells) - _OPEN_ROWS} more")
        rest = table("", headings, cells[_OPEN_ROWS:])
        self._text.show_elements(
            table(caption, headings, cells[:_OPEN_ROWS], _EXPLAINED),
            element("details", "", more, rest) if rest else None,
        )

    def clear(self) -> None:
        self.show("", "", {}, [])

    def __panel__(self) -> pn.viewable.Viewable:
        return self._text.__panel__()


def _cell(value: Any, heading: str, unit: str) -> Element | str:
    if isinstance(value, Line):
        return value.cell()
    if isinstance(value, float):
        sign = "+" * (heading == CHANGE and value > 0)
        return f"{value:.0f}%" if unit == PERCENT else sign + figure(value)
    return element("span", "", f"{value:,}" if isinstance(value, int) else printable(value or ""))


class ProfileTables:
    """The split in numbers, the costliest lines, and the reads and uploads."""

    def __init__(self) -> None:
        self.phases, self.apart, self.workers, self.lines, self.reads, self.uploads = self._all = [
            NumberTable() for _ in range(6)
        ]

    def clear(self) -> None:
        for each in self._all:
            each.clear()

    def display(self, report: Report, profile: Profile, kept: Collection[str]) -> None:
        """`kept` are the files whose source can be shown."""
        whole, (unit, scale) = profile.seconds, step_unit(profile)
        busy = profile.device_phases
        units = {"Time": "s", "Share": PERCENT, "Cost": unit} | ({"GPU busy": "s"} if busy else {})
        phases = [
            (phase, seconds, 100 * seconds / whole, scale * profile.per_step[phase])
            + ((busy[phase],) if busy else ())
            for phase, seconds in (profile.phases.items() if whole else ())
        ]
        self.phases.show("Steady state", "Phase", units, phases)
        apart = ((APART[kind], seconds) for kind, seconds in profile.apart.items() if seconds)
        self.apart.show("Left out of the figures", "Part", {"Time": "s"}, apart)
        workers = (
            (name, *(100 * part / (sum(own.values()) or 1) for part in own.values()))
            for name, own in profile.workers
        )
        self.workers.show(
            "Each one's own split", "Thread or process", dict.fromkeys(PHASES, PERCENT), workers
        )
        lines = (
            (Line(file, line, text, file in kept), phase, s, 100 * s / whole if whole else None)
            for file, line, text, s, phase in profile.lines
        )
        title = "Costliest lines" + ", of the whole run" * (not whole)
        self.lines.show(title, "Line", {"Phase": "", "Time": "s", "Share": PERCENT}, lines)
        seen = report.data.get("slowness")
        for crossings, kind, name in (
            (self.reads, "reads", "Host reads"),
            (self.uploads, "uploads", "Uploads"),
        ):
            if not seen:
                crossings.clear()
                continue
            label = ", if it ran on a GPU" * (not seen["accelerator"])
            title = f"{name}{label}, in {slowness.extent(seen)}"
            rows = (_crossing(row, kept) for row in seen[kind])
            crossings.show(title, "Line", {"Count": "calls", "How often": "", "Needed": ""}, rows)


def _crossing(row: dict[str, Any], kept: Collection[str]) -> tuple[Any, ...]:
    what = row["what"] + (f" in {PurePath(row['library']).name}" if row.get("library") else "")
    line = Line(row["file"] or "?", row["line"] or 0, what, row["file"] in kept)
    is_regular = row["every"] in slowness.UNITS
    often = slowness.often(row["each"], row["every"]) if is_regular else "seldom"
    return line, int(row["count"]), often, "yes" * bool(row["needed"])
