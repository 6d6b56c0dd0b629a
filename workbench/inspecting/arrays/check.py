"""Every check of one array, from a single pass over it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Severity
from workbench.formats.elements import Element
from workbench.formats.stored import Array, Stored
from workbench.inspecting.arrays.layout import LayoutProbe
from workbench.inspecting.arrays.misreading import is_judged, right_reading, sample_places
from workbench.inspecting.arrays.values import (
    Scan,
    column_notes,
    column_places,
    nonfinite_findings,
    scan,
)

_SHOWN = 8

DTYPE = Check(
    code="bytes.dtype",
    severities=("error", "warning", "note"),
    commands=("inspect", "train"),
    summary="Memory is read as the wrong type.",
    explanation="""
        Misread values are mostly finite, and of the right shape, so nothing else notices them.
        16 kB from across the array are read as each common type, and the finding shows the first
        values as they should be.

        It is an error if only the other type fits, and a warning if that fits better. Some bytes
        fit two types equally well, as ids near 10⁹ do: that is a note where the file states its
        type, and a warning for raw bytes.
    """,
    bad='state = np.fromfile("state.bin", np.float32)  # the solver writes doubles',
    good='state = np.fromfile("state.bin", np.float64).astype(np.float32)',
)

ORDER = Check(
    code="bytes.order",
    severities=("error", "warning", "note"),
    commands=("inspect", "train"),
    summary="Memory is read in the wrong byte order.",
    explanation="""
        The type is right, but its bytes are swapped, as in a file from a big-endian writer. It is
        judged as `bytes.dtype` is. Unsigned integers from 32 to 255 pass for fields of bits.
    """,
    bad='state = np.fromfile("state.bin", "<f8")  # the solver writes big-endian',
    good='state = np.fromfile("state.bin", ">f8")',
)

LAYOUT = Check(
    code="bytes.layout",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="Column-major memory seems to be read as row-major, or the reverse.",
    explanation="""
        In memory the values repeat with the length of the wrong axis, jump where the other order's
        columns would end, or are far smoother with the axes reversed. That takes columns that
        differ in level or scale, or a smooth field. It does not show in noise, in shapes that read
        the same backwards, or in tables under about 100 values.
    """,
    bad="states = from_fortran.reshape(num_envs, features)",
    good='states = from_fortran.reshape(num_envs, features, order="F")',
)

MISREAD_CODES = (DTYPE.code, ORDER.code, LAYOUT.code)


@dataclass
class CheckedArray:
    """What the checks say of one array."""

    facts: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    corrected: Stored | None = None
    """The same bytes, read rightly, if they were misread."""
    codes: list[str] = field(default_factory=list)
    """The checks that had something to judge."""


def check_array(
    name: str, array: Stored, judge_bytes: bool = True, is_typed: bool = False
) -> CheckedArray:
    """Runs every check. An array `is_typed` if its file states its type, as raw bytes do not."""
    element = array.element
    facts = {"shape": list(array.shape), "dtype": element.name, "nan": 0, "inf": 0}
    if not element.is_numeric or not array.size:
        return CheckedArray(facts | {"min": None, "max": None})
    probe = LayoutProbe(array.memory_shape)
    seen = scan(array, sample_places(array), probe.places, column_places(array))
    facts |= {"nan": seen.nan.count, "inf": seen.inf.count, "min": seen.low, "max": seen.high}
    checked = CheckedArray(facts, codes=[NAN.code, INF.code])
    runs, probed, table = seen.samples
    with np.errstate(all="ignore"):
        sample, declared = _bytes_of(array, runs)
        judged = judge_bytes and sample.size > 1 and is_judged(declared)
        checked.codes += [DTYPE.code, ORDER.code] * judged
        checked.codes += [LAYOUT.code] * bool(probe.places.size and not array.columns)
        found = right_reading(sample, declared, is_typed) if judge_bytes else None
        if found:
            checked.corrected = reread(array, found[0])
            checked.findings.append(_misread(name, array, checked.corrected, found[1], seen))
            if found[1] == "error":
                return checked
        checked.findings += nonfinite_findings(name, array, seen)
        if not array.columns and (evidence := probe.evidence(element.values(probed))):
            checked.corrected = replace(array, column_major=not array.column_major)
            checked.findings.append(_transposed(name, checked.corrected, evidence))
        else:
            checked.findings += column_notes(name, array, element.values(table))
    return checked


def _bytes_of(array: Stored, runs: Array) -> tuple[Array, Element]:
    """Numbers printed in full as text still give the float32 bytes that they came from."""
    if array.from_text and _is_printed_float32(runs):
        return runs.astype(np.float32), Element.named("float32")
    return (runs[:0] if array.from_text else runs), array.element


def _is_printed_float32(values: Array) -> bool:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(float))
    return bool(len(sizes) and sizes.min() > 1e-46 and sizes.max() < 3.41e38)


def reread(array: Stored, element: Element, shape: tuple[int, ...] | None = None) -> Stored:
    """Returns the same bytes as another type. The fastest axis in memory changes its length."""
    source = array.element
    if array.from_text:
        source = Element.named("float32")

    def read(start: int, stop: int) -> Array:
        first, within = divmod(start * element.width, source.width)
        last = -(-stop * element.width // source.width)
        content = array.read(first, last).astype(source.storage, copy=False).tobytes()
        return element.from_bytes(content[within:])[: stop - start]

    if shape is None:
        *slower, fastest = array.memory_shape or (1,)
        length, rest = divmod(fastest * source.width, element.width)
        shape = (array.size * source.width // element.width,) if rest else (*slower, length)
        shape = shape[::-1] if array.column_major else shape
    return Stored(shape, element, read, array.column_major)


def first_values(array: Stored) -> list[Any]:
    return list(array.element.values(array.read(0, min(array.size, _SHOWN))).tolist())


def spelt(values: list[Any]) -> str:
    """Lists the values with six decimals, or with six digits where that says more."""
    return ", ".join(
        f"{value:.6f}".rstrip("0").rstrip(".") if 1e-3 <= abs(value) < 1e9 else f"{value:.6g}"
        for value in values
    )


def _misread(name: str, array: Stored, right: Stored, severity: Severity, seen: Scan) -> Finding:
    element, values = right.element, first_values(right)
    declared = Element.named("float32") if array.from_text else array.element
    nonfinite = seen.nan.count + seen.inf.count
    evidence = {
        "array": name,
        "declared": declared.name,
        "dtype": element.name,
        "byte_order": element.byte_order,
        "values": values,
    }
    proven = severity == "error"
    doubt = "" if proven else "probably "
    if element.name == declared.name:
        check = ORDER
        problem = f"{doubt}has the wrong byte order: it is {element.byte_order}-endian"
        fix = (
            f"Read it as '{element.byte_order.replace('big', '>').replace('little', '<')}"
            f"{element.storage.str[1:]}', or swap the bytes where they are written."
        )
    else:
        check, problem = DTYPE, f"is read as {declared}, but its bytes are {doubt}{element}"
        fix = (
            f"Make both sides agree on {element}. Convert the values, as with astype; "
            "a cast of the pointer or a view does not."
        )
    message = f"{name} {problem}: {spelt(values)}, …"
    if severity == "note":
        message = (
            f"{name} may be ids, as it says, but its bytes also fit {element}: {spelt(values)}, …"
        )
        fix = f"If it should hold such values: {fix[0].lower()}{fix[1:]}"
    if nonfinite and proven:
        message += f" Its {nonfinite:,} non-finite values come from this misreading."
    return check.finding(severity, message, fix, evidence=evidence)


def _transposed(name: str, right: Stored, evidence: str) -> Finding:
    count = min(right.shape[-1], _SHOWN)
    stride = right.size // right.shape[-1] if right.column_major else 1
    row = right.gather(np.arange(count) * stride).tolist()
    orders = ("row-major", "column-major")
    was, should_be = orders if right.column_major else orders[::-1]
    return LAYOUT.warning(
        f"{name} looks {should_be}, but is read as {was}: {evidence}. "
        f"Its first row would be {spelt(row)}{', …' * (count < right.shape[-1])}.",
        f"Reshape the memory with order='{'F' if right.column_major else 'C'}', or reverse the "
        "axes where it crosses between Fortran and C.",
        evidence={"array": name, "order": "F" if right.column_major else "C", "values": row},
    )
