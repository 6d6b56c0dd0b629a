"""Whether an array's bytes hold another type, or another byte order, than it says."""

import numpy as np
from numpy.typing import NDArray

from workbench.core.findings import Severity
from workbench.formats.elements import Element
from workbench.formats.stored import Array, Stored
from workbench.inspecting.arrays.large_integers import Fit, floats_or_integers
from workbench.inspecting.arrays.readings import CANDIDATES, Reading, is_judged

_WINDOWS, _WINDOW_BYTES = 8, 2048
_VARIED = 8
_SEVERITIES: dict[Fit, Severity] = {"either": "note", "likely other": "warning", "other": "error"}


def sample_places(array: Stored) -> NDArray[np.int64]:
    """A few runs of neighbours, each starting on a multiple of 8 bytes."""
    length = max(1, _WINDOW_BYTES // array.element.width)
    if array.size <= _WINDOWS * length:
        return np.arange(array.size)
    starts = np.linspace(0, array.size - length, _WINDOWS).astype(np.int64) // 8 * 8
    return (starts[:, None] + np.arange(length)).ravel()


def _distinct(content: bytes) -> bytes:
    """Its different 8-byte words: a value that is repeated is no further evidence."""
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
        theirs = Reading(content, declared)
        theirs.counts_up = bool((sample[1:] >= sample[:-1]).all())
        others = [
            Reading(content, e) for e in CANDIDATES if e != declared and e.width <= len(content)
        ]
        fitting = [other for other in others if _explains(other, theirs)]
        if fitting:
            best = min(fitting, key=_price)
            fit = _better_fit(best, theirs)
            element = best.element
            if f"u{element.name}" == declared.name and best.values.min() >= 0:
                element = Element.named(declared.name, element.byte_order == "big")
            fit = "likely other" if fit == "either" and not is_typed else fit
            return None if fit == "theirs" else (element, _SEVERITIES[fit])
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
        plausible = [r for r in readings if r.is_tame or (len(content) >= 256 and r.cost < 7.6)]
        ranked = [reading.element for reading in sorted(plausible, key=_price)]
    better = ranked and right_reading(ranked[0].from_bytes(sample.tobytes()), ranked[0])
    if better and better[0] in whole:
        return [better[0], *(element for element in ranked if element != better[0])]
    return ranked


def _price(reading: Reading) -> float:
    """Where the bytes leave it open, the commoner type wins."""
    element = reading.element
    rarity = 0.15 * (element.width == 2) + 0.05 * (element.byte_order == "big")
    return reading.cost + rarity + 2 * reading.wild - 0.5 * reading.is_simple - 0.03 * element.width


def _explains(other: Reading, theirs: Reading) -> bool:
    """Each pair of types leaves a trace of its own. Looking cheaper is not enough."""
    if not other.is_tame:
        return False
    same_order = other.element.byte_order == theirs.element.byte_order
    size = len(theirs.values) * theirs.element.width
    gain = (theirs.cost - other.cost) * size
    if theirs.element.is_float and not other.element.is_float:
        narrow = other.element.width == 2 and theirs.element.width > 2
        return same_order and not narrow and theirs.impossible >= 0.4 and gain > -size
    if not theirs.element.is_float:
        return _explains_integers(other, theirs, gain)
    lanes = other.element.width // theirs.element.width
    if lanes == 1 and other.element.name != theirs.element.name:
        return False  # Bits cannot tell the two 16-bit types apart; `_other_half` can.
    if lanes > 1:
        low = theirs.lane(0 if other.element.byte_order == "little" else lanes - 1, lanes)
        if same_order and not low.bits.any():
            # Whole numbers have no low bits: 1.0, 2.0 and 3.0 read as 0, 1.875, 0, 2, 0, 2.125.
            return other.is_telling and other.is_whole and not theirs.is_simple
        if not (other.is_telling or _is_scattered(low)):
            return False
    shows = theirs.wild >= 0.3 or (lanes == 0 and same_order and other.lane(0, 2).bits.any())
    if shows and other.is_telling and other.element.width > 2 and not theirs.is_simple:
        return True
    if lanes == 0:
        # Timestamps, which differ only in their last digits, have orderly low bits too.
        tops = theirs.bits >> np.uint64(8 * (theirs.element.width - other.element.width))
        low = other.lane(0 if other.element.byte_order == "little" else 1, 2)
        if len(np.unique(tops)) < _VARIED or len(low.exponents) < 0.25 * len(low.values):
            return False
    if len(np.unique(other.exponents)) < 4:
        return False
    return gain > (max(24, 0.1 * size) if theirs.wild >= 0.1 else max(40, 0.25 * size))


def _explains_integers(other: Reading, theirs: Reading, gain: float) -> bool:
    element = other.element
    if theirs.wild < 0.5 or element.width == 2:
        return False
    if element.is_float and element.width != theirs.element.width:
        if element.byte_order != theirs.element.byte_order:
            return False
        if element.width == 8 and not _has_low_halves_of_doubles(theirs):
            return False
    largest = np.abs(other.values).max()
    if other.is_telling and (element.is_float or largest < 128 or _is_dense(other.values)):
        return True
    varied = len(np.unique(other.values)) >= _VARIED
    return varied and not theirs.counts_up and gain > max(40, len(theirs.values))


def _has_low_halves_of_doubles(theirs: Reading) -> bool:
    """They are 0, or anything at all, where a table's column would have a size of its own."""
    low = theirs.lane(0 if theirs.element.byte_order == "little" else 1, 2).bits
    return bool(not low.any() or np.ptp(low) > 2**31)


def _better_fit(other: Reading, theirs: Reading) -> Fit:
    """Honest integers can leave the trace of another type."""
    if theirs.element.is_float:
        return "other"
    if not other.element.is_float:
        return _integers_or_fields(other, theirs)
    if other.is_telling:
        return "other"
    integers = theirs.values
    if other.element.width > theirs.element.width:
        integers = theirs.lane(1 if theirs.element.byte_order == "little" else 0, 2).values
    elif other.element.width < theirs.element.width:
        # Numbers that fit in 32 bits leave the upper half of 64 empty.
        return "theirs" if np.abs(integers).max() < 2**32 else "other"
    return floats_or_integers(other.values, integers)


def _integers_or_fields(other: Reading, theirs: Reading) -> Fit:
    """Ids are often fields of bits, of which the upper ones may be the only ones in use."""
    largest = np.abs(other.values).max()
    if other.element.width < theirs.element.width:
        sizes = sorted(np.abs(other.values[lane::2]).max() for lane in (0, 1))
        return "either" if sizes[1] > 3 * max(sizes[0], 1) else "other"
    if other.element.width > theirs.element.width:
        return "other"
    used = int(np.bitwise_or.reduce(theirs.bits))
    field = int(theirs.bits.max()) // (used & -used) if used % 256 == 0 else np.inf
    if field > 2 * largest:
        return "other"
    if (theirs.element.storage.kind == "u" and largest >= 32) or 4 * field < largest:
        return "theirs"
    # Flags and a few actions are much commoner than so small a field.
    if largest < 8:
        return "likely other" if theirs.element.storage.kind == "u" else "other"
    return "either"


def _is_dense(values: Array) -> bool:
    return bool(np.ptp(values) < 4 * len(np.unique(values)))


def _is_scattered(low: Reading) -> bool:
    """As the low bits of a mantissa are, when read as a number."""
    least = 5 if low.element.name == "float16" else 35
    return low.spread >= least and 0.05 < (low.values < 0).sum() / max(len(low.exponents), 1) < 0.95


def _other_half(content: bytes, declared: Element) -> tuple[Element, bool] | None:
    """float16 or bfloat16. Measured data thins out towards 0 in one way: evenly in its value."""
    name = "float16" if declared.name == "bfloat16" else "bfloat16"
    element = Element.named(name, declared.byte_order == "big")
    theirs, other = Reading(content, declared), Reading(content, element)
    if len(np.unique(other.exponents)) < 24 or not other.is_tame or not 0.9 < other.spread < 3.5:
        return None
    skew = ((other.exponents - other.exponents.mean()) ** 3).mean() / other.spread**3
    signed = 0.1 < (other.values < 0).sum() / len(other.exponents) < 0.9
    if name == "bfloat16":
        # They crowd around 1.8, with nothing near 0.
        return (
            (element, signed) if skew < -1 and other.spread > 1.2 and theirs.spread < 0.45 else None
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
