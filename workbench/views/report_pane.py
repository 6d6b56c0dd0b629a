"""A job's report in the page: its verdict, its findings, and what was not checked."""

from collections.abc import Sequence

import panel as pn

from workbench.core.credentials import mask
from workbench.core.findings import Report, by_cause
from workbench.views.finding_cards import folded_cards
from workbench.views.text import Text, Tone

_UNFINISHED = {
    "running": "The run has not finished.",
    "interrupted": "The run was interrupted before it finished.",
}


def reason_of(report: Report) -> str:
    """Why a report without errors is no pass, if it is none. Only a finished run can pass."""
    if report.verdict == "fail":
        return ""
    state = report.data.get("state", "finished")
    unfinished = _UNFINISHED.get(str(state), "The run ended early.") * (state != "finished")
    return mask(report.reason) or unfinished


def headline_of(report: Report) -> tuple[Tone, str]:
    serious = [finding.code for finding in report.findings if finding.severity != "note"]
    codes = ", ".join(dict.fromkeys(serious))
    if report.verdict == "fail":
        return "fail", f"Fail ({codes})."
    if reason_of(report):
        warned: tuple[Tone, str] = "warn", f"Inconclusive, with a warning ({codes})."
        return warned if serious else ("open", "Inconclusive.")
    return ("warn", f"No error, but a warning ({codes}).") if serious else ("pass", "No fault.")


class ReportPane:
    def __init__(self, question: str, invitation: str) -> None:
        self._question = Text("question", question)
        self._verdict, self._findings = Text("verdict"), Text("findings")
        self.withhold("open", "Nothing yet.", invitation)

    def withhold(self, tone: Tone, headline: str, detail: str) -> None:
        """Shows these words in place of a report."""
        self._verdict.show_verdict(tone, headline, detail)
        self._findings.show_elements()

    def display(self, report: Report, summary: str) -> None:
        checked = f"Checked: {', '.join(report.checked)}." * bool(report.checked)
        lines = [reason_of(report), summary, checked]
        lines += [f"Not checked, {codes}: {why}." for codes, why in by_cause(report.not_checked)]
        self._verdict.show_verdict(*headline_of(report), "\n".join(filter(None, lines)))
        self._findings.show_elements(*folded_cards(report.findings))

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._question, self._verdict, self._findings, sizing_mode="stretch_width")


def beside(controls: Sequence[object], main: Sequence[object]) -> pn.Row:
    return pn.Row(
        pn.Column(*controls, width=290, margin=(6, 4, 0, 6)),
        pn.Column(*main, sizing_mode="stretch_width", margin=(0, 8, 0, 0)),
        sizing_mode="stretch_width",
    )
