"""How much memory a dataset may take. Readers ask before they allocate."""

from workbench.core.errors import InputError
from workbench.core.memory import free_memory

ROW_BYTES = 64
"""What a row takes apart from its observations: indices, action, reward and flags."""


class TooLargeError(InputError):
    """A dataset that may be sound, but does not fit."""


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        free = free_memory() // 2
        self._limit, self._spent = min(limit or free, free), 0

    def spend(self, count: int) -> None:
        self._spent += count
        if self._spent > self._limit:
            raise TooLargeError(
                f"it needs at least {self._spent / 1e6:,.0f} MB of memory; "
                f"the limit is {self._limit / 1e6:,.0f} MB."
            )
