"""Decides what is said about a report, and in what order, wherever it is shown."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from workbench.reporting import profiled, watched
from workbench.reporting.results import ODD_DATA, Table, facts, tables

Tone = Literal["pass", "fail", "warn", "open"]
"""The colour of a verdict."""
FindingData = Mapping[str, Any]
"""A finding, as a report's JSON has it."""

SEVERITIES = ("error", "warning", "note")
EARLIER = {"went": "went", "unchecked": "were not checked again", "stayed": "stayed"}
"""What can become of an earlier run's findings: the key in a comparison's data, and its words."""
UNDERSTOOD = "What your script does"

_UNFINISHED = {
    "finished": "",
    "running": "The run has not finished.",
    "paused": "The run is paused.",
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
    gist: list[str] | None
    """The most important of those. None unless a run was watched, which has a short form."""
    trend: str
    """What a watched run's return did."""
    page: watched.Page | None
    findings: list[FindingData]
    """Errors first, then warnings, then notes."""
    earlier: dict[str, list[FindingData]]
    """A comparison's other findings, under every key of `EARLIER`. Other reports have no key."""
    checked: list[str]
    not_checked: list[tuple[str, str]]
    """Codes and their common cause. The cause that `reason` gives is not repeated."""
    also_not_checked: list[tuple[str, str]]
    """Those that do not matter to this run, which are folded or left out.

    The watcher has checks for many algorithms, so most find nothing to judge in any one script.
    """

    @property
    def detail(self) -> str:
        """The lines that follow the headline."""
        checked = f"Checked: {', '.join(self.checked)}." if self.checked else ""
        return "\n".join(filter(None, [self.reason, self.facts, self.trend, checked]))


def summarise(report: Mapping[str, Any]) -> Summary:
    """Summarises the result of `Report.to_dict`, in which credentials are already masked."""
    verdict, data, findings = report["verdict"], report["data"], _in_order(report["findings"])
    unfinished = _UNFINISHED.get(str(data.get("state", "finished")), "The run ended early.")
    says_why = verdict == "inconclusive" and data.get("state") != "paused"
    reason = report["reason"] if says_why else unfinished
    tone, headline = _headline(verdict, findings, finished=not unfinished)
    try:
        if report["command"] == "profile":
            said, listed = profiled.facts(report), profiled.tables(report)
        else:
            said, listed = facts(report), tables(report)
        keys = EARLIER if report["command"] == "compare" else ()
        earlier = {key: _in_order([_complete(found) for found in data[key]]) for key in keys}
    except ODD_DATA:  # Damaged data must not hide the verdict and the findings.
        said, listed, earlier = "", {}, {}
    if earlier:
        went, stayed = len(earlier["went"]), len(earlier["stayed"])
        headline = f"Findings: {len(findings)} came, {went} went, {stayed} stayed."
    unchecked = [item for item in report["not_checked"] if not reason or item["why"] != reason]
    minor = data["irrelevant"] if isinstance(data.get("irrelevant"), list) else []
    is_watched = report["command"] == "watch"
    return Summary(
        title=f"{report['command']} {report['target']} on {report['device']}",
        verdict=verdict,
        tone=tone,
        headline=headline,
        reason=reason,
        facts=said,
        tables=listed,
        understood=list(dict.fromkeys(watched.understood(data.get("learning")).values())),
        gist=watched.gist(data.get("learning")) if is_watched else None,
        trend=watched.trend(data) if is_watched else "",
        page=watched.page(data) if is_watched else None,
        findings=findings,
        earlier=earlier,
        checked=report["checked"],
        not_checked=_by_cause(item for item in unchecked if item["code"] not in minor),
        also_not_checked=_by_cause(item for item in unchecked if item["code"] in minor),
    )


def _by_cause(unchecked: Iterable[Mapping[str, str]]) -> list[tuple[str, str]]:
    causes: dict[str, list[str]] = {}
    for item in unchecked:
        causes.setdefault(item["why"], []).append(item["code"])
    return [(", ".join(codes), why) for why, codes in causes.items()]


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
