"""The ways to read some bytes as numbers, and how natural each one's numbers look.

A reading costs the bits that would describe its numbers. Under the right type the exponents
cluster; under a wrong one random mantissa bits land in them, and they cost more.
"""

from functools import cached_property

import numpy as np

from workbench.formats.elements import Element
from workbench.formats.stored import Array

_FLOATS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}  # Bits of mantissa.
CANDIDATES = tuple(
    Element.named(name, big_endian)
    for big_endian in (False, True)
    for name in ("float32", "float64", "int32", "int64", "float16", "bfloat16", "int16")
)
_SMALL = 2**16


def is_judged(element: Element) -> bool:
    return element.name in _FLOATS or element.name in ("int32", "int64", "uint32", "uint64")


class Reading:
    def __init__(self, content: bytes, element: Element) -> None:
        self.element = element
        stored = element.from_bytes(content)
        self.values: Array = element.values(stored).astype(np.float64)
        self.bits = stored.view(f"{stored.dtype.str[0]}u{element.width}").astype(np.uint64)
        self.counts_up = False
        """Set for integers that only rise, as clocks and counters do."""
        self._nonzero: Array = self.values != 0
        self._mantissa_bits = _FLOATS.get(element.name, 0)

    @cached_property
    def exponents(self) -> Array:
        """log₂ of each finite magnitude above 0."""
        return np.asarray(np.log2(np.abs(self.values[self._nonzero & np.isfinite(self.values)])))

    @cached_property
    def spread(self) -> float:
        return float(self.exponents.std()) if len(self.exponents) else 0.0

    @cached_property
    def _impossible(self) -> Array:
        """Subnormals, and NaN with a payload: arithmetic hardly ever leaves either."""
        if not self.element.is_float:
            return np.zeros(len(self.values), bool)
        payload = self.bits & np.uint64((1 << self._mantissa_bits - 1) - 1) != 0
        smallest = {"float64": 2.0**-1022, "float16": 0}.get(self.element.name, 2.0**-126)
        odd: Array = np.isnan(self.values) & payload
        return np.asarray(odd | (self._nonzero & (np.abs(self.values) < smallest)))

    @property
    def impossible(self) -> float:
        return float(self._impossible.sum() / max(self._nonzero.sum(), 1))

    @cached_property
    def wild(self) -> float:
        """The share of the values, zeros aside, of a size that data seldom has."""
        size = np.abs(self.values)
        if self.element.is_float:
            far = np.isfinite(size) & self._nonzero & ((size < 1e-15) | (size > 1e15))
        else:
            far = size >= {2: 2**13, 4: 2**23}.get(self.element.width, 2**31)
        return float((far | self._impossible).sum() / max(self._nonzero.sum(), 1))

    @property
    def is_tame(self) -> bool:
        widest = 4.5 if self.element.name == "float16" else 12
        finite = np.isfinite(self.values).mean()
        return bool(self.wild <= 0.05 and self.spread <= widest and finite > 0.5)

    @property
    def is_simple(self) -> bool:
        """Small whole numbers, or short decimals."""
        sizes = np.abs(self.values[self._nonzero])
        short = np.abs(np.round(sizes, 2) - sizes) <= 1e-7 * sizes
        return bool(len(sizes) and (short & (sizes < _SMALL)).all())

    @property
    def is_telling(self) -> bool:
        """Too simple for chance."""
        return self.is_simple and (1 in np.abs(self.values) or len(np.unique(self.exponents)) >= 3)

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.round(self.values)).all())

    @cached_property
    def cost(self) -> float:
        """In bits for each byte."""
        ordinary = self._nonzero & np.isfinite(self.values)
        kinds = np.where(ordinary, self.values < 0, 2 + self._nonzero)
        total = _entropy(kinds) * len(kinds) + 12.0 * self._impossible.sum()
        total += self._mantissa_bits * (self._impossible & ~ordinary).sum()
        if len(exponents := np.floor(self.exponents)):
            centre = np.median(exponents)
            scatter = np.abs(exponents - centre).mean()
            total += len(exponents) * (
                np.log2(1 + 2 * np.e * scatter) + max(0, abs(centre) - 30) / 30
            )
            if self.element.is_float:
                bits = self.bits[ordinary] | np.uint64(1 << self._mantissa_bits)
                used = self._mantissa_bits - np.log2((bits & (~bits + np.uint64(1))).astype(float))
                # Short mantissas, as whole numbers have, cost less; long ones cost no more.
                short = np.maximum(used - 1, 0).sum() + _entropy(used.astype(int)) * len(used)
                total += min(short, self._mantissa_bits * len(used))
            else:
                total += exponents.sum()
        return float(total / max(len(self.values) * self.element.width, 1))

    def lane(self, number: int, lanes: int) -> "Reading":
        """Every value that lies in one part of a wider element."""
        stored = self.bits[number::lanes].astype(
            f"{self.element.storage.str[0]}u{self.element.width}"
        )
        return Reading(stored.tobytes(), self.element)


def _entropy(symbols: Array) -> float:
    counts = np.bincount(symbols)
    shares = counts[counts > 0] / len(symbols)
    return float(-(shares * np.log2(shares)).sum())
