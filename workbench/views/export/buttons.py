"""The page's two download buttons. They copy whichever view is open, as it is drawn.

A view gives the report that it shows through `record()`. Without one, its job's report is used.
"""

import io
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.handle import Status
from workbench.reporting.html import finding_cards
from workbench.runs.record import Record
from workbench.runs.writer import versions
from workbench.views.common.job_view import JobView
from workbench.views.common.report_pane import without_source
from workbench.views.common.validity import in_place_of_result
from workbench.views.export.html_report import HtmlReport, command_of
from workbench.views.private_api import Download
from workbench.views.visitors import may_run_code

_REST_MILLISECONDS = 1000
_BUTTONS = {"html": ("HTML report", 130), "csv": ("Plot data as CSV", 155)}

Shown = tuple[str, Any, Any, str]
"""The view's name, the view, its layout, and the query that opens it."""


def job_record(status: Status | None) -> Record | None:
    """Gives the job's result or, if that is not of the inputs on screen, the reason."""
    if status is None:
        return None
    if withheld := in_place_of_result(status):
        report = Report("page", "", "", reason=" ".join(withheld[1:]))
        return Record("", report, versions=versions())
    assert status.snapshot and status.settings  # noqa: PT018
    values = status.settings.values()
    values.pop("path", None)  # An upload's place on the server is no use to a reader.
    return Record("", status.snapshot.report, values, versions(), status.settings.command_line())


def record_of_view(view: Any) -> Record | None:
    try:
        record: Record | None = view.record() if hasattr(view, "record") else None
    except InputError:  # The view already says that the run is damaged.
        return None
    return record or (job_record(view.job.status) if isinstance(view, JobView) else None)


class Downloads:
    """The buttons that save the open view as an HTML file, and its plots' data as CSV."""

    def __init__(self, shown: Callable[[], Shown | None]) -> None:
        self._shown, self._trusted = shown, may_run_code()
        self._made: dict[str, bytes] = {}
        self._buttons = {
            suffix: Download(
                label=label,
                filename=f"workbench.{suffix}",
                callback=partial(self._file, suffix),
                size="small",
                margin=(0, 4),
                width=width,
                sx={"color": "white", "borderColor": "#ffffff99", "whiteSpace": "nowrap"},
            )
            for suffix, (label, width) in _BUTTONS.items()
        }
        for button in self._buttons.values():
            button.variant = "outlined"  # Given above, it would bring a deprecation warning.

    def _file(self, suffix: str) -> io.BytesIO:
        """Makes one file for clicks in quick succession, so that nobody keeps the server busy."""
        if suffix not in self._made:
            shown = self._shown()
            saved = (
                self.html_report(*shown) if shown else HtmlReport("This tab is still in the queue.")
            )
            self._made[suffix] = saved.html() if suffix == "html" else saved.csv()
            document: Any = pn.state.curdoc
            document.add_timeout_callback(partial(self._forget, suffix), _REST_MILLISECONDS)
        return io.BytesIO(self._made[suffix])

    def _forget(self, suffix: str) -> None:
        """Clears the button's data, since it downloads only when that changes."""
        del self._made[suffix]
        self._buttons[suffix].data = None

    def html_report(self, name: str, view: Any, layout: Any, query: str) -> HtmlReport:
        saved, record = HtmlReport(f"RL workbench: {name}"), record_of_view(view)
        saved.add_figures([layout])
        if record is None:
            saved.add_provenance("", {}, versions(), f"?{query}")
            return saved
        if not self._trusted and record.folder:
            record = for_a_guest(record)
        if not saved.has_findings:
            saved.add_section("Findings", *finding_cards(record.report.summary()))
        saved.add_provenance(command_of(record), record.settings, record.versions, f"?{query}")
        if self._trusted:
            saved.add_json(record.report)
        return saved

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Row(
            *self._buttons.values(),
            sizing_mode="stretch_width",
            align="center",
            styles={"justify-content": "flex-end"},
        )


def for_a_guest(run: Record) -> Record:
    """Removes the host's source lines, arguments and paths, which a guest must not see."""
    run = replace(run, report=without_source(run.report))
    command = command_of(run)
    private = run.report.command == "watch" or re.search(r"[/\\]", command)
    return replace(run, command="", settings={}) if private or not command else run
