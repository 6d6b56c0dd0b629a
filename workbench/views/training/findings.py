"""The errors and warnings of the run that Training shows, each with its file and line."""

from workbench.core.errors import InputError
from workbench.reporting.html import brief_cards
from workbench.reporting.results import ODD_DATA
from workbench.runs.folder import REPORT
from workbench.runs.follower import RunFollower
from workbench.runs.record import report_of
from workbench.views.common.followed_logs import Followed
from workbench.views.common.report_pane import without_source
from workbench.views.common.text import Text


class RunFindings:
    """A short card for each, which unfolds to the whole finding. A guest sees no source."""

    def __init__(self, guest: bool) -> None:
        self._guest = guest
        self.text = Text("brief")
        self._drawn: object = ()

    def display(self, run: Followed | None, verdict: str) -> None:
        """Leaves out a finding that has no line to show, if `verdict` already gives its words."""
        if isinstance(run, RunFollower):
            stored = run.document(REPORT).get("findings") or run.findings
        else:
            stored = run and run.report and run.report.findings
        if (shown := stored and (stored, verdict)) == self._drawn:
            return
        self._drawn = shown
        try:
            report = report_of(run) if isinstance(run, RunFollower) else run and run.report
            report = without_source(report) if report and self._guest else report
            faults = [
                found
                for found in (report.summary().findings if report else ())
                if found["where"]["file"] or found["message"] not in verdict
            ]
            self.text.show_elements(*brief_cards(faults))
        except (InputError, *ODD_DATA):  # The verdict still says what it can of a damaged run.
            self.text.show("")
