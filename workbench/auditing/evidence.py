"""What an audit has found so far, and how it becomes a report with one finding per cause."""

from dataclasses import dataclass, field, replace
from typing import Any

from workbench.auditing.statistics.sequential import CONCLUSIVE_BIAS
from workbench.auditing.statistics.stream_sample import CODES, StreamVerdict
from workbench.core.findings import Finding, Report

_GROSS_BIAS = 0.02
_WRONG_TARGET = 0.1
_COARSE_BIAS = 0.005
_MILD_CAUSES = (None, "epsilon", "coarse-noise")  # these do not displace a more exact finding
_STREAM_ORDER = ("frozen", "duplicate", "shifted", "serial", "correlated")


@dataclass
class Evidence:
    findings: dict[str, Finding] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    rare: Finding | None = None
    """A fault that took a chosen uniform. It is too rare to cause any other."""
    remarks: list[Finding] = field(default_factory=list)
    draws: int = 0
    draws_with_zeros: int = 0
    smallest_bias: float = 1.0
    pair_correlation: float = 1.0
    pooled_correlation: float = 1.0

    def add(self, codes: list[str], *findings: Finding | None) -> None:
        """The first finding of each code is kept."""
        self.checked += [code for code in codes if code not in self.checked]
        for finding in filter(None, findings):
            self.findings.setdefault(finding.code, finding)

    def stop_before(self, *codes: str) -> None:
        for code in codes:
            if code in self.findings:
                self.add([code])
            elif code not in self.checked:
                self.not_checked[code] = "the audit stopped at the first finding."

    def add_streams(self, verdict: StreamVerdict, sets_power: bool) -> None:
        self.add(CODES, verdict.finding)
        if sets_power:
            self.pooled_correlation = verdict.pooled_correlation
            self.pair_correlation = verdict.pair_correlation or 1.0

    def report(self, target: str, device: str, finished: bool, data: dict[str, Any]) -> Report:
        report = Report(
            "audit", target, device, self._with_rare(self._ordered()), list(self.checked)
        )
        report.findings += sorted(self.remarks, key=lambda f: f.severity == "note")
        report.not_checked = dict(self.not_checked)
        if not finished:
            report.reason = "The audit has not finished."
        elif not self.smallest_bias <= CONCLUSIVE_BIAS:
            report.reason = f"{self.draws:,} draws cannot rule out a bias of {CONCLUSIVE_BIAS}."
        # Three expected hits are missed once in twenty.
        rarest = min(1.0, 3 / self.draws_with_zeros) if self.draws_with_zeros else None
        power = {
            "bias": self.smallest_bias,
            "impossible_action": rarest,
            "correlation": self.pair_correlation,
            "pooled_correlation": self.pooled_correlation,
        }
        report.data = {"draws": self.draws, "power": power, **data}
        if finished and report.verdict != "fail":
            report.findings.append(_power_note(report, rarest, self))
        return report

    def _with_rare(self, findings: list[Finding]) -> list[Finding]:
        """It is the proof of a finding with its code, or else the last of the errors."""
        if not (rare := self.rare):
            return findings
        for at, seen in enumerate(findings):
            if seen.code == rare.code:
                message = f"{rare.message} It also happens by chance. {seen.message}"
                proved = replace(rare, message=message, evidence=seen.evidence | rare.evidence)
                return [*findings[:at], proved, *findings[at + 1 :]]
        return sorted([*findings, rare], key=lambda f: f.severity != "error")

    def _ordered(self) -> list[Finding]:
        """The root cause, with what it also upsets folded into its evidence; then the rest."""
        left = dict(self.findings)

        def take(*codes: str) -> list[Finding]:
            return [left.pop(code) for code in codes if code in left]

        stopped = take(*(code for code in left if code.startswith("kernel.")))
        stopped += take("sampler.bad-output", "sampler.changes-input")
        streams = take(*(f"stream.{name}" for name in _STREAM_ORDER))
        stray, impossible = take("sampler.out-of-range"), take("sampler.impossible-action")
        bias, tail = take("sampler.bias"), take("sampler.tail")
        found = bias[0].evidence if bias else {}
        size, explained = found.get("largest", 0), found.get("cause") not in _MILD_CAUSES
        # Memory in a stream cannot move pooled frequencies far; a wrong target can look like it.
        only_memory = [f.evidence.keys() >= {"lag"} and f.code == "stream.serial" for f in streams]
        if size > _WRONG_TARGET and only_memory == [True]:
            causes = [bias + impossible + tail + streams, stray]
        elif streams:
            # Shared randomness upsets frequencies, but cannot make an impossible action.
            causes = [streams + bias + tail, stray + impossible]
        elif stray:
            causes = [stray + impossible + bias + tail + take("sampler.log-prob")]
        elif explained or (size > _GROSS_BIAS and not impossible):
            causes = [bias + impossible + tail + take("sampler.log-prob")]
        elif size < _COARSE_BIAS:
            causes = [impossible + tail + bias]
        else:
            causes = [impossible + bias + tail]
        folded = [_fold(first, rest) for first, *rest in filter(None, causes)]
        return stopped + folded + sorted(left.values(), key=lambda f: f.severity != "error")


def _fold(cause: Finding, consequences: list[Finding]) -> Finding:
    also = [{"code": finding.code, "message": finding.message} for finding in consequences]
    explanation = next((f for f in consequences if f.evidence.get("cause") == "epsilon"), None)
    if explanation and cause.code == "sampler.impossible-action":
        cause = replace(
            cause, message=f"{cause.message} {explanation.message}", fix=explanation.fix
        )
    return replace(cause, evidence={**cause.evidence, "consequences": also}) if also else cause


def _power_note(report: Report, rarest: float | None, evidence: Evidence) -> Finding:
    caught = [f"a bias of {evidence.smallest_bias:.2g} in one probability"]
    if rarest:
        caught.append(f"an impossible action once in {round(1 / rarest):,} draws")
    if evidence.pair_correlation < 1:
        caught.append(f"a correlation of {evidence.pair_correlation:.2g} between any two threads")
    if evidence.pooled_correlation < 1:
        caught.append(f"a correlation of {evidence.pooled_correlation:.2g} that all threads share")
    message = f"With {evidence.draws:,} draws, 19 audits in 20 would catch: {'; '.join(caught)}."
    fix = (
        ""
        if report.conclusive
        else f"That is too few to rule out a bias of {CONCLUSIVE_BIAS}: raise draws or seconds."
    )
    return Finding("audit.power", "note", message, fix)
