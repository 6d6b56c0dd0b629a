"""What an audit has found so far, and how it becomes a report with one finding per cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.auditing.statistics.sequential import CONCLUSIVE_BIAS
from workbench.auditing.statistics.streams import StreamVerdict
from workbench.core.checks import Check
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.findings import Finding, Report
from workbench.samplers.checks import (
    BAD_OUTPUT,
    BARRIER,
    BIAS,
    CHANGES_INPUT,
    CORRELATED,
    DUPLICATE,
    FROZEN,
    IMPOSSIBLE_ACTION,
    LOG_PROB,
    NOT_EMULATED,
    OUT_OF_BOUNDS,
    OUT_OF_RANGE,
    SERIAL,
    SHIFTED,
    STREAM_CHECKS,
    TAIL,
    UNWRITTEN_OUTPUT,
)

_GROSS_BIAS = 0.02
_WRONG_DISTRIBUTION = 0.1
_COARSE_BIAS = 0.005
_MILD_CAUSES = (None, "epsilon", "coarse-noise")  # these do not displace a more exact finding

POWER = Check(
    code="audit.power",
    severities=("note",),
    commands=("audit",),
    summary="The audit could have missed faults below this size.",
    explanation="""
        An audit that does not fail says what it would have caught 19 times in 20: the smallest
        bias, the rarest impossible action and the weakest correlations. `data.power` has the
        numbers. If the draws were too few to catch a bias of 0.01, the verdict is `inconclusive`,
        and the report says how many seconds or draws would be enough.
    """,
    language="sh",
    bad="workbench audit my.py:sample --draws 1000  # inconclusive",
    good="workbench audit my.py:sample --seconds 60",
)


@dataclass
class Evidence:
    """The findings, the coverage and the statistical power of one audit so far."""

    findings: dict[str, Finding] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    rare: Finding | None = None
    """A fault that took a chosen uniform. It is too rare to cause any other."""
    remarks: list[Finding] = field(default_factory=list)
    draws: int = 0
    draws_with_zeros: int = 0
    smallest_bias: float = 1.0
    bias_in_other_rows: float | None = None
    """If one row got most of the draws, `smallest_bias` is for that row, and this for the rest."""
    lacks_rounds: bool = False
    """Whether time ran out before the streams could be judged."""
    enough: tuple[str, int] | None = None
    """The option, `seconds` or `draws`, and the value of it that should give a verdict."""
    pair_correlation: float = 1.0
    pooled_correlation: float = 1.0

    def add(self, checks: Iterable[Check], *findings: Finding | None) -> None:
        """Records checks as made, and any findings. The first finding of each code is kept."""
        self.checked += [check.code for check in checks if check.code not in self.checked]
        for finding in filter(None, findings):
            self.findings.setdefault(finding.code, finding)

    def skip(self, why: str, *checks: Check) -> None:
        self.not_checked |= {check.code: why for check in checks}

    def stop_before(self, *checks: Check) -> None:
        """Records the checks that an audit which ended early did not get to."""
        for check in checks:
            if check.code in self.findings:
                self.add([check])
            elif check.code not in self.checked:
                self.skip("the audit stopped at the first finding.", check)

    def skip_powerless(self, why: str, *checks: Check) -> None:
        """Takes back checks that were made, but could not have failed."""
        powerless = [check for check in checks if check.code not in self.findings]
        self.checked = [code for code in self.checked if all(code != c.code for c in powerless)]
        self.skip(why, *powerless)

    def add_streams(self, verdict: StreamVerdict, sets_power: bool) -> None:
        self.add(STREAM_CHECKS, verdict.finding)
        if sets_power:
            self.pooled_correlation = verdict.pooled_correlation
            self.pair_correlation = verdict.pair_correlation or 1.0

    def report(self, subject: str, device: str, finished: bool, data: dict[str, Any]) -> Report:
        report = Report(
            "audit", subject, device, self._with_rare(self._ordered()), list(self.checked)
        )
        report.findings += sorted(self.remarks, key=lambda f: f.severity == "note")
        report.not_checked = dict(self.not_checked)
        if refusal := self.findings.get(NOT_EMULATED.code):
            report.reason = refusal.message
        elif not finished:
            report.reason = "The audit has not finished."
        elif not self.smallest_bias <= CONCLUSIVE_BIAS:
            report.reason = f"{self.draws:,} draws cannot rule out a bias of {CONCLUSIVE_BIAS}."
        elif self.lacks_rounds:
            report.reason = "There was time for too few calls to judge the streams."
        # Three expected hits are missed once in twenty.
        rarest = min(1.0, 3 / self.draws_with_zeros) if self.draws_with_zeros else None
        power = {
            "bias": self.smallest_bias,
            "impossible_action": rarest,
            "correlation": self.pair_correlation,
            "pooled_correlation": self.pooled_correlation,
        }
        report.data = {"draws": self.draws, "power": power, **data}
        if finished and report.verdict != "fail" and not refusal:
            if report.reason and self.enough:
                report.reason += " --{} {} should be enough.".format(*self.enough)
                report.data["enough"] = dict([self.enough])
            report.findings.append(_power_note(report, rarest, self))
        return report

    def _with_rare(self, findings: list[Finding]) -> list[Finding]:
        """Adds `rare` as the proof of a finding with its code, or else as the last error.

        A sampler that draws from quite another distribution has that as the cause of `rare` too.
        """
        if not (rare := self.rare):
            return findings
        for at, seen in enumerate(findings):
            if seen.code == rare.code:
                message = f"{rare.message} It also happens by chance. {seen.message}"
                proved = replace(rare, message=message, evidence=seen.evidence | rare.evidence)
                return [*findings[:at], proved, *findings[at + 1 :]]
        for at, seen in enumerate(findings):
            if seen.code == BIAS.code and seen.evidence.get("largest", 0) > _GROSS_BIAS:
                return [*findings[:at], _fold(seen, [rare]), *findings[at + 1 :]]
        return sorted([*findings, rare], key=lambda f: f.severity != "error")

    def _ordered(self) -> list[Finding]:
        """Puts the root cause first, with what it also upsets folded into its evidence."""
        left = dict(self.findings)

        def take(*checks: Check) -> list[Finding]:
            return [left.pop(check.code) for check in checks if check.code in left]

        stopped = take(OUT_OF_BOUNDS, UNWRITTEN_OUTPUT, BARRIER, RACE, CRASH, HANG)
        stopped += take(BAD_OUTPUT, CHANGES_INPUT)
        streams = take(FROZEN, DUPLICATE, SHIFTED, SERIAL, CORRELATED)
        stray, impossible = take(OUT_OF_RANGE), take(IMPOSSIBLE_ACTION)
        bias, tail = take(BIAS), take(TAIL)
        found = bias[0].evidence if bias else {}
        size, explained = found.get("largest", 0), found.get("cause") not in _MILD_CAUSES
        # Memory in a stream cannot move pooled frequencies far; a wrong row can look like memory.
        only_memory = [f.evidence.keys() >= {"lag"} and f.code == SERIAL.code for f in streams]
        if size > _WRONG_DISTRIBUTION and only_memory == [True]:
            causes = [bias + impossible + tail + streams, stray]
        elif streams:
            # Shared randomness upsets frequencies, but cannot make an impossible action.
            causes = [streams + bias + tail, stray + impossible]
        elif stray:
            causes = [stray + impossible + bias + tail + take(LOG_PROB)]
        elif explained or (size > _GROSS_BIAS and not impossible):
            causes = [bias + impossible + tail + take(LOG_PROB)]
        elif size < _COARSE_BIAS:
            causes = [impossible + tail + bias]
        else:
            causes = [impossible + bias + tail]
        folded = [_fold(first, rest) for first, *rest in filter(None, causes)]
        return stopped + folded + sorted(left.values(), key=lambda f: f.severity != "error")


def _fold(cause: Finding, consequences: list[Finding]) -> Finding:
    also = [{"code": finding.code, "message": finding.message} for finding in consequences]
    also = cause.evidence.get("consequences", []) + also
    explanation = next((f for f in consequences if f.evidence.get("cause") == "epsilon"), None)
    if explanation and cause.code == IMPOSSIBLE_ACTION.code:
        cause = replace(
            cause, message=f"{cause.message} {explanation.message}", fix=explanation.fix
        )
    return replace(cause, evidence={**cause.evidence, "consequences": also}) if also else cause


def _power_note(report: Report, rarest: float | None, evidence: Evidence) -> Finding:
    caught = [f"a bias of {evidence.smallest_bias:.2g} in one probability"]
    if evidence.bias_in_other_rows:
        caught[0] += f" of the row drawn most, and of {evidence.bias_in_other_rows:.2g} in the rest"
    if rarest:
        caught.append(f"an impossible action once in {round(1 / rarest):,} draws")
    if evidence.pair_correlation < 1:
        caught.append(f"a correlation of {evidence.pair_correlation:.2g} between any two threads")
    if evidence.pooled_correlation < 1:
        caught.append(f"a correlation of {evidence.pooled_correlation:.2g} that all threads share")
    message = f"With {evidence.draws:,} draws, 19 audits in 20 would catch: {'; '.join(caught)}."
    more = "raise {} to {}".format(*evidence.enough) if evidence.enough else "make more draws"
    fix = "" if report.conclusive else f"That is too few for a verdict: {more}."
    return POWER.note(message, fix)
