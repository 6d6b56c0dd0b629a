"""A job's report in the page: its verdict, its findings, and what was not checked."""

from dataclasses import replace

import panel as pn

from workbench.core.findings import Report
from workbench.reporting.html import finding_cards
from workbench.reporting.summary import Tone
from workbench.views.common.text import Text

_PUBLIC_EVIDENCE = ("path", "inputs", "operands", "result", "cell")


class ReportPane:
    """A question, and under it the summary of the report that answers it."""

    def __init__(self, question: str, invitation: str) -> None:
        self._question = Text("question", question)
        self._verdict, self._findings = Text("verdict"), Text("findings")
        self.withhold("open", "Nothing yet.", invitation)

    def withhold(self, tone: Tone, headline: str, detail: str) -> None:
        """Shows these words in place of a report."""
        self._verdict.show_verdict(tone, headline, detail)
        self._findings.show_elements()

    def display(self, report: Report, remark: str = "") -> None:
        summary = report.summary()
        detail = f"{summary.detail}\n{remark}".strip()
        self._verdict.show_verdict(summary.tone, summary.headline, detail)
        self._findings.show_elements(*finding_cards(summary, fold=True))

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._question, self._verdict, self._findings, sizing_mode="stretch_width")


def without_source(report: Report) -> Report:
    """Removes the host's source lines for a guest. They may hold a key or an exam's answer.

    What the watcher understood goes too: it spells out the script's formulas, and holds its data.
    """
    public = []
    for found in report.findings:
        evidence = {key: found.evidence[key] for key in _PUBLIC_EVIDENCE if key in found.evidence}
        if "path" in evidence:
            evidence["path"] = [stop | {"source": ""} for stop in evidence["path"]]
        command = found.evidence.get("command")  # It holds the script's arguments.
        fix = found.fix.replace(command, "workbench watch …") if command else found.fix
        public.append(replace(found, fix=fix, evidence=evidence))
    data = {key: value for key, value in report.data.items() if key != "learning"}
    if report.command == "profile":
        data |= {"lines": [], "workers": [], "slowness": {}, "trace": ""}
    return replace(report, findings=public, data=data)
