"""Decides what is said about a report, and in what order, wherever it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from workbench.reporting.results import ODD_DATA, Table, facts, tables
from workbench.reporting.words import printable

Tone = Literal["pass", "fail", "warn", "open"]
"""The colour of a verdict."""
FindingData = Mapping[str, Any]
"""A finding, as a report's JSON has it."""

SEVERITIES = ("error", "warning", "note")
EARLIER = {"went": "went", "unchecked": "were not checked again", "stayed": "stayed"}
"""What can become of an earlier run's findings: the key in a comparison's data, and its words."""
UNDERSTOOD = "What your script does"

_FEW_CAUSES, _LONGEST_SENTENCE = 4, 1000
_UNFINISHED = {
    "finished": "",
    "running": "The run has not finished.",
    "interrupted": "The run was interrupted before it finished.",
}


@dataclass(frozen=True)
class Summary:
    """What the terminal, a notebook, the page and an HTML file all say about one report."""

    title: str
    verdict: str
    tone: Tone
    headline: str
    """The verdict in words, with the codes of the errors and warnings."""
    reason: str
    """Why the report is inconclusive, or else that its run did not finish. It may be empty."""
    facts: str
    """What was looked at, and how much of it."""
    tables: dict[str, Table]
    understood: list[str]
    """What the watcher made of the script's algorithm: a sentence or two for each topic."""
    findings: list[FindingData]
    """Errors first, then warnings, then notes."""
    earlier: dict[str, list[FindingData]]
    """A comparison's other findings, under every key of `EARLIER`. Other reports have no key."""
    checked: list[str]
    not_checked: list[tuple[str, str]]
    """Codes and their common cause. The cause that `reason` gives is not repeated."""
    also_not_checked: list[tuple[str, str]]
    """More of the same, which is shown briefly or folded.

    The watcher has checks for many algorithms, so most find nothing to judge in any one script.
    What it could not see of the run itself, under the codes `watch.*`, is never among these.
    """

    @property
    def detail(self) -> str:
        """The lines that follow the headline."""
        checked = f"Checked: {', '.join(self.checked)}." if self.checked else ""
        return "\n".join(filter(None, [self.reason, self.facts, checked]))


def summarise(report: Mapping[str, Any]) -> Summary:
    """Summarises the result of `Report.to_dict`, in which credentials are already masked."""
    verdict, data, findings = report["verdict"], report["data"], _in_order(report["findings"])
    unfinished = _UNFINISHED.get(str(data.get("state", "finished")), "The run ended early.")
    reason = report["reason"] if verdict == "inconclusive" else unfinished
    tone, headline = _headline(verdict, findings, finished=not unfinished)
    try:
        said, listed = facts(report), tables(report)
        keys = EARLIER if report["command"] == "compare" else ()
        earlier = {key: _in_order([_complete(found) for found in data[key]]) for key in keys}
    except ODD_DATA:  # Damaged data must not hide the verdict and the findings.
        said, listed, earlier = "", {}, {}
    if earlier:
        went, stayed = len(earlier["went"]), len(earlier["stayed"])
        headline = f"Findings: {len(findings)} came, {went} went, {stayed} stayed."
    causes: dict[str, list[str]] = {}
    for item in report["not_checked"]:
        if not reason or item["why"] != reason:
            causes.setdefault(item["why"], []).append(item["code"])
    unchecked, also = [(", ".join(codes), why) for why, codes in causes.items()], []
    if report["command"] == "watch":
        others = [cause for cause in unchecked if "watch." not in cause[0]]
        also = others if len(others) > _FEW_CAUSES else []
    return Summary(
        title=f"{report['command']} {report['target']} on {report['device']}",
        verdict=verdict,
        tone=tone,
        headline=headline,
        reason=reason,
        facts=said,
        tables=listed,
        understood=_understood(data.get("learning")),
        findings=findings,
        earlier=earlier,
        checked=report["checked"],
        not_checked=[cause for cause in unchecked if cause not in also],
        also_not_checked=also,
    )


def _understood(learning: Any) -> list[str]:
    """Reads each topic's words. A report may have no topics, or damaged ones."""
    topics = learning.values() if isinstance(learning, Mapping) else ()
    said = (topic.get("words") for topic in topics if isinstance(topic, Mapping))
    sentences = (printable(words[:_LONGEST_SENTENCE]) for words in said if isinstance(words, str))
    return list(dict.fromkeys(filter(None, sentences)))


def _complete(found: FindingData) -> FindingData:
    """Copies a finding out of stored data, and raises if it lacks what the renderings read."""
    where = {key: found["where"][key] for key in ("file", "line")}
    texts = {key: str(found[key]) for key in ("code", "severity", "message", "fix")}
    return {**texts, "where": where, "evidence": dict(found["evidence"])}


def _in_order(findings: list[FindingData]) -> list[FindingData]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found["severity"]))


def _headline(verdict: str, findings: list[FindingData], finished: bool) -> tuple[Tone, str]:
    """Gives green only to a finished run that passes without a warning."""
    codes = ", ".join(dict.fromkeys(f["code"] for f in findings if f["severity"] != "note"))
    if verdict == "fail":
        return "fail", f"Fail ({codes})."
    if codes:
        words = "No error, but" if verdict == "pass" else "Inconclusive, with"
        return "warn", f"{words} a warning ({codes})."
    if verdict == "inconclusive":
        return "open", "Inconclusive."
    return ("pass", "No fault.") if finished else ("open", "No fault so far.")
