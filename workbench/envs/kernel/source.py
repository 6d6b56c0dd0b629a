"""Finding the reset, step and observe functions in an environment's source."""

import re
from pathlib import Path
from typing import NamedTuple

from workbench.core.errors import InputError
from workbench.formats.text import read_text

STAGES = ("reset", "step", "observe")
MAX_SOURCE_BYTES = 1_000_000

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(rf"\bvoid\s+(({'|'.join(STAGES)})(?:_\w+)?)\s*\(([^(){{}};]*)\)\s*\{{")
# What these declare is there already, and the GPU's or the CPU's compiler cannot find them.
_NEEDLESS = re.compile(r'#[ \t]*include[ \t]*[<"](math\.h|cuda\.h|cuda_runtime\.h)[>"]')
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
    path: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


class Source(NamedTuple):
    path: Path
    text: str
    functions: tuple[Function, ...]


def read_source(path: Path) -> Source:
    if "{" in str(path) and "void" in str(path):
        raise InputError('`source` names a file, as in source = "my_env.cu". Put the code there.')
    text = read_text(path, MAX_SOURCE_BYTES)
    code = _COMMENT.sub(lambda comment: re.sub(r"[^\n]", " ", comment[0]), text)
    functions = []
    for found in _FUNCTION.finditer(code):
        line = code.count("\n", 0, found.start(1)) + 1
        place = f"{path}, line {line}"
        if "__global__" in re.split(r"[;{}]", code[: found.start()])[-1]:
            raise InputError(
                f"{place}: write `__device__ void {found[1]}`, not __global__. The workbench "
                "makes the kernel, and calls the function for each copy."
            )
        listed = [part.strip() for part in found[3].split(",") if part.strip() not in ("", "void")]
        parameters = tuple(_parameter(part, place) for part in listed)
        functions.append(Function(found[1], found[2], parameters, path, line))
    for stage in STAGES:
        if all(function.stage != stage for function in functions):
            raise InputError(
                f"{path} has no function `__device__ void {stage}(...)`, nor one whose name "
                f"starts with {stage}_. An environment needs {', '.join(STAGES)}."
            )
    for include in _NEEDLESS.finditer(code):
        text = text[: include.start()] + re.sub(r"[^\n]", " ", include[0]) + text[include.end() :]
    return Source(path, text, tuple(functions))


def _parameter(text: str, place: str) -> Parameter:
    found = _PARAMETER.fullmatch(text)
    if not found or not found[1].strip():
        raise InputError(f"{place}: the parameter `{text}` needs a type and a name.")
    bare = re.sub(r"\b(const|__restrict__|__restrict)\b|wb::|[*&]", " ", found[1])
    kind, is_pointer = " ".join(bare.split()), "*" in found[1] or bool(found[3])
    if kind == "Random" and (is_pointer or "&" not in found[1] or "const" in found[1]):
        raise InputError(f"{place}: `{text}` must be declared as `wb::Random& {found[2]}`.")
    return Parameter(found[2], kind, is_pointer)
