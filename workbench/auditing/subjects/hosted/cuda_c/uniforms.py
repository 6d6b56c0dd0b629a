"""Uniforms that a library makes on the card for host code, with the range and grain of cuRAND's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.stand_ins import running_host
from workbench.auditing.subjects.numbers import MARGIN, WORDS, Replaced
from workbench.samplers.loading import calling_line

Floats = NDArray[Any]


def draw_uniforms(
    bits: np.random.BitGenerator,
    function: str,
    shape: Any,
    dtype: Any,
    finish: Callable[[Floats], Floats] = lambda uniforms: uniforms,
) -> Floats:
    """Returns what `finish` makes of uniforms in (0, 1]. One may be chosen, as of `function`."""
    host, dtype = running_host(), np.dtype(dtype)
    if dtype.char not in "fd":
        raise TypeError(f"{function} makes float32 or float64, not {dtype}.")
    words = bits.random_raw(count := int(np.prod(() if shape is None else shape)))
    width = 32 if dtype.char == "f" else 53
    if chosen := host.numbers.take(count):
        greatest = WORDS - (1 if width == 32 else round(MARGIN * WORDS))
        words[chosen.number] = min(chosen.word, greatest) * WORDS
    step = dtype.type(2.0**-width)
    with np.errstate(all="ignore"):
        values = finish(
            (words >> np.uint64(64 - width)).astype(dtype) * step + step / dtype.type(2)
        )
    if chosen:
        value = float(values[chosen.number])
        host.numbers.replaced = Replaced(function, value, calling_line(), width)
    return values.reshape(() if shape is None else shape)
