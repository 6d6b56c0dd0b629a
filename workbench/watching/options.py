"""How to watch. The host of a run hands these to its processes as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    """The settings of one watched run."""

    keep_going: bool = False
    trace_from: int | None = None
    """The optimiser step from which everything is traced."""
    arguments: list[str] = field(default_factory=list)
    """What would follow `python`, or `--` and a whole command; empty in `workbench.watch()`."""
    ignore: list[str] = field(default_factory=list)
    """Codes whose findings become notes."""
    announces: bool = True
    """Whether findings are printed as they are found, and a block's report at its end."""
    seeds: dict[str, Any] | None = None
    """Those of the run that is being replayed. The host has them for each process."""
    stop_after: int | None = None
    """The optimiser step beyond which a replay has nothing more to find."""
    group: tuple[str, int, int] | None = None
    """In a distributed job: the common run folder, this rank, and the number of ranks."""


STOPPED = 1
"""The exit status of a script that was stopped."""


class Stop(SystemExit):
    """Ends training. A loop's own `except Exception` lets it through, and nobody prints it."""

    def __init__(self) -> None:
        super().__init__(STOPPED)

    def __reduce__(self) -> tuple[Any, ...]:
        return SystemExit, (STOPPED,)  # A pool may hand it to a process without this module.
