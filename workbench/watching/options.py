"""How to watch. The command hands these to the script's process as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    """The settings of one watched run."""

    keep_going: bool = False
    trace_from: int | None = None
    """The optimiser step from which everything is traced."""
    arguments: list[str] = field(default_factory=list)
    """What followed `python`; empty inside `workbench.watch()`."""
    ignore: list[str] = field(default_factory=list)
    """Codes whose findings become notes."""
    announces: bool = True
    """Whether findings are printed as they are found, and a block's report at its end."""
    seeds: dict[str, Any] | None = None
    """Those of the run that is being replayed."""
    stop_after: int | None = None
    """The optimiser step beyond which a replay has nothing more to find."""
    group: tuple[str, int, int] | None = None
    """In a distributed job: the common run folder, this rank, and the number of ranks."""


class Stop(BaseException):
    """Ends training. No Exception, so that a loop's own `except Exception` lets it through."""
