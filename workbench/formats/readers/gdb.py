"""Memory as gdb prints it, with `x/f`, `x/x`, `x/d` or `print`. The bytes are put back together."""

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.contents import Contents, Source
from workbench.formats.elements import Element
from workbench.formats.limits import require_at_most
from workbench.formats.patterns import re
from workbench.formats.stored import Array, in_memory

FORMAT = "gdb output"

FORMAT = FORMAT
MAX_VALUES = 2_000_000

_LINE = re.compile(r"(?im)^[ \t>]{0,16}0x([0-9a-f]{1,16})(?:[ \t]<[^\n]{0,300}>)?[ \t]?:(.*)$")
_PRINTED = re.compile(
    r"(?m)^[ \t]{0,16}\$\d+ = (?:\([^\n]{0,80}\) |std::[^\n={]{0,80}= )?([{(][^$]*)"
)
# What stands before the values of a C++ container or of a struct's field.
_LABEL = re.compile(r"std::[^\n={]{0,80}=|(?<!\w)\w++ =")
_REPEATS = re.compile(r"(?<!\S)(\S{1,60}+) <repeats (\d{1,12}) times>")
_NAN = re.compile(r"(-?)nan(?:\(0x([0-9a-f]+)\))?")
_NAME = "memory"


def read_gdb(source: Source) -> Contents | None:
    text = source.text
    if text is None:
        return None
    others = re.findall(r"(?m)^[ \t]{0,16}(\$\d+) = ", text)
    if _LINE.search(text[:100_000]):
        cells, width = _examined(text)
    elif printed := _PRINTED.search(text[:100_000]):
        cells, width = _printed(text[printed.start(1) :]), None
        others.remove(printed[0].split()[0])
    else:
        return None
    if not cells:
        raise InputError("it looks like gdb's output, but holds no values.")
    require_at_most(len(cells), MAX_VALUES, "it holds at least {} values")
    contents = Contents(FORMAT, unread=dict.fromkeys(others, "another command's output"))
    if re.search(r"\.\.\. ?[})]", text):
        contents.unread["the values after ..."] = "left out by gdb: set print elements unlimited"
    try:
        if all(cell.startswith("0x") for cell in cells):
            width = width or max(1, (len(cells[0]) - 2) // 2)
            content = b"".join(int(cell, 16).to_bytes(width, "little") for cell in cells)
            contents.untyped[_NAME] = in_memory(np.frombuffer(content, np.uint8))
        elif all(re.fullmatch(r"-?\d+", c) for c in cells) and not re.search(
            r"x ?/\w{0,20}f", text
        ):
            contents.arrays[_NAME] = in_memory(_integers(cells, width))
        else:
            contents.arrays[_NAME] = in_memory(_floats(cells, width))
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"it looks like gdb's output, but a value is unreadable: {error}."
        ) from None
    return contents


def _examined(text: str) -> tuple[list[str], int | None]:
    """The values, and their width as the addresses show it."""
    lines: list[tuple[int, list[str]]] = []
    cells: list[str] = []
    for found in _LINE.finditer(text):
        if values := found[2].partition("Cannot access")[0].lower().split(None, MAX_VALUES):
            cells += values
            lines += [(int(found[1], 16), values)] * (len(lines) < 2)
            require_at_most(len(cells), MAX_VALUES, "it holds at least {} values")
    if len(lines) < 2:
        unit = re.search(r"x ?/\d*[a-z]?([bhwg])", text)
        return cells, 2 ** "bhwg".index(unit[1]) if unit else None
    width, rest = divmod(lines[1][0] - lines[0][0], len(lines[0][1]))
    if rest or width not in (1, 2, 4, 8):
        raise InputError(
            f"the line at {lines[0][0]:#x} has {len(lines[0][1])} values, which do not fill the "
            f"space up to {lines[1][0]:#x}. Paste the output of one x command."
        )
    return cells, width


def _printed(text: str) -> list[str]:
    text = re.split(r"\(gdb\)|\n\s*\$\d|```", text)[0].lower()
    text = _LABEL.sub(" ", text)
    text = re.sub(r"nan\((0x\w+)\)", r"nan[\1]", text)
    if re.search(r"[})] <repeats", text):
        raise InputError("gdb folded repeated rows. Print again after: set print repeats unlimited")
    text = re.sub(r"[{}(),]|\.\.\.", " ", text).replace("[", "(").replace("]", ")")
    require_at_most(sum(int(n) for _, n in _REPEATS.findall(text)), MAX_VALUES, "it has {} values")
    return _REPEATS.sub(lambda found: f"{found[1]} " * int(found[2]), text).split(None, MAX_VALUES)


def _integers(cells: list[str], width: int | None) -> Array:
    numbers = [int(cell) for cell in cells]
    width = width or (4 if max(map(abs, numbers)) < 2**31 else 8)
    return np.array(numbers, f"<{'u' if max(numbers) >= 2 ** (8 * width - 1) else 'i'}{width}")


def _floats(cells: list[str], width: int | None) -> Array:
    if width is None:  # gdb gives a float 9 digits, and a double 17.
        digits = max(len(re.sub(r"e.*|\(.*|\D", "", cell).lstrip("0")) for cell in cells)
        width = 4 if digits <= 9 else 8
    element = Element.named(f"float{8 * max(width, 2)}")
    with np.errstate(over="ignore"):
        values = np.array([np.nan if "nan" in c else float(c) for c in cells], element.storage)
    # A NaN's payload is data, when the memory holds another type.
    bits = values.view(f"u{element.width}")
    infinity = int(np.array(np.inf, element.storage).view(bits.dtype))
    for at in np.flatnonzero(np.isnan(values)):
        if (nan := _NAN.fullmatch(cells[at])) and nan[2]:
            bits[at] = bool(nan[1]) << (8 * element.width - 1) | infinity | int(nan[2], 16)
    return values
