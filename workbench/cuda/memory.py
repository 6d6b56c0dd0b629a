"""Refusing work that would not fit in memory, before anything is allocated."""

import math
import os

from workbench.cuda.target import Target
from workbench.errors import InputError, SettingError


def memory_limit(target: Target) -> int:
    """Half of what is free, or less if WORKBENCH_MEMORY_LIMIT (in MB) says so."""
    limit = target.free_memory() // 2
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


def require_memory(target: Target, needed: int, what: str, setting: str) -> None:
    """`setting` is the one that the user should lower."""
    limit = memory_limit(target)
    if needed > limit:
        raise SettingError(
            setting,
            f"{what} would need about {_size(needed)} of memory; "
            f"the limit on {target.label} is {_size(limit)}.",
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
