"""An environment's arrays, between fences that show a write past either end."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from workbench.envs.kernel.program import Layout
from workbench.errors import InputError

_FENCE_BYTES, _PAINT = 1024, 0xA5


class FencedArrays:
    def __init__(self, layouts: Mapping[str, Layout], copies: int, device: torch.device) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        self._fences: list[torch.Tensor] = []
        for name, (dtype, shape, _) in layouts.items():
            size = copies * math.prod(shape) * dtype.itemsize
            room = torch.full([size + 2 * _FENCE_BYTES], _PAINT, dtype=torch.uint8, device=device)
            before, inside, after = room.split([_FENCE_BYTES, size, _FENCE_BYTES])
            self._fences += [before, after]
            self.arrays[name] = inside.zero_().view(dtype).view(copies, *shape).detach()

    def check(self, source: Path) -> None:
        broken = (torch.stack(self._fences) != _PAINT).any(1).nonzero().flatten().tolist()
        if broken:
            name, array = list(self.arrays.items())[broken[0] // 2]
            raise InputError(
                f"{source} writes {'past the end' if broken[0] % 2 else 'before the start'} of "
                f"`{name.removeprefix('wb_final_')}`, of {array[0].numel():,} for each copy. "
                "A pointer already points at its own copy: index it from 0, or declare it larger."
            )
