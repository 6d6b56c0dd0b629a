"""What every check returns, and the report that every command prints."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from workbench.core.credentials import mask, masked
from workbench.reporting.html import notebook_html
from workbench.reporting.summary import SEVERITIES, Summary, summarise
from workbench.reporting.text import finding_lines, lines, located_message

REPORT_FORMAT = 1

Severity = Literal["error", "warning", "note"]
Verdict = Literal["pass", "fail", "inconclusive"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
_UNSTATED_REASON = "There was too little to judge."


@dataclass(frozen=True)
class Where:
    """The place of a finding: a source line, a step, or an index into an array."""

    file: str | None = None
    line: int | None = None
    step: int | None = None
    index: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Finding:
    """One thing that a check found: what is wrong, where, how to mend it, and the evidence."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    where: Where = Where()
    evidence: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Masks credentials here, so that no way of storing or showing a finding can forget to."""
        texts = masked({"message": self.message, "fix": self.fix, "evidence": self.evidence})
        vars(self).update(texts)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Finding":
        where = _known(Where, stored["where"])
        where["index"] = where["index"] and (*where["index"],)
        known = _known(cls, stored)
        known["where"] = Where(**where)
        return cls(**known)

    @property
    def located_message(self) -> str:
        return located_message(asdict(self))

    def __str__(self) -> str:
        return "\n".join(map(str, finding_lines(asdict(self))))


def _known(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Keeps the keys that are fields of `kind`. A later version may store more of them."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))


@dataclass
class Report:
    """The result of a command: its findings, what was and was not checked, and its figures."""

    command: str
    target: str
    device: str
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # code -> why
    data: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    """Why too little was seen for a `pass`, in a sentence. Empty when enough was seen."""

    @property
    def conclusive(self) -> bool:
        return not self.reason

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity == "error" for finding in self.findings):
            return "fail"
        return "pass" if self.conclusive else "inconclusive"

    def raise_for_errors(self) -> None:
        """For a test: raises AssertionError, with the report, unless the verdict is `pass`."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(str(self))

    def summary(self) -> Summary:
        return summarise(self.to_dict())

    def __str__(self) -> str:
        summary = self.summary()
        heading = filter(None, [f"{summary.title}: {summary.verdict}", summary.reason])
        return "\n".join([*heading, *map(str, lines(replace(summary, reason="")))])

    def _repr_html_(self) -> str:
        return notebook_html(self.summary())

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        unstated = _UNSTATED_REASON if stored["verdict"] == "inconclusive" else ""
        return cls(
            command=stored["command"],
            target=stored["target"],
            device=stored["device"],
            findings=[Finding.from_dict(found) for found in stored["findings"]],
            checked=stored["checked"],
            not_checked={item["code"]: item["why"] for item in stored["not_checked"]},
            data=stored["data"],
            reason=stored.get("reason") or unstated,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "command": self.command,
            "target": self.target,
            "device": self.device,
            "verdict": self.verdict,
            **({"reason": mask(self.reason)} if self.reason else {}),
            "findings": [asdict(finding) for finding in self.findings],
            "checked": self.checked,
            "not_checked": masked([{"code": c, "why": why} for c, why in self.not_checked.items()]),
            "data": self.data,
        }
