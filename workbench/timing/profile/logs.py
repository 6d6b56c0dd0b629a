"""Reads what the profiled processes have written, as it grows, thread by thread."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.findings import Finding
from workbench.runs.lines import LineReader
from workbench.timing.profile.records import LOG, Place, Role, Span

Stack = tuple[Place, ...]
Where = tuple[Span, int | None]
"""A kind of span, and the number of the stack that was seen in it; None if it was not sampled."""

_MOST_SLICES, _FIRST_SLICES = 400, 20


def added(amounts: Iterable[tuple[Any, float]]) -> defaultdict[Any, float]:
    """Adds up the amounts of each key."""
    sums: defaultdict[Any, float] = defaultdict(float)
    for key, amount in amounts:
        sums[key] += amount
    return sums


@dataclass
class Slice:
    """A part of one thread's time. What of its length is not in `seconds` was the profiler's."""

    start: float
    end: float
    is_whole: bool
    """Whether an iteration ends with it."""
    is_window: bool
    counts: Counter[str]
    spans: Counter[Span]
    seconds: dict[Where, float]

    @classmethod
    def from_record(cls, stored: dict[str, Any]) -> "Slice":
        """Shares each span's exact time among its samples."""
        exact = {Span(state, then): seconds for state, then, _, seconds in stored["spans"]}
        samples = [(Span(state, then), at, weight) for state, then, at, weight in stored["samples"]]
        sampled = added((span, weight) for span, _, weight in samples)
        seconds: dict[Where, float] = {(s, None): exact[s] for s in exact.keys() - sampled.keys()}
        seconds |= {(s, at): exact[s] * weight / sampled[s] for s, at, weight in samples}
        spans = Counter({Span(state, then): count for state, then, count, _ in stored["spans"]})
        flags = stored["is_whole"], stored["is_window"]
        return cls(
            stored["start"], stored["end"], *flags, Counter(stored["counts"]), spans, seconds
        )

    @property
    def has_update(self) -> bool:
        return bool(self.counts["optimiser_steps"] or self.counts["backward_passes"])

    def absorb(self, later: "Slice") -> None:
        self.end, self.is_whole = later.end, later.is_whole
        self.counts += later.counts
        self.spans += later.spans
        self.seconds = added([*self.seconds.items(), *later.seconds.items()])


@dataclass(eq=False)
class Process:
    """What all threads of a process have in common."""

    name: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    device: dict[str, str] = field(default_factory=dict)
    slowness: dict[str, Any] = field(default_factory=dict)
    places: list[Place] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    environments: set[tuple[str, int]] = field(default_factory=set)
    """The file and first line of each function that steps one."""


@dataclass(eq=False)
class Thread:
    """One thread's time. Its first slice is its start-up, and a long run's others are joined."""

    process: Process
    name: str
    slices: list[Slice] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    callers: set[tuple[int, int]] = field(default_factory=set)
    """Each state that a hook began, with the number of the stack that called it."""
    trace: dict[str, Any] = field(default_factory=dict)

    @property
    def updates(self) -> int:
        return self.counts["optimiser_steps"] or self.counts["backward_passes"]

    def add(self, stored: dict[str, Any]) -> None:
        self.slices.append(Slice.from_record(stored))
        self.counts.update(stored["counts"])
        self.callers.update(map(tuple, stored["callers"]))
        if len(self.slices) > _MOST_SLICES:
            self._join_shortest()

    def _join_shortest(self) -> None:
        """Leaves both ends as they are, since the steady state begins and ends there."""
        slices = self.slices
        joinable = (
            at
            for at in range(_FIRST_SLICES, len(slices) - _FIRST_SLICES)
            if not (slices[at].is_window or slices[at + 1].is_window)
        )
        at = min(joinable, key=lambda at: slices[at + 1].end - slices[at].start)
        slices[at].absorb(slices.pop(at + 1))


class Logs:
    """The logs of all of a run's processes."""

    def __init__(self, meeting: Path) -> None:
        self._meeting = meeting
        self._readers: dict[Path, tuple[LineReader, Process]] = {}
        self._threads: dict[tuple[Process, int], Thread] = {}
        self.findings: list[Finding] = []
        self.notes: dict[str, None] = {}

    @property
    def threads(self) -> list[Thread]:
        return [thread for thread in self._threads.values() if thread.slices]

    def read(self) -> bool:
        """Returns whether there was anything new."""
        has_news = False
        for path in sorted(self._meeting.glob(f"*{LOG}")):
            reader, process = self._readers.setdefault(path, (LineReader(path), Process()))
            # After a damaged line, as on a full disk, the numbers of its stacks would be wrong.
            while (records := reader.read()) and not reader.damaged:
                has_news = True
                for record in records:
                    self._take(record, process)
        return has_news

    @property
    def is_damaged(self) -> bool:
        return any(reader.damaged for reader, _ in self._readers.values())

    def _take(self, record: dict[str, Any], process: Process) -> None:
        for file, line, is_users, role in record["places"]:
            process.places.append(Place(file, line, is_users, role and Role(role)))
            if is_users:
                linecache.getlines(file)  # Now, before the user edits it.
        process.stacks += [tuple(process.places[at] for at in each) for each in record["stacks"]]
        if program := record.get("program"):
            linecache.cache["<string>"] = len(program), None, program.splitlines(True), "<string>"
        vars(process).update(record.get("process", {}))
        vars(process).update({key: record[key] for key in ("device", "slowness") if key in record})
        if "environment" in record:
            process.environments.add(tuple(record["environment"]))
        if "note" in record:
            self.notes[record["note"]] = None
        if "finding" in record:
            self.findings.append(Finding.from_dict(record["finding"]))
        if "thread" in record:
            number, name = record["thread"]
            thread = self._threads.setdefault((process, number), Thread(process, name))
            thread.trace = record.get("trace", thread.trace)
            if "slice" in record:
                thread.add(record["slice"])
