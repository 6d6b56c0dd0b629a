"""An environment's arrays, between fences that show a write past either end."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from workbench.core.errors import InputError
from workbench.envs.kernel.program import Layout

_FENCE_BYTES, _PAINT = 1024, 0xA5


class FencedArrays:
    """Each array's fences lie in its own storage, so they go along when that is copied or moved."""

    def __init__(self, layouts: Mapping[str, Layout], copies: int, device: torch.device) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        for name, (dtype, shape, _) in layouts.items():
            size = copies * math.prod(shape) * dtype.itemsize
            room = torch.full([size + 2 * _FENCE_BYTES], _PAINT, dtype=torch.uint8, device=device)
            inside = room[_FENCE_BYTES:-_FENCE_BYTES]
            self.arrays[name] = inside.zero_().view(dtype).view(copies, *shape).detach()

    def check(self, source: Path) -> None:
        fences = {name: _fences(array) for name, array in self.arrays.items() if _is_fenced(array)}
        broken = (torch.cat([*fences.values()]) != _PAINT).any(1).nonzero().flatten().tolist()
        if broken:
            name = list(fences)[broken[0] // 2]
            array = self.arrays[name]
            raise InputError(
                f"{source} writes {'past the end' if broken[0] % 2 else 'before the start'} of "
                f"`{name.removeprefix('wb_final_')}`, of {array[0].numel():,} for each copy. "
                "A pointer already points at its own copy: index it from 0, or declare it larger."
            )


def _is_fenced(array: torch.Tensor) -> bool:
    """It no longer is once it has been given other memory, as by `array.data = other`."""
    before = array.storage_offset() * array.element_size()
    return before == _FENCE_BYTES == array.untyped_storage().nbytes() - array.nbytes - before


def _fences(array: torch.Tensor) -> torch.Tensor:
    """The bytes before it and those after it, as two rows."""
    width = _FENCE_BYTES // array.element_size()
    return array.detach().as_strided([2, width], [width + array.numel(), 1], 0).view(torch.uint8)
