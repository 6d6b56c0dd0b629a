"""The record that a running kernel shares with Python, and the places in it that events refer to.

There is one in the process, so that compiled code can hold its address as a constant.
"""

from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from workbench.core.findings import Where
from workbench.cuda.machine import MAX_BLOCK, SHARED_BYTES

WARP = 32
MOST_WORDS, MOST_ARRAYS = 512, 128  # A GPU takes 4 KB of arguments.
CELLS = 2**17

READ, WRITE, ATOMIC = ACCESSES = range(3)
ENDED, READY, AT_BARRIER, IN_WARP = range(4)
BALLOT, MATCH, PRESENT = -1, -2, -3
"""What a warp operation may ask for, if not for the value of a lane."""
UNSET, ABSENT_LANE, SPARE, DIVERGED, RACES = range(5)
"""The kinds of notice. From `RACES` on, there is one for each pair of accesses."""


def _record(words: str, **others: Any) -> np.dtype[Any]:
    fields = [(name, np.int64) for name in words.split()]
    return np.dtype([*fields, *others.items()], align=True)


_CONTEXT = (np.int64, (3,))  # where to resume, the stack pointer, and the frame pointer
_THREAD = _record(
    "status site line wrote warp_met_at mask value source result present", context=_CONTEXT
)
_CELL = _record("address", visits=(_record("time thread site"), (len(ACCESSES),)))
_NOTICE = _record("site thread other_site other_thread value")
_LAYOUT = _record(
    # The launch.
    "blocks block_size dynamic_bytes careful shared array_count "
    # The running thread: its block, its place in that, its line in the kernel's own function, and
    # whether it has stored anything.
    "block_number thread line wrote "
    # The watch for hangs: loop turns until the next look at the clock, and that clock's readings.
    "fuel patience timed_block timed_from polled "
    # A clock that orders accesses. It ticks whenever threads have waited for each other.
    "now launched_at block_met_at fenced_at "
    # Random numbers: how many were drawn, which to replace by what, and where that was done.
    "drawn chosen chosen_bits chosen_site seeding_site "
    # The fault that ended the launch, and the array that it is about.
    "site address noticed",
    index=(np.int64, (32,)),
    shape=(np.int64, (32,)),
    grid=(np.int64, (3,)),
    block=(np.int64, (3,)),
    scheduler=_CONTEXT,
    arguments=(np.int64, (MOST_WORDS,)),
    array_bounds=(np.int64, (MOST_ARRAYS, 2)),
    notices=(_NOTICE, (RACES + len(ACCESSES) ** 2,)),
    threads=(_THREAD, (MAX_BLOCK,)),
    shared_set_by=(np.int64, (2 * SHARED_BYTES,)),
    cells=(_CELL, (CELLS,)),
)

STATES = np.zeros(1, _LAYOUT)
STATE: Any = STATES[0]
STATE_TYPE = numba.from_dtype(_LAYOUT)
SHARED = np.zeros(2 * SHARED_BYTES, np.uint8)
"""The running block's shared memory: the static arrays, and from the middle on the dynamic one."""
STATE["shared"] = SHARED.ctypes.data


@dataclass(frozen=True)
class Site:
    """One operation in the user's code. Compiled code knows it by its number."""

    where: Where
    kind: str
    name: str = ""
    """The array, as that line calls it; or the function, or the exception."""
    access: int = READ
    axes: tuple[bool, ...] = ()
    """For each axis of the array, whether the index has a number there."""
    generator: bool = False
    """Whether the array holds the states of generators."""


@dataclass
class Program:
    """What is learnt about a kernel and its device functions as they are compiled."""

    sites: list[Site] = field(default_factory=lambda: [Site(Where(), "none")])
    """0 stands for no site."""
    shared_bytes: int = 0
    local_bytes: int = 0
    waits: bool = False
    """Whether it has barriers or warp operations."""
    fences: bool = False
    refusal: tuple[str, Where] | None = None
    entry: int = 0
    """The address of a function that runs the grid, or if it `waits`, the life of one fiber."""


@register_jitable
def notice(state: Any, kind: int, site: int, thread: int, other: Any, value: int) -> None:
    """Keeps the first event of each kind. `other` is a second site and thread."""
    kept = state.notices[kind]
    if not kept.site:
        kept.site, kept.thread, kept.value, state.noticed = site, thread, value, 1
        kept.other_site, kept.other_thread = other
