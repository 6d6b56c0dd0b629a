"""The safetensors format."""

import json

import numpy as np

from workbench.formats.contents import TEXT, Contents, Source, optional_library
from workbench.formats.elements import Element
from workbench.formats.limits import MAX_AXES, MAX_NAMES, require_at_most
from workbench.formats.stored import in_file

_OPENINGS = (b'{"', b"{}", b"{ ", b"{\n", b"{\r", b"{\t")
_KINDS = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "C": "complex", "BOOL": "bool"}
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_safetensors(source: Source) -> Contents | None:
    length = int.from_bytes(source.head[:8], "little")
    if not (source.head[8:10] in _OPENINGS and length < 2**32):
        return None
    # The library checks the header. It would map the whole file to read the tensors.
    with optional_library("safetensors", "safetensors").safe_open(source.path, "numpy") as file:
        names = list(file.keys())
    require_at_most(len(names), MAX_NAMES, "it holds {} arrays")
    with source.path.open("rb") as raw:
        header = json.loads(raw.read(8 + length)[8:])
    contents = Contents("safetensors", settings=header.get("__metadata__") or {})
    contents.unread = {f"__metadata__/{key}": TEXT for key in contents.settings}
    for name in names:
        code, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        require_at_most(len(shape), MAX_AXES, "an array has {} axes")
        kind = code.rstrip("0123456789")
        if code in _FLOAT8:
            element = Element(_FLOAT8[code], np.dtype(np.uint8))
        elif kind in _KINDS and code != "F4":
            element = Element.named(_KINDS[kind] + code[len(kind) :])
        else:
            element = Element(code.lower(), np.dtype("V0"))
        contents.arrays[name] = in_file(source.path, 8 + length + start, tuple(shape), element)
    return contents
