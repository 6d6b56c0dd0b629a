"""Builds all the kernels of a source that can be emulated, into one program."""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from workbench.core.errors import DeviceError, InputError
from workbench.core.findings import Where
from workbench.cuda.emulation.build import RefusedError, build_program, require_emulated
from workbench.cuda.plain_gpu import build_module
from workbench.cuda.source.compiler import CompileError, Source, emulated_architecture, preprocess
from workbench.cuda.source.program import Definition, Entry, Outline, Program, find_kernel

_NAME = "the CUDA source"
_OPTION = re.compile(r"(-D|-I|--define-macro|--include-path|--?(?:pre-)?include)=?(.*)", re.S)
_LACKING_HEADERS = r"cupy/|pycuda-|cuComplex|cuda/|cooperative_groups/|cuda_pipeline"


class Recipe(NamedTuple):
    """What host code asks to have compiled."""

    text: str
    options: tuple[str, ...]
    """As for nvcc. Only macros and headers matter to the emulator."""
    expressions: tuple[str, ...] = ()
    """Kernels that it will ask for by their C++ names, such as instances of templates."""
    is_extern_c: bool = False


@dataclass
class Build:
    """A source's program, and what is in it."""

    path: Path
    program: Program
    refused: dict[str, RefusedError] = field(default_factory=dict)
    """The kernels that were left out."""

    @functools.cached_property
    def entries(self) -> dict[str, int]:
        """The number of each kernel that was built."""
        return {entry.name: number for number, entry in enumerate(self.program.entries)}

    @functools.cached_property
    def constants(self) -> set[str]:
        found = (each for each in self.program.kept if "__constant__" in each.words)
        return {name for each in found for name in each.variable_names}


def build(recipe: Recipe, marked: str) -> Build:
    """Compiles `marked`, the recipe's text with its lines. Raises CompileError if a card would."""
    options = list(_options(recipe.options))
    folders = [
        Path(value).absolute() for name, value in options if name in ("-I", "--include-path")
    ]
    defines = [value for name, value in options if name in ("-D", "--define-macro")]
    first = "".join(f'#include "{value}"\n' for name, value in options if name.endswith("include"))
    source = Source(_NAME, first + marked, tuple(folders))
    expanded = preprocess(source, defines, emulated_architecture(source))
    return _Builder(Outline(expanded.text), expanded.libraries).build(recipe.expressions)


def entry_for(outline: Outline, expression: str) -> Entry:
    try:
        return find_kernel(outline, expression.strip().lstrip("&:"), _NAME)
    except InputError as error:
        raise CompileError(str(error)) from None


def _options(options: Sequence[str]) -> Iterator[tuple[str, str]]:
    # NVRTC takes "-D NAME" as one option, and nvcc as two.
    words = (
        word
        for option in options
        for word in (shlex.split(option) if re.match(r"-[\w-]+ ", option) else [option])
    )
    for word in words:
        if found := _OPTION.fullmatch(word):
            yield found[1], found[2] or next(words, "")


class _Builder:
    """Leaves out what the emulator lacks, kernel by kernel, until the rest builds."""

    def __init__(self, outline: Outline, libraries: Sequence[str]) -> None:
        self._outline, self._libraries = outline, libraries
        self._left_out: list[tuple[Definition, CompileError]] = []
        for found in outline.definitions:
            try:
                require_emulated(outline, [] if found.name else found.tokens)
            except CompileError as error:
                self._left_out.append((found, error))

    def build(self, expressions: Sequence[str]) -> Build:
        plain = (kernel for kernel in self._outline.kernels if kernel.words[0] != "template")
        names = [*(kernel.namespace + kernel.name for kernel in plain), *expressions]
        entries = {(entry := entry_for(self._outline, name)).name: entry for name in names}
        refused: dict[str, RefusedError] = {}
        while True:
            program = self._program(list(entries.values()))
            try:
                return Build(build_program(program), program, refused)
            except CompileError as error:
                reaching = [each for each in entries.values() if self._reaches(each, error.where)]
                refusal = self._as_refusal(error, reaching[:1] or program.entries)
                if not reaching:
                    raise refusal from None
                refused |= {entries.pop(entry.name).name: refusal for entry in reaching}

    def _program(self, entries: list[Entry]) -> Program:
        without = [found for found, _ in self._left_out]
        return Program(self._outline, self._libraries, entries, has_host_code=True, without=without)

    def _reaches(self, entry: Entry, where: Where) -> bool:
        functions = (found for found in self._program([entry]).kept if found.name)
        tokens = (token for found in functions for token in found.tokens)
        return any(Where(*self._outline.line_of(token)) == where for token in tokens)

    def _as_refusal(self, error: CompileError, entries: list[Entry]) -> RefusedError:
        """Says what the emulator lacks. Raises the error if it is the user's."""
        quoted = set(re.findall(r"'(\w+)'", str(error)))
        for found, reason in self._left_out:
            if isinstance(reason, RefusedError) and quoted & set(found.words):
                return reason
        if isinstance(error, RefusedError):
            return error
        for header in self._libraries:
            if re.match(_LACKING_HEADERS, header):
                return RefusedError(str(error), f"the header <{header}>")
        if not entries:
            raise error
        try:
            build_module(self._program(entries), "sm_80")
        except (CompileError, DeviceError):
            raise error from None
        return RefusedError(str(error), f"a line that NVRTC takes and g++ does not ({error.first})")
