"""How a GPU divides a launch among its blocks and threads."""

from typing import NamedTuple

from workbench.cuda.signature import Kernel, Rows

WARP = 32
_BLOCK = 256
# Enough to fill any card several times over. Each block costs one atomic on a single address, in
# `wb::finish`, so the blocks of a larger launch take several turns.
_MOST_BLOCKS = 4096
# A thread takes four rows of up to this many bytes, so that enough loads are under way at once.
_TINY_ROW = 32
# Of rows, in one block. With their padding, even a card with 64 KB then holds two or three blocks.
_MOST_STAGED_BYTES = 20 * 1024


class GpuLayout(NamedTuple):
    """Each team of neighbouring threads takes a tile of neighbouring items at a time."""

    block: int = _BLOCK
    team: int = 1
    tile: int = 1

    @property
    def is_staged(self) -> bool:
        """Whether a warp brings its tile's rows through shared memory: see staged_rows.cuh."""
        return self.tile > 1

    def blocks(self, count: int) -> int:
        """How many blocks a launch has. Without items it has one, which advances the counter."""
        return min(max(-(-count // (self.block // self.team * self.tile)), 1), _MOST_BLOCKS)


def gpu_layout(kernel: Kernel) -> GpuLayout:
    if kernel.warp_per_item:
        return GpuLayout(team=WARP)
    row_bytes = sum(
        rows.width * rows.dtype.itemsize
        for rows in kernel.arguments
        if isinstance(rows, Rows) and isinstance(rows.width, int)
    )
    # A staged tile has one loop, which collects faults.
    if not (row_bytes and kernel.faults) or kernel.guard or kernel.sequel:
        return GpuLayout()
    each, block = 4 if row_bytes <= _TINY_ROW else 1, _BLOCK
    while block > WARP and block * each * row_bytes > _MOST_STAGED_BYTES:
        block //= 2
    return GpuLayout(block, WARP, each * WARP)
