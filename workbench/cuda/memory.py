"""Refusing work that would not fit in memory, before anything is allocated."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.core.errors import InputError, SettingError

if TYPE_CHECKING:
    from workbench.cuda.backend import Backend


@dataclass
class Ration:
    """A guest's limit, and the sum of the estimates that were held against it."""

    most: int
    claimed: int = 0


_ration: ContextVar[Ration | None] = ContextVar("ration", default=None)


@contextmanager
def rationing(ration: Ration) -> Iterator[None]:
    token = _ration.set(ration)
    try:
        yield
    finally:
        _ration.reset(token)


def memory_limit(backend: "Backend") -> int:
    """Half of what is free, or less if WORKBENCH_MEMORY_LIMIT (in MB) says so."""
    limit = backend.free_memory() // 2
    text = os.environ.get("WORKBENCH_MEMORY_LIMIT", "").strip()
    if not text:
        return limit
    try:
        megabytes = float(text)
    except ValueError:
        megabytes = math.nan
    if not 0 < megabytes < math.inf:
        raise InputError(f"WORKBENCH_MEMORY_LIMIT must be a number of megabytes, not {text!r}.")
    return min(limit, int(megabytes * 1e6))


def require_memory(backend: "Backend", needed: int, what: str, setting: str) -> None:
    """Refuses work that needs too many bytes. `setting` is the one that the user should lower."""
    limit, whose = memory_limit(backend), f"on {backend.label}"
    if ration := _ration.get():
        ration.claimed += needed
        if ration.most < limit:
            limit, whose = ration.most, "for a guest"
    if needed > limit:
        raise SettingError(
            setting,
            f"{what} would need about {_size(needed)} of memory; "
            f"the limit {whose} is {_size(limit)}.",
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
