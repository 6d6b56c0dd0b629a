"""Where a NaN or an infinity came from, and the lines that it has passed since."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from workbench.core.common_checks import INF, NAN
from workbench.watching.sites import Site

Kind = Literal["nan", "inf"]
Stage = Literal["env", "forward", "backward", "optimizer", "network"]

MAX_HOPS = 10
MAX_INDICES = 16
WORDS = {"nan": "NaN", "inf": "Infinity"}
CHECKS = {"nan": NAN, "inf": INF}


class Explanation(NamedTuple):
    """Why a value became non-finite, how to mend that, and the figures that show it."""

    why: str
    fix: str
    evidence: dict[str, Any]


@dataclass(eq=False)
class Origin:
    """The operation or line at which a non-finite value first appeared."""

    stage: Stage
    kind: Kind
    step: int
    site: Site
    op: str | None
    explain: Callable[[], Explanation]
    """Called only once the value matters: reading it from a GPU is slow."""
    located: bool = True
    """False if `site` is only where the value was first seen."""
    intended: bool = False
    """An infinity that was written on purpose, or that serves as a mask."""
    literal: bool = False
    """It was written as a constant, or came as one of Python's numbers."""
    replaced_at: Site | None = None
    absorbed: bool = False
    """An operation such as tanh made it finite again, without selecting it away."""
    cause: "Origin | None" = None
    """The intended infinity that this NaN came from."""
    tensors: dict[str, Any] = field(default_factory=dict)
    """The operation's inputs and output, for the flight recorder."""


class Taint(NamedTuple):
    """Marks a non-finite value with its origin, and with each line and operation since."""

    origin: Origin
    hops: tuple[tuple[Site, str], ...] = ()

    def through(self, site: Site, op: str) -> "Taint":
        """One hop for each line that it passes, up to a limit."""
        if len(self.hops) >= MAX_HOPS or site[:2] == (self.hops[-1][0] if self.hops else ())[:2]:
            return self
        seen = {self.origin.site.key, *(earlier.key for earlier, _ in self.hops)}
        return self if site.key in seen else Taint(self.origin, (*self.hops, (site, op)))
