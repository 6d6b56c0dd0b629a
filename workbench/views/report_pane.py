"""A job's report in the page: its verdict, its findings, and what was not checked."""

from collections.abc import Sequence

import panel as pn

from workbench.findings import Report
from workbench.views.finding_cards import folded_cards
from workbench.views.text import Text, Tone


def headline_of(report: Report) -> tuple[Tone, str]:
    serious = [finding.code for finding in report.findings if finding.severity != "note"]
    codes = ", ".join(dict.fromkeys(serious))
    if report.verdict == "fail":
        return "fail", f"Fail ({codes})."
    if serious:
        return "warn", f"No error, but a warning ({codes})."
    return ("pass", "No fault.") if report.conclusive else ("open", "Too little to judge.")


class ReportPane:
    def __init__(self, question: str, invitation: str) -> None:
        self._question = Text("question", question)
        self._verdict, self._findings = Text("verdict"), Text("findings")
        self.wait("Nothing yet.", invitation)

    def wait(self, headline: str, detail: str, tone: Tone = "open") -> None:
        self._verdict.show_verdict(tone, headline, detail)
        self._findings.show_elements()

    def display(self, report: Report, summary: str) -> None:
        lines = [summary, f"Checked: {', '.join(report.checked)}." * bool(report.checked)]
        for why in dict.fromkeys(report.not_checked.values()):
            codes = [code for code, reason in report.not_checked.items() if reason == why]
            lines.append(f"Not checked, {', '.join(codes)}: {why}.")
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
