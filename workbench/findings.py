"""What every check returns, and the report that every command prints."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

REPORT_FORMAT = 1

Severity = Literal["error", "warning", "note"]
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Where:
    file: str | None = None
    line: int | None = None
    step: int | None = None
    index: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str = ""
    where: Where = Where()
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass
class Report:
    command: str
    target: str
    device: str
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # code -> why
    data: dict[str, Any] = field(default_factory=dict)
    conclusive: bool = True

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity == "error" for finding in self.findings):
            return "fail"
        return "pass" if self.conclusive else "inconclusive"

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "command": self.command,
            "target": self.target,
            "device": self.device,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in self.findings],
            "checked": self.checked,
            "not_checked": [{"code": code, "why": why} for code, why in self.not_checked.items()],
            "data": self.data,
        }
