"""What a contest needs from its subject."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from workbench.core.findings import Finding
from workbench.timing.cases import Contender
from workbench.timing.contest.standing import Size, Standing


class UntimedError(Exception):
    """The subject cannot be timed at this size. The message follows "not timed: "."""

    def __init__(self, why: str, finding: Finding | None = None) -> None:
        super().__init__(why)
        self.finding = finding


class Entrant(ABC):
    """The subject of a contest, once it is loaded."""

    sizes: list[Size]

    @abstractmethod
    def qualify(self, standing: Standing) -> Iterator[None]:
        """Checks it before any timing, and notes what a reader of its times must know."""

    @abstractmethod
    def enter(self, size: Size, name: str) -> tuple[Contender, float]:
        """Prepares calls at that size and makes the first. Returns them, and that one's seconds."""

    def leave(self) -> None:  # noqa: B027
        """Ends the calls at that size. Like `enter`, it raises if their times do not count."""

    def close(self) -> None:  # noqa: B027
        """Ends any process that it has started."""
