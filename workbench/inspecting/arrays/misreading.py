"""Whether an array's bytes hold another type, or another byte order, than it says.

The same bytes are read as each candidate type. A reading costs the bits that would describe its
numbers. Under the right type the exponents cluster; under a wrong one random mantissa bits land in
them, and they cost more.
"""

import math
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workbench.core.findings import Severity
from workbench.formats.elements import Element
from workbench.formats.stored import Array, Stored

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
    """A reading is some bytes taken as one type, with measures of how natural its numbers look."""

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
    def extreme(self) -> float:
        """The share of the values, zeros aside, of a size that data seldom has."""
        size = np.abs(self.values)
        if self.element.is_float:
            far = np.isfinite(size) & self._nonzero & ((size < 1e-15) | (size > 1e15))
        else:
            far = size >= {2: 2**13, 4: 2**23}.get(self.element.width, 2**31)
        return float((far | self._impossible).sum() / max(self._nonzero.sum(), 1))

    @property
    def is_plausible(self) -> bool:
        widest = 4.5 if self.element.name == "float16" else 12
        finite = np.isfinite(self.values).mean()
        return bool(self.extreme <= 0.05 and self.spread <= widest and finite > 0.5)

    @property
    def is_simple(self) -> bool:
        """Whether the numbers are small and whole, or short decimals."""
        sizes = np.abs(self.values[self._nonzero])
        short = np.abs(np.round(sizes, 2) - sizes) <= 1e-7 * sizes
        return bool(len(sizes) and (short & (sizes < _SMALL)).all())

    @property
    def is_too_simple(self) -> bool:
        """Whether the numbers are too simple to have come about by chance."""
        return self.is_simple and (1 in np.abs(self.values) or len(np.unique(self.exponents)) >= 3)

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.round(self.values)).all())

    @cached_property
    def cost(self) -> float:
        """The bits that it takes to describe the numbers, for each byte of them."""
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


# Large integers
#
# Ids or timestamps near 10⁹ have the very bits of ordinary floats of one sign. Their spread tells
# them apart. Above each power of 2 a float's steps double, so numbers that are spread smoothly as
# floats are spread in jumps as integers, and the other way round.

_CLEARLY_FLOATS, _CLEARLY_INTEGERS = 5, -2  # Logarithms of a ratio of likelihoods.

_LIKELY_FLOATS = 1.5
_TIGHT, _LOOSE = 0.02, 0.15  # Widths of a cluster, in powers of 2.

Fit = Literal["declared", "either", "likely other", "other"]
"""Which reading fits: the declared one, or the other."""


def floats_or_integers(floats: Array, integers: Array) -> Fit:
    """Says which of two readings fits bytes that are declared as integers."""
    floats = np.unique(floats[np.isfinite(floats) & (floats != 0)])  # A repeat is no evidence.
    sizes, integers = np.abs(floats), np.unique(integers[integers != 0])
    if len(sizes) < 2:
        return "other"
    fractions, powers = np.frexp(sizes)
    bits = powers + 2 * fractions  # As the integers are, in units of one power of 2.
    width = _width_of_clusters(np.sort(bits))
    if width < _TIGHT:
        return "declared"
    if floats[0] < 0 < floats[-1]:
        return "other"
    if width < _LOOSE:
        return "either"
    if (span := np.ptp(bits)) < 1.5 and _is_at_a_round_number(integers, digits=2):
        return "declared"
    if not span:
        return "either"
    against = _fit(bits) - (powers - 1).sum() * math.log(2)
    by_value = _fit(sizes) - against
    odds = max(by_value, _fit(np.log(sizes)) - np.log(sizes).sum() - against)
    # Ids fill their range evenly, where measurements thin out towards its ends.
    tapers = span > 0.25 and span > 3.9 * bits.std()
    doubt: Fit = "likely other" if odds > _LIKELY_FLOATS or tapers else "either"
    if _is_flat_or_normal(bits):
        if odds > _CLEARLY_FLOATS:
            return "other"
        is_round = _is_at_a_round_number(integers, digits=1)
        return "declared" if odds < _CLEARLY_INTEGERS or is_round else doubt
    # Neither spread describes them, so only long odds count against ids that start at 10⁹.
    if 0 <= integers.min() - 1e9 < 1e6 and by_value < _CLEARLY_FLOATS + 0.1 * len(bits):
        return "declared"
    return doubt if span < 1.5 else "other"


def _width_of_clusters(bits: Array) -> float:
    """Returns the usual width of the blocks that they lie in, as ids from several sources do.

    It is infinite unless there are several blocks, far apart, with several values in each.
    """
    gaps = np.diff(bits)
    apart = np.flatnonzero(gaps > 30 * np.median(gaps)) + 1
    blocks = [block for block in np.split(bits, apart) if len(block) > 1]
    if len(blocks) < 2 or sum(map(len, blocks)) < max(8, 0.7 * len(bits)):
        return math.inf
    widths = np.array([np.ptp(block) for block in blocks])
    if widths.sum() > 0.3 * np.ptp(np.quantile(bits, [0.03, 0.97])):
        return math.inf
    return float(np.average(widths, weights=list(map(len, blocks))))


def _is_at_a_round_number(integers: Array, digits: int) -> bool:
    low, middle, high = np.quantile(integers, [0, 0.5, 1])
    margin = (high - low) * min(0.1, max(0.05, 3 / len(integers)))
    unit = 10 ** (math.floor(math.log10(max(abs(low), abs(high)))) + 1 - digits)
    return any(abs(at - round(at / unit) * unit) <= margin for at in (low, middle, high))


def _fit(values: Array) -> float:
    """The log-likelihood of a flat or a normal spread, whichever is greater."""
    width = min(np.ptp(values), values.std() * math.sqrt(2 * math.pi * math.e))
    return float(-len(values) * np.log(width))


def _is_flat_or_normal(values: Array) -> bool:
    """Whether a uniform or a normal distribution fits, by Kolmogorov's distance."""
    values, count = np.sort(values), len(values)
    flat = (values - values[0]) / np.ptp(values)
    scores = (values - values.mean()) / (values.std() * math.sqrt(2))
    normal = (1 + np.array(list(map(math.erf, scores)))) / 2
    ranks = (np.arange(count) + 0.5) / count
    return any(np.abs(fitted - ranks).max() < 2 / math.sqrt(count) for fitted in (flat, normal))


# Choosing among readings

_WINDOWS, _WINDOW_BYTES = 8, 2048
_VARIED = 8
_SEVERITIES: dict[Fit, Severity] = {"either": "note", "likely other": "warning", "other": "error"}


def sample_places(array: Stored) -> NDArray[np.int64]:
    """Returns the indices of a few runs of values, each starting on a multiple of 8 bytes."""
    length = max(1, _WINDOW_BYTES // array.element.width)
    if array.size <= _WINDOWS * length:
        return np.arange(array.size)
    starts = np.linspace(0, array.size - length, _WINDOWS).astype(np.int64) // 8 * 8
    return (starts[:, None] + np.arange(length)).ravel()


def _distinct(content: bytes) -> bytes:
    """Returns its different 8-byte words: a value that is repeated is no further evidence."""
    return np.unique(np.frombuffer(content, np.uint64, len(content) // 8)).tobytes() or content


def right_reading(
    sample: Array, declared: Element, is_typed: bool = False
) -> tuple[Element, Severity] | None:
    """Returns another type that fits: as an error if that is proven, as a note if both fit.

    `is_typed`: the file itself states the type, which then gets the benefit of the doubt.
    """
    if not is_judged(declared) or not sample.size:
        return None
    content = _distinct(sample.tobytes())
    with np.errstate(all="ignore"):
        stated = Reading(content, declared)
        stated.counts_up = bool((sample[1:] >= sample[:-1]).all())
        others = [
            Reading(content, e) for e in CANDIDATES if e != declared and e.width <= len(content)
        ]
        fitting = [other for other in others if _explains(other, stated)]
        if fitting:
            best = min(fitting, key=_adjusted_cost)
            fit = _better_fit(best, stated)
            element = best.element
            if f"u{element.name}" == declared.name and best.values.min() >= 0:
                element = Element.named(declared.name, element.byte_order == "big")
            fit = "likely other" if fit == "either" and not is_typed else fit
            return None if fit == "declared" else (element, _SEVERITIES[fit])
        is_half = declared.is_float and declared.width == 2
        if is_half and (half := _other_half(sample.tobytes(), declared)):
            return half[0], "error" if half[1] else "warning"
    return None


def rank_guesses(sample: Array, size: int, big_endian: bool | None) -> list[Element]:
    """The plausible types of `size` untyped bytes, the likeliest first."""
    content = _distinct(sample.tobytes())
    order = {None: ("little", "big"), True: ("big",), False: ("little",)}[big_endian]
    whole = [e for e in CANDIDATES if size % e.width == 0 and e.byte_order in order]
    with np.errstate(all="ignore"):
        readings = [Reading(content, element) for element in whole]
        # Random bytes cost 8 bits each, however they are read.
        plausible = [
            r for r in readings if r.is_plausible or (len(content) >= 256 and r.cost < 7.6)
        ]
        ranked = [reading.element for reading in sorted(plausible, key=_adjusted_cost)]
    better = ranked and right_reading(ranked[0].from_bytes(sample.tobytes()), ranked[0])
    if better and better[0] in whole:
        return [better[0], *(element for element in ranked if element != better[0])]
    return ranked


def _adjusted_cost(reading: Reading) -> float:
    """Returns its cost, adjusted so that the commoner type wins where the bytes leave it open."""
    element = reading.element
    rarity = 0.15 * (element.width == 2) + 0.05 * (element.byte_order == "big")
    return (
        reading.cost + rarity + 2 * reading.extreme - 0.5 * reading.is_simple - 0.03 * element.width
    )


def _explains(other: Reading, stated: Reading) -> bool:
    """Whether the declared reading looks as the other type does when it is misread.

    A lower cost is not enough: each pair of types leaves a trace of its own.
    """
    if not other.is_plausible:
        return False
    same_order = other.element.byte_order == stated.element.byte_order
    size = len(stated.values) * stated.element.width
    gain = (stated.cost - other.cost) * size
    if stated.element.is_float and not other.element.is_float:
        narrow = other.element.width == 2 and stated.element.width > 2
        return same_order and not narrow and stated.impossible >= 0.4 and gain > -size
    if not stated.element.is_float:
        return _explains_integers(other, stated, gain)
    lanes = other.element.width // stated.element.width
    if lanes == 1 and other.element.name != stated.element.name:
        return False  # Bits cannot tell the two 16-bit types apart; `_other_half` can.
    if lanes > 1:
        low = stated.lane(0 if other.element.byte_order == "little" else lanes - 1, lanes)
        if same_order and not low.bits.any():
            # Whole numbers have no low bits: 1.0, 2.0 and 3.0 read as 0, 1.875, 0, 2, 0, 2.125.
            return other.is_too_simple and other.is_whole and not stated.is_simple
        if not (other.is_too_simple or _is_scattered(low)):
            return False
    shows = stated.extreme >= 0.3 or (lanes == 0 and same_order and other.lane(0, 2).bits.any())
    if shows and other.is_too_simple and other.element.width > 2 and not stated.is_simple:
        return True
    if lanes == 0:
        # Timestamps, which differ only in their last digits, have orderly low bits too.
        tops = stated.bits >> np.uint64(8 * (stated.element.width - other.element.width))
        low = other.lane(0 if other.element.byte_order == "little" else 1, 2)
        if len(np.unique(tops)) < _VARIED or len(low.exponents) < 0.25 * len(low.values):
            return False
    if len(np.unique(other.exponents)) < 4:
        return False
    return gain > (max(24, 0.1 * size) if stated.extreme >= 0.1 else max(40, 0.25 * size))


def _explains_integers(other: Reading, stated: Reading, gain: float) -> bool:
    element = other.element
    if stated.extreme < 0.5 or element.width == 2:
        return False
    if element.is_float and element.width != stated.element.width:
        if element.byte_order != stated.element.byte_order:
            return False
        if element.width == 8 and not _has_low_halves_of_doubles(stated):
            return False
    largest = np.abs(other.values).max()
    if other.is_too_simple and (element.is_float or largest < 128 or _is_dense(other.values)):
        return True
    varied = len(np.unique(other.values)) >= _VARIED
    return varied and not stated.counts_up and gain > max(40, len(stated.values))


def _has_low_halves_of_doubles(stated: Reading) -> bool:
    """Whether every other value is 0 or arbitrary. A table's column would have a usual size."""
    low = stated.lane(0 if stated.element.byte_order == "little" else 1, 2).bits
    return bool(not low.any() or np.ptp(low) > 2**31)


def _better_fit(other: Reading, stated: Reading) -> Fit:
    """Says which reading fits, since real integers can leave the trace of another type too."""
    if stated.element.is_float:
        return "other"
    if not other.element.is_float:
        return _integers_or_fields(other, stated)
    if other.is_too_simple:
        return "other"
    integers = stated.values
    if other.element.width > stated.element.width:
        integers = stated.lane(1 if stated.element.byte_order == "little" else 0, 2).values
    elif other.element.width < stated.element.width:
        # Numbers that fit in 32 bits leave the upper half of 64 empty.
        return "declared" if np.abs(integers).max() < 2**32 else "other"
    return floats_or_integers(other.values, integers)


def _integers_or_fields(other: Reading, stated: Reading) -> Fit:
    """Chooses between two integer types. Ids are often bit fields, with only the upper ones set."""
    largest = np.abs(other.values).max()
    if other.element.width < stated.element.width:
        sizes = sorted(np.abs(other.values[lane::2]).max() for lane in (0, 1))
        return "either" if sizes[1] > 3 * max(sizes[0], 1) else "other"
    if other.element.width > stated.element.width:
        return "other"
    used = int(np.bitwise_or.reduce(stated.bits))
    field = int(stated.bits.max()) // (used & -used) if used % 256 == 0 else np.inf
    if field > 2 * largest:
        return "other"
    if (stated.element.storage.kind == "u" and largest >= 32) or 4 * field < largest:
        return "declared"
    # Flags and a few actions are much commoner than so small a field.
    if largest < 8:
        return "likely other" if stated.element.storage.kind == "u" else "other"
    return "either"


def _is_dense(values: Array) -> bool:
    return bool(np.ptp(values) < 4 * len(np.unique(values)))


def _is_scattered(low: Reading) -> bool:
    """Whether the values vary as a mantissa's low bits do, when those are read as a number."""
    least = 5 if low.element.name == "float16" else 35
    return low.spread >= least and 0.05 < (low.values < 0).sum() / max(len(low.exponents), 1) < 0.95


def _other_half(content: bytes, declared: Element) -> tuple[Element, bool] | None:
    """Returns the other of float16 and bfloat16 if it fits, and whether that is certain.

    Near 0, measured data is spread evenly in value, which only the right type shows.
    """
    name = "float16" if declared.name == "bfloat16" else "bfloat16"
    element = Element.named(name, declared.byte_order == "big")
    stated, other = Reading(content, declared), Reading(content, element)
    if (
        len(np.unique(other.exponents)) < 24
        or not other.is_plausible
        or not 0.9 < other.spread < 3.5
    ):
        return None
    skew = ((other.exponents - other.exponents.mean()) ** 3).mean() / other.spread**3
    signed = 0.1 < (other.values < 0).sum() / len(other.exponents) < 0.9
    if name == "bfloat16":
        # They crowd around 1.8, with nothing near 0.
        return (
            (element, signed) if skew < -1 and other.spread > 1.2 and stated.spread < 0.45 else None
        )
    if _doubles_each_binade(other):
        return element, True
    return (element, True) if signed and skew < -0.7 else None


def _doubles_each_binade(half: Reading) -> bool:
    """Above each power of 2 a float16's steps are twice as wide, and hold twice the values."""
    eighths = np.bincount(
        (half.bits[half.values != 0] >> np.uint64(7) & np.uint64(255)).astype(int), minlength=256
    )
    above, below = eighths[8::8] + eighths[9::8], eighths[6:-8:8] + eighths[7:-8:8]
    inside = (above > 0) & (below > 0)
    count = above[inside].sum() + below[inside].sum()
    return bool(above[inside].sum() - 0.56 * count > 1.75 * np.sqrt(count))
