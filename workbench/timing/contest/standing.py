"""How a contest stands, and the report and the table that follow from that."""

from dataclasses import dataclass, field, replace
from typing import Literal

from workbench.core.findings import Finding, Report, by_severity
from workbench.core.snapshots import counted, duration
from workbench.reporting.results import Table
from workbench.timing.contest.answer import compared, sweep_sentence
from workbench.timing.results import CaseResult, TimingSnapshot, validation_remark
from workbench.timing.settings import (
    BY_ACTIONS,
    BY_COMPONENTS,
    BY_ENVS,
    BY_THREADS,
    CATEGORICAL,
    GYMNASIUM,
    NORMAL,
    OURS,
    TORCH_CUMSUM,
    TORCH_RANDN,
)

Kind = Literal["categorical", "continuous", "environment"]
Size = tuple[int, ...]
"""Environments, agents and actions; or of an environment, only the first."""

SWEPT_ROWS, SWEPT_WIDTH = 10_000, 4
"""What stays fixed while the other grows."""

_RIVALS = {
    "categorical": ("torch's cumulative sum", TORCH_CUMSUM, CATEGORICAL, OURS),
    "continuous": ("torch's randn", TORCH_RANDN, NORMAL, OURS),
    "environment": ("Gymnasium's CartPole", GYMNASIUM, OURS),
}
"""The answer's rival in words, and then the table's, of which that is the first."""


@dataclass
class Standing:
    """All that is known of a contest so far. It outlives the process of a subject that crashes."""

    target: str
    name: str
    """The subject, as the plots and tables call it."""
    kind: Kind
    hardware: str = ""
    device: str = "unknown"
    why_not_gpu: str = ""
    threads: int = 1
    left: list[Size] = field(default_factory=list)
    results: list[CaseResult] = field(default_factory=list)
    """In each, the subject's timing comes first, unless it is `untimed`."""
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    fault: str = ""
    """What is wrong with the subject's draws, in words that can follow its name."""
    doing: str = ""
    finished: bool = False

    def add(self, *findings: Finding) -> None:
        """Keeps the first finding of each code."""
        for found in findings:
            if all(found.code != known.code for known in self.findings):
                self.findings.append(found)

    @property
    def label(self) -> str:
        return self.name + " (wrong)" * bool(self.fault)

    @property
    def axes(self) -> list[str]:
        if self.kind == "environment":
            return [BY_ENVS]
        return [BY_THREADS, BY_ACTIONS if self.kind == "categorical" else BY_COMPONENTS]

    def case(self, size: Size) -> CaseResult:
        """Returns a case without timings: its name, and its place in each plot."""
        if self.kind == "environment":
            return CaseResult(f"Step, {counted(size[0], 'environment')}", {BY_ENVS: size[0]}, ())
        rows, width = size[0] * size[1], size[2]
        sweeps = {self.axes[1]: width} if rows == SWEPT_ROWS else {}
        sweeps |= {BY_THREADS: rows} if width == SWEPT_WIDTH or not sweeps else {}
        return CaseResult("Sample " + "×".join(map(str, size)), sweeps, (), size=size)

    @property
    def answer(self) -> str:
        """One sentence on the subject's speed, which begins with its fault if it has one."""
        words, rival = _RIVALS[self.kind][:2]
        speed = next(
            filter(
                None, (sweep_sentence(self.results, self.axes, a, rival, words) for a in self.axes)
            ),
            "",
        )
        if not speed:
            why = next((result.untimed for result in self.results), "it ended while loading")
            speed = f"was not timed: {why}"
        return f"{self.name} {' and '.join(filter(None, [self.fault, speed]))}."

    @property
    def notes(self) -> list[str]:
        """What else a reader of the answer should know."""
        untimed = [result for result in self.results if result.untimed]
        gap = ""
        if 0 < len(untimed) < len(self.results):
            sizes = f"{len(untimed)} of {len(self.results)} sizes"
            gap = f"It was not timed at {sizes}: {untimed[0].untimed}."
        return [*filter(None, [gap, *self.remarks, self._rate(), validation_remark(self.results)])]

    def table(self) -> Table:
        """The subject's time at each size, and how that compares with its main rivals'."""
        rivals, rows = _RIVALS[self.kind][1:], []
        for result in self.results:
            cells = [f"not timed: {result.untimed}", *[""] * len(rivals)]
            if not result.untimed:
                own = result.timings[0]
                cells = [duration(own.median), *(compared(own, result.of(r)) for r in rivals)]
            rows.append([result.work, *cells])
        task = "'s CartPole" * (self.kind == "environment")
        return Table([self.label, *(f"Against {rival}{task}" for rival in rivals)], rows)

    def snapshot(self) -> "ContestSnapshot":
        lists = {name: list(value) for name, value in vars(self).items() if type(value) is list}
        done = len(self.results)
        return ContestSnapshot(
            *(self.hardware, self.why_not_gpu, self._report(), self.doing),
            progress=1.0 if self.finished else done / max(1, done + len(self.left)),
            threads=self.threads,
            results=tuple(self.results),
            comparisons=(),
            standing=replace(self, **lists),  # type: ignore[arg-type]
        )

    def _rate(self) -> str:
        timed = [r for r in self.results if self.kind == "environment" and not r.untimed]
        if not timed:
            return ""
        rate, count = max(
            (r.sweeps[BY_ENVS] / r.timings[0].median, r.sweeps[BY_ENVS]) for r in timed
        )
        return (
            f"At best it makes {float(f'{rate:.2g}'):,.0f} steps a second, with {count:,} at once."
        )

    def _report(self) -> Report:
        report = Report("bench", self.target, self.device, by_severity(self.findings))
        report.checked = list(self.checked)
        if not self.finished:
            report.reason = "The timing has not finished."
        elif all(result.untimed for result in self.results):
            report.reason = "It was not timed."
        elif self.fault:
            report.reason = "Its draws are wrong."
        report.data = {
            **({"answer": self.answer, "notes": self.notes} if self.finished else {}),
            "contender": self.label,
            "wrong": bool(self.fault),
            "hardware": self.hardware,
            "threads": self.threads,
            "results": [result.to_dict() for result in self.results],
        }
        return report


@dataclass(frozen=True)
class ContestSnapshot(TimingSnapshot):
    standing: Standing
