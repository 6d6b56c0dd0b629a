"""Finds accesses by two threads that nothing puts in order, and reads of unset shared memory.

Here threads take turns, so such a kernel may well give right answers; on a GPU it would not.
"""

from typing import Any

from workbench.auditing.subjects.hosted.numba.state import (
    CELLS,
    RACES,
    UNSET,
    WARP,
    WRITE,
    notice,
)
from workbench.cuda.machine import SHARED_BYTES


def watch(state: Any, address: int, size: int, access: int, changes: int, site: int) -> int:
    """Compares an access with the last of each kind to that address. Kernels call it, compiled."""
    thread = state.block_number * state.block_size + state.thread
    offset = address - state.shared
    is_shared = 0 <= offset < 2 * SHARED_BYTES
    if is_shared:
        block = (state.launched_at << 32) + state.block_number
        if access != WRITE and state.shared_set_by[offset] != block:
            notice(state, UNSET, site, thread, (0, 0), address)
        for byte in range(offset, offset + size * (access == WRITE)):
            state.shared_set_by[byte] = block
    else:
        for array in range(state.array_count):
            if state.array_bounds[array, 0] <= address < state.array_bounds[array, 1]:
                break
        else:
            return 0  # Local arrays of different threads have the same address.

    # A cell that another address takes over forgets its visits, which can only hide a race.
    cell = state.cells[(address // size + (address >> 16) * 40503) % CELLS]
    for earlier in range(3):
        visit = cell.visits[earlier]
        if cell.address != address:
            visit.time = 0
        if visit.time < state.launched_at or visit.time < state.fenced_at or visit.thread == thread:
            ordered = True
        elif visit.thread // state.block_size != state.block_number:
            ordered = is_shared
        else:
            same_warp = visit.thread % state.block_size // WARP == state.thread // WARP
            met_in_warp = same_warp and visit.time < state.threads[state.thread].warp_met_at
            ordered = met_in_warp or visit.time < state.block_met_at
        # Storing the value that is there already harms nobody.
        if not ordered and (changes if access == WRITE else earlier != access):
            other = visit.site, visit.thread
            notice(state, RACES + 3 * access + earlier, site, thread, other, address)
        if earlier == access and (ordered or access == WRITE):
            visit.time, visit.thread, visit.site = state.now, thread, site
    cell.address = address
    return 0
