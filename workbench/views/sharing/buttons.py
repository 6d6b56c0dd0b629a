"""The page's two download buttons. They copy whichever view is open, as it is drawn.

A view says what it shows through `record()`. A `JobView` need not: its job tells.
"""

import io
import time
from collections.abc import Callable
from typing import Any

import panel_material_ui as pmui

from workbench.findings import Report
from workbench.runs.record import Record
from workbench.runs.writer import versions
from workbench.settings.base import Settings
from workbench.settings.commands import command_for
from workbench.views.job_view import JobView
from workbench.views.sharing.pages import finding_cards, in_full
from workbench.views.sharing.sheet import Sheet
from workbench.views.visitors import may_run_code

_REST_SECONDS = 1.0

Shown = tuple[str, Any, Any, str]
"""The view's name, the view, its layout, and the query that opens it."""


def job_record(report: Report, settings: Settings) -> Record:
    return Record("", report, settings.values(), versions(), command_for(settings))


def record_of_view(view: Any) -> Record | None:
    if hasattr(view, "record") and (record := view.record()):
        return record if isinstance(record, Record) else None
    status = view.job.status if isinstance(view, JobView) else None
    if status and status.snapshot and status.settings:
        return job_record(status.snapshot.report, status.settings)
    return None


class Downloads:
    def __init__(self, shown: Callable[[], Shown | None]) -> None:
        self._shown, self._trusted = shown, may_run_code()
        self._made: dict[str, tuple[float, object, bytes]] = {}
        self.buttons = [
            self._button("Report", "html", "This view as one HTML file that opens offline."),
            self._button("CSV", "csv", "The numbers behind this view's plots."),
        ]

    def _button(self, label: str, suffix: str, description: str) -> Any:
        return pmui.FileDownload(
            label=label,
            filename=f"workbench.{suffix}",
            callback=lambda: io.BytesIO(self._content(suffix)),
            description=description,
            variant="outlined",
            size="small",
            align="center",
            margin=(0, 4),
            sx={"color": "white", "borderColor": "#ffffff99"},
        )

    def _content(self, suffix: str) -> bytes:
        """A repeated click gets the same file, so that nobody keeps the server busy with these."""
        shown = self._shown()
        at, of, content = self._made.get(suffix, (0.0, None, b""))
        if not content or of != (shown and shown[3]) or time.monotonic() - at > _REST_SECONDS:
            sheet = self._sheet(*shown) if shown else Sheet("This tab is still in the queue.")
            content = sheet.html() if suffix == "html" else sheet.csv()
            self._made[suffix] = time.monotonic(), shown and shown[3], content
        return content

    def _sheet(self, name: str, view: Any, layout: Any, query: str) -> Sheet:
        sheet, record = Sheet(f"RL workbench: {name}"), record_of_view(view)
        sheet.add_figures([layout])
        if record is None:
            sheet.add_provenance("", {}, versions(), f"?{query}")
            return sheet
        if not sheet.has_cards:
            sheet.add_section("Findings", *finding_cards(record.report.findings))
        # The page shows a guest no script's arguments, which may hold a key.
        private = record.report.command == "watch" and not self._trusted
        command, settings = ("", {}) if private else (record.command, record.settings)
        sheet.add_provenance(command, settings, record.versions, f"?{query}")
        sheet.add(in_full(record.report) if self._trusted else None)
        return sheet
