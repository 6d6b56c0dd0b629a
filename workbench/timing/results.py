"""The measurements that a benchmark sends to the page and the terminal."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from workbench.core.snapshots import Snapshot, duration
from workbench.timing.settings import CATEGORICAL, NORMAL, UNVALIDATED, UNVALIDATED_NORMAL


@dataclass(frozen=True)
class Timing:
    """One contender's seconds per call: the median and the quartiles over the rounds."""

    contender: str
    device: str
    median: float
    low: float
    high: float
    first_call: float

    @property
    def quartiles(self) -> str:
        return f"{duration(self.low)} – {duration(self.high)}"


@dataclass(frozen=True)
class CaseResult:
    """The timings of one piece of work, ours first, and its position in each plot."""

    work: str
    sweeps: dict[str, int]
    timings: tuple[Timing, ...]
    untimed: str = ""
    """Why the subject of a contest has no timing here. If it has one, that comes before ours."""
    size: tuple[int, ...] = ()

    def of(self, contender: str) -> Timing:
        return next(each for each in reversed(self.timings) if each.contender == contender)

    def to_dict(self) -> dict[str, Any]:
        untimed = {"untimed": self.untimed} if self.untimed else {}
        return {"work": self.work, "timings": [asdict(each) for each in self.timings], **untimed}


def validation_remark(results: Sequence[CaseResult]) -> str:
    """Says where most of a torch distribution's time goes to checking its input, if anywhere."""
    for checked, unchecked in ((CATEGORICAL, UNVALIDATED), (NORMAL, UNVALIDATED_NORMAL)):
        timed = [r for r in results if any(each.contender == checked for each in r.timings)]
        shares = {
            r.work: 1 - r.of(unchecked).median / r.of(checked).median
            for r in timed
            if r.of(unchecked).high < r.of(checked).low
        }
        if mostly := [work for work, share in shares.items() if share > 0.5]:
            worst = max(mostly, key=shares.__getitem__)
            return (
                f"At {len(mostly)} of {len(timed)} sizes, `{checked}`'s time is mostly its "
                f"validation: {shares[worst]:.0%} in {worst}. `validate_args=False` turns that off."
            )
    return ""


@dataclass(frozen=True)
class Comparison:
    """Our timing of one piece of work, beside a rival's."""

    work: str
    ours: Timing
    theirs: Timing

    @property
    def ratio(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def rival(self) -> str:
        elsewhere = self.theirs.device != self.ours.device
        return self.theirs.contender + (f" on {self.theirs.device.split()[0]}" if elsewhere else "")

    @property
    def speed(self) -> str:
        """How many times faster or slower ours is."""
        return f"{self.ratio:.1f}× faster" if self.ratio >= 1 else f"{1 / self.ratio:.1f}× slower"


@dataclass(frozen=True)
class TimingSnapshot(Snapshot):
    """The timings so far. `progress` runs from 0 to 1."""

    progress: float
    threads: int
    results: tuple[CaseResult, ...]
    comparisons: tuple[Comparison, ...]
