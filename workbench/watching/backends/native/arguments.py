"""Reads the arguments of a native call: its addresses, their types, and the numbers beside them.

No pointer is ever followed, since it may point into a GPU.
"""

import ctypes
import dis
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from workbench.watching.arrays import is_numpy, is_tensor
from workbench.watching.instances import attributes_of

_MAX_ITEMS = 64
_KINDS = dict.fromkeys("fdg", "f") | dict.fromkeys("bhilq", "i") | dict.fromkeys("BHILQc?", "u")
_Pointer, _Simple = ctypes.POINTER(ctypes.c_int).__mro__[1], ctypes.c_int.__mro__[1]
_Reference = type(ctypes.byref(ctypes.c_int()))


class Element(NamedTuple):
    """What native code takes a memory to hold."""

    kind: str
    """As in NumPy: `f`, `i` or `u`."""
    size: int
    length: int | None = None
    """How many there are, if the type says so."""

    def __str__(self) -> str:
        return {"f": "float", "i": "int", "u": "uint"}[self.kind] + str(8 * self.size)


def element_of(declared: Any) -> Element | None:
    """Of a type of ctypes, cffi, NumPy or Warp; None for a structure or `void`."""
    if isinstance(name := getattr(declared, "cname", declared), str):
        name = re.sub(r"const|_t\b|\[.*|[\s*]", "", name.replace("unsigned", "u"))
        declared = getattr(ctypes, f"c_{name}", None)
    module = str(getattr(declared, "__module__", type(declared).__module__))
    if module.startswith("numpy") and not hasattr(declared, "_type_"):
        import numpy as np

        dtype = np.dtype(declared)
        return Element(dtype.kind, dtype.itemsize) if dtype.kind in "fiu" else None
    count = None
    while isinstance(inner := getattr(declared, "_type_", None), type):
        if hasattr(declared, "_length_"):
            count = (count or 1) * declared._length_
        declared = inner
    return Element(_KINDS[inner], ctypes.sizeof(declared), count) if inner in _KINDS else None


def numbers_in(value: Any, depth: int = 3) -> Iterator[tuple[int, Element | None]]:
    """The whole numbers and addresses in an argument, the latter with what they point to."""
    kind = type(value)
    if kind is int:
        yield value, None
    elif issubclass(kind, _Pointer | ctypes.c_void_p | ctypes.c_char_p):
        yield ctypes.c_void_p.from_buffer(value).value or 0, element_of(kind)
    elif issubclass(kind, _Simple | ctypes.Array | ctypes.Structure) and not value._b_needsfree_:
        yield ctypes.addressof(value), element_of(kind)  # It lies in other people's memory.
    elif depth:
        for part in _parts(value):
            yield from numbers_in(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ctypes.Structure):
        fields = getattr(kind, "_fields_", ())
        return [getattr(value, name) for name, each, *_ in fields if not _is_text(each)]
    if issubclass(kind, _Simple):
        return [] if _is_text(kind) else [value.value]
    if issubclass(kind, ctypes.Array):
        return [] if _is_text(kind._type_) else list(value[:_MAX_ITEMS])
    if kind is _Reference:
        return [value._obj]
    if is_numpy(value):
        is_small = getattr(value, "size", 0) <= _MAX_ITEMS and hasattr(value, "ravel")
        return value.ravel().tolist() if is_small and value.dtype.kind in "iu" else []
    if issubclass(kind, tuple | list):
        return list(value[:_MAX_ITEMS])
    if is_tensor(value):
        return []
    return list((value if kind is dict else attributes_of(value)).values())[:_MAX_ITEMS]


def _is_text(kind: Any) -> bool:
    """To read its value would follow the pointer."""
    return getattr(kind, "_type_", None) in ("z", "Z")


def statement_before(frame: FrameType) -> tuple[range, list[Any]]:
    """The offsets of the bytecode that has led up to a call, and the variables and constants that
    it has loaded. Python shows a profiler no arguments of a function that is written in C.
    """
    start, code = 0, frame.f_code
    for _, end, line in code.co_lines():
        if end <= frame.f_lasti and line is not None and line < frame.f_lineno:
            start = end
    offsets, loaded = range(start, frame.f_lasti), []
    variables = {**frame.f_globals, **frame.f_locals}
    for step in dis.get_instructions(code):
        if step.offset in offsets and step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            loaded.append(step.argval)
        elif step.offset in offsets and re.match("LOAD_(FAST|NAME|GLOBAL|DEREF)", step.opname):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            loaded += map(variables.get, names)
    return offsets, [value for value in loaded if type(value) in (int, tuple, list)]
