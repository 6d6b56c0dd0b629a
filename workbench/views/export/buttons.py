"""The page's two download buttons. They copy whichever view is open, as it is drawn.

A view gives the report that it shows through `record()`. Without one, its job's report is used.
While its `is_drawing` is true, a download waits.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.reporting.html import finding_cards
from workbench.runs.folder import SCRIPT_COMMANDS
from workbench.runs.record import Record
from workbench.runs.writer import versions
from workbench.views.common.job_view import JobView
from workbench.views.common.report_pane import without_source
from workbench.views.common.sections import in_front
from workbench.views.common.validity import STARTING, in_place_of_result
from workbench.views.export.csv_file import note, report_series
from workbench.views.export.html_report import HtmlReport, command_of, device_of_report
from workbench.views.export.saving import File, Making, Saver
from workbench.views.visitors import may_run_code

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
    view = in_front(view)
    try:
        record: Record | None = view.record() if hasattr(view, "record") else None
    except InputError:  # The view already says that the run is damaged.
        return None
    return record or (job_record(view.job.status) if isinstance(view, JobView) else None)


class Downloads:
    """The buttons that save the open view as an HTML file, and its plots' data as CSV."""

    def __init__(self, shown: Callable[[], Shown | None], engine: Engine | None = None) -> None:
        self._shown, self._engine, self._trusted = shown, engine, may_run_code()
        self._saver = Saver()
        self._buttons = [
            self._saver.button(
                label,
                partial(self._capture, suffix),
                margin=(0, 4),
                width=width,
                sx={"color": "white", "borderColor": "#ffffff99", "whiteSpace": "nowrap"},
            )
            for suffix, (label, width) in _BUTTONS.items()
        ]

    def _capture(self, suffix: str, may_wait: bool) -> Making | None:
        """Copies the open view. A click just after a change waits for the new result."""
        if shown := self._shown():
            shown[1].refresh()
        if may_wait and (shown is None or _is_starting(shown[1])):
            return None
        saved = self.html_report(*shown) if shown else HtmlReport("This tab is still in the queue.")
        stem = f"workbench-{shown[0].lower()}" if shown else "workbench"

        def csv() -> File:
            content, shortfall = saved.csv()
            return f"{stem}{'-thinned' * bool(shortfall)}.csv", content

        if suffix == "csv":
            return csv
        _ = saved.scripts  # The plots go on changing while the file is made.
        return lambda: (f"{stem}.html", saved.html())

    def html_report(self, name: str, view: Any, layout: Any, query: str) -> HtmlReport:
        record = record_of_view(view)
        saved = HtmlReport(f"RL workbench: {name}", _device(in_front(view), record), self._engine)
        saved.add_figures([layout])
        if record is None:
            saved.series = (
                saved.series if saved.has_data else note("This view has no plot or table yet.")
            )
            saved.add_provenance("", {}, versions(), f"?{query}")
            return saved
        if not self._trusted and record.folder:
            record = for_a_guest(record)
        if not saved.has_data:
            saved.series = report_series(record.report)
        if not saved.has_findings:
            saved.add_section("Findings", *finding_cards(record.report.summary()))
        saved.add_provenance(command_of(record), record.settings, record.versions, f"?{query}")
        if self._trusted:
            saved.add_json(record.report)
        return saved

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Row(
            self._saver,
            *self._buttons,
            sizing_mode="stretch_width",
            align="center",
            styles={"justify-content": "flex-end"},
        )


def _is_starting(view: Any) -> bool:
    record = record_of_view(view)
    if record and record.report.reason == " ".join(STARTING[1:]):
        return True
    return bool(getattr(in_front(view), "is_drawing", False))


def _device(view: Any, record: Record | None) -> str:
    if isinstance(view, JobView) and view.draws_its_job and (snapshot := view.job.status.snapshot):
        return snapshot.device
    return device_of_report(record.report) if record else ""


def for_a_guest(run: Record) -> Record:
    """Removes the host's source lines, arguments and paths, which a guest must not see."""
    run = replace(run, report=without_source(run.report))
    command = command_of(run)
    private = run.report.command in SCRIPT_COMMANDS or re.search(r"[/\\]", command)
    return replace(run, command="", settings={}) if private or not command else run
