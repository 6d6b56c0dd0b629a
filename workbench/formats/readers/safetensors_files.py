"""The safetensors format."""

import json

import numpy as np

from workbench.formats.contents import Contents, Source, optional_library
from workbench.formats.elements import Element
from workbench.formats.limits import MAX_AXES, MAX_NAMES, require_at_most
from workbench.formats.stored import in_file

_OPENINGS = (b'{"', b"{}", b"{ ", b"{\n", b"{\r", b"{\t")
_KINDS = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "C": "complex", "BOOL": "bool"}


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
    contents = Contents("safetensors")
    for name in names:
        code, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        require_at_most(len(shape), MAX_AXES, "an array has {} axes")
        kind = code.rstrip("0123456789")
        if kind in _KINDS and code != "F4":
            element = Element.named(_KINDS[kind] + code[len(kind) :])
        else:
            element = Element(code.lower(), np.dtype("V0"))
        contents.arrays[name] = in_file(source.path, 8 + length + start, tuple(shape), element)
    return contents
