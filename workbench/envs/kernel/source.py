"""Finding the reset, step and observe functions in an environment's source."""

import re
from pathlib import Path
from typing import NamedTuple

from workbench.errors import InputError
from workbench.formats.text import read_text

STAGES = ("reset", "step", "observe")
MAX_SOURCE_BYTES = 1_000_000

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(rf"\bvoid\s+(({'|'.join(STAGES)})(?:_\w+)?)\s*\(([^(){{}};]*)\)\s*\{{")
_PARAMETER = re.compile(r"(.*?)\b(\w+)\s*(\[\w*\])?", re.DOTALL)


class Parameter(NamedTuple):
    name: str
    type: str
    """Without qualifiers, stars or a namespace."""
    is_pointer: bool


class Function(NamedTuple):
    name: str
    stage: str
    parameters: tuple[Parameter, ...]
    place: str


class Source(NamedTuple):
    path: Path
    text: str
    functions: tuple[Function, ...]


def read_source(path: Path) -> Source:
    text = read_text(path, MAX_SOURCE_BYTES)
    code = _COMMENT.sub(lambda comment: re.sub(r"[^\n]", " ", comment[0]), text)
    functions = []
    for found in _FUNCTION.finditer(code):
        line = code.count("\n", 0, found.start(1)) + 1
        place = f"{path}, line {line}"
        listed = [part.strip() for part in found[3].split(",") if part.strip() not in ("", "void")]
        parameters = tuple(_parameter(part, place) for part in listed)
        functions.append(Function(found[1], found[2], parameters, place))
    for stage in STAGES:
        if all(function.stage != stage for function in functions):
            raise InputError(
                f"{path} has no function `__device__ void {stage}(...)`, nor one whose name "
                f"starts with {stage}_. An environment needs {', '.join(STAGES)}."
            )
    return Source(path, text, tuple(functions))


def _parameter(text: str, place: str) -> Parameter:
    found = _PARAMETER.fullmatch(text)
    if not found or not found[1].strip():
        raise InputError(f"{place}: the parameter `{text}` needs a type and a name.")
    bare = re.sub(r"\b(const|__restrict__|__restrict)\b|wb::|[*&]", " ", found[1])
    return Parameter(found[2], " ".join(bare.split()), "*" in found[1] or bool(found[3]))
