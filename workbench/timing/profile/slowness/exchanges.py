"""Finds the read and the upload that an environment on the host cannot do without.

They are recognised by their data: the read that gave the action, and the upload of the observation.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from workbench.timing.profile.slowness.counts import Tally
from workbench.timing.profile.slowness.places import Place, Places
from workbench.watching.arrays import is_array, leaves

_KEPT, _COMPARED, _LARGEST_CONSTANT = 16, 8, 4096

Sketch = tuple[int, list[Any]]
"""How many numbers a value has, and the first few of them."""


class Exchanges:
    """Gives a vote at each step to the read and the upload that are most like its data."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._reads: deque[tuple[Tally, Sketch]] = deque(maxlen=_KEPT)
        self._uploads: deque[tuple[Tally, Sketch]] = deque(maxlen=_KEPT)
        self._observed: list[Sketch] = []

    def see_read(self, tally: Tally, value: Any) -> None:
        self._reads.append((tally, _sketch(value)))

    def see_upload(self, tally: Tally, data: Any) -> None:
        self._uploads.append((tally, sketch := _sketch(data)))
        tally.shapes.add(tuple(getattr(data, "shape", sketch[:1])))

    def see_step(self, action: Any, result: Any) -> bool:
        """Returns whether the environment is on the host, though a wrapper may give tensors."""
        observation = result[0] if isinstance(result, tuple | list) and result else result
        parts = [value for _, value in leaves(observation, "")]
        actions = [value for _, value in leaves(action, "")]
        # A mapping may hold the whole transition, with the policy's action.
        telling = parts if isinstance(observation, Mapping) else (parts or actions)[:1]
        is_on_host = not telling or any(map(self._is_from_host, telling))
        if is_on_host:
            sent = list(map(_sketch, actions))
            # A logged float is no discrete action, even in a step whose action was random.
            is_discrete = not any(isinstance(n, float) for _, numbers in sent for n in numbers)
            _vote([r for r in self._reads if not (is_discrete and _is_one_float(r[1]))], sent)
            _vote([*self._uploads], self._observed)
            self._observed = list(map(_sketch, parts))
        self._reads.clear()
        self._uploads.clear()
        return is_on_host

    def forget(self) -> None:
        self._observed = []
        self._reads.clear()
        self._uploads.clear()

    def _is_from_host(self, tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or (self._places.device and tensor.is_cpu):
            return True
        return self._places.of(tensor).place in (Place.HOST, Place.UPLOADED)


def _vote(candidates: list[tuple[Tally, Sketch]], wanted: list[Sketch]) -> None:
    """Equal numbers count most, then an equal size. Of equals, the latest wins."""
    if candidates:
        sizes = {size for size, _ in wanted}
        tally, sketch = max(reversed(candidates), key=lambda c: (c[1] in wanted, c[1][0] in sizes))
        tally.likeliest += 1
        tally.matches += sketch in wanted


def _is_one_float(sketch: Sketch) -> bool:
    return sketch[0] == 1 and any(isinstance(number, float) for number in sketch[1])


def _sketch(value: Any, most: int = _COMPARED) -> Sketch:
    """A device's tensor is not read, so only its size is known."""
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, NotImplementedError):  # It may be sparse, or inside `vmap`.
            numbers = value.detach().reshape(-1)[:most].tolist() if value.is_cpu else []
            return value.numel(), numbers
        return 0, []
    if is_array(value):
        return value.size, value.flat[:most].tolist()
    if isinstance(value, list | tuple):
        parts = [_sketch(each, most) for each in value[:most]]
        numbers = [number for _, some in parts for number in some]
        return len(value) * parts[0][0] if parts else 0, numbers[:most]
    return 1, [value]


def fingerprint(data: Any) -> int | None:
    """Stands for an upload's numbers. None if they are all alike, as a healthy step's rewards and
    end flags often are for long, or if they are too many to compare.
    """
    size, numbers = _sketch(data, _LARGEST_CONSTANT)
    is_varied = size <= _LARGEST_CONSTANT and any(each != numbers[0] for each in numbers)
    return hash(tuple(numbers)) if is_varied else None
