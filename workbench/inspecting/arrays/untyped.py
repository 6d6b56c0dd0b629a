"""Giving raw bytes a type and a shape: those asked for, or else the likeliest."""

import math
from dataclasses import replace

from workbench.core.checks import Check
from workbench.core.common_checks import SKIPPED
from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.formats.contents import Contents
from workbench.formats.elements import Element
from workbench.formats.readers import gdb
from workbench.formats.stored import Stored
from workbench.inspecting.arrays.check import first_values, reread, spelt
from workbench.inspecting.arrays.misreading import rank_guesses, sample_places
from workbench.inspecting.settings import InspectSettings

_BYTES = Element.named("uint8")
_GUESSES_SHOWN = 3

GUESS = Check(
    code="bytes.guess",
    severities=("note",),
    commands=("inspect",),
    summary="Raw bytes do not say their type, so the likeliest was taken.",
    explanation="""
        The finding ranks up to three types, with their first values. A guess cannot show that your
        code misreads the bytes: to have that checked, give the type that your code uses.
    """,
    language="sh",
    bad="workbench inspect state.bin",
    good="workbench inspect state.bin --dtype float32 --shape -1,3",
)


def give_types(contents: Contents, settings: InspectSettings) -> set[str]:
    """Moves the untyped bytes among the arrays. Returns the names whose type is a guess."""
    sizes, orders = settings.sizes, settings.orders
    if contents.format == gdb.FORMAT and not contents.untyped:
        contents.arrays = {name: _retyped(a, settings) for name, a in contents.arrays.items()}
    elif not contents.untyped and (settings.dtype or sizes or orders):
        message = f"dtype, shape and order are for raw bytes, not {contents.format}."
        contents.notes.append(SKIPPED.note(message))
    is_fortran = "byte_order" in contents.data
    order = next(iter(orders & {"little", "big"}), contents.data.get("byte_order"))
    column_major = "F" in orders or (is_fortran and "C" not in orders)
    guessed, unfit = set(), []
    for name, raw in contents.untyped.items():
        length = raw.shape[-1]
        if settings.dtype:
            elements = [Element.named(settings.dtype, order == "big")]
        else:
            sample = raw.gather(sample_places(raw))
            elements = rank_guesses(sample, length, None if order is None else order == "big")
        shapes = {element: _shape(length, element, sizes) for element in elements}
        fitting = [element for element in elements if shapes[element]]
        if not fitting:
            unfit.append(_misfit(length, elements, sizes))
            if len(contents.untyped) == 1 and not (is_fortran and not elements):
                raise InputError(unfit[0])
            # A header record, say, beside those that were described.
            fitting = rank_guesses(raw.gather(sample_places(raw)), length, order == "big")
            fitting = fitting or [_BYTES]
            shapes = {element: (length // element.width,) for element in fitting}
        if not settings.dtype or len(fitting) > 1 or fitting[0] not in elements:
            guessed.add(name)
            contents.notes.append(_guess(name, raw, fitting))
        shape = shapes[fitting[0]]
        assert shape is not None
        if len(raw.shape) > 1:  # Records of one length, stacked.
            shape = (*shape, raw.shape[0]) if column_major and sizes else (raw.shape[0], *shape)
        array = reread(raw, fitting[0], shape)
        contents.arrays[name] = replace(array, column_major=column_major and bool(sizes))
    if (settings.dtype or sizes) and len(unfit) == len(contents.untyped) > 0:
        raise InputError(f"no record fits. In the last, {unfit[-1]}")
    return guessed


def _retyped(array: Stored, settings: InspectSettings) -> Stored:
    element = array.element
    if settings.dtype or "big" in settings.orders:
        element = Element.named(settings.dtype or element.name, "big" in settings.orders)
    length = array.size * array.element.width
    if not (shape := _shape(length, element, settings.sizes)):
        raise InputError(_misfit(length, [element], settings.sizes))
    return replace(reread(array, element, shape), column_major="F" in settings.orders)


def _shape(length: int, element: Element, sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
    sizes = sizes or (-1,)
    times, rest = divmod(length, abs(math.prod(sizes)) * element.width)
    if rest or (-1 not in sizes and times != 1):
        return None
    return tuple(times if size == -1 else size for size in sizes)


def _misfit(length: int, elements: list[Element], sizes: tuple[int, ...] | None) -> str:
    if not elements:
        return (
            f"its format is not recognised, and its {length:,} bytes do not look like numbers of "
            "any type. If they are, give --dtype."
        )
    element = elements[0]
    if not sizes:
        return f"its {length:,} bytes are not a whole number of {element}, at {element.width} each."
    each, rest = divmod(length, abs(math.prod(sizes)))
    hint = f" They would fit a type of {each} bytes." if not rest and each in (1, 2, 4, 8) else ""
    return (
        f"its {length:,} bytes do not fit the shape {list(sizes)} as {element}: they make "
        f"{length / element.width:,g} values.{hint * (-1 not in sizes)}"
    )


def _guess(name: str, raw: Stored, ranked: list[Element]) -> Finding:
    guesses = [
        {"dtype": e.name, "byte_order": e.byte_order, "values": first_values(reread(raw, e))}
        for e in ranked[:_GUESSES_SHOWN]
    ]
    readings = [
        f"{element} ({spelt(first_values(reread(raw, element))[:4])}, …)"
        for element in ranked[:_GUESSES_SHOWN]
    ]
    others = f" Less likely: {'; '.join(readings[1:])}." * (len(readings) > 1)
    return GUESS.note(
        f"{name} does not say its type, and is read as {readings[0]}.{others}",
        "Give --dtype, --shape and --order to check the way that your code reads it.",
        evidence={"array": name, **guesses[0], "guesses": guesses},
    )
