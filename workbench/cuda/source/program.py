"""A file's device code, cut down to the kernels that will run."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.core.errors import InputError
from workbench.core.findings import Where
from workbench.cuda.source.headers import is_a_library_header
from workbench.cuda.source.outline import (
    Definition,
    Outline,
    Token,
    declared_name,
    edited,
    split_at_commas,
)
from workbench.cuda.source.tools import CompileError

_STANDARD_TYPES = {f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_STANDARD_TYPES |= {"size_t"}


@dataclass(frozen=True)
class Entry:
    """A kernel that will be launched."""

    name: str
    """As C++ would name it from outside, with any template arguments."""
    definition: Definition
    place: Where


class Program:
    def __init__(self, outline: Outline, libraries: Sequence[str], entries: list[Entry]) -> None:
        self.outline, self.libraries, self.entries = outline, libraries, entries
        needed = outline.needed_by(entry.definition for entry in entries)
        # Code written for NVRTC declares these for itself, and not always as the C library does.
        self.kept = [found for found in needed if not _declares_a_standard_type(found)]
        self.words = {word for found in self.kept for word in found.words}
        self.missing_headers = [name for name in libraries if not is_a_library_header(name)]
        self._require_constants()

    @property
    def tokens(self) -> list[Token]:
        tokens = (token for found in self.kept for token in found.tokens)
        return sorted(tokens, key=lambda token: token.start)

    @property
    def uses_curand(self) -> bool:
        included = any(name.startswith("curand") for name in self.libraries)
        return included and any(word.startswith("curand") for word in self.words)

    def text(self, changes: Sequence[tuple[Token, str]] = ()) -> str:
        """All else is blanked, and every line stays where it was."""
        kept = {found.tokens[0].start for found in self.kept}
        dropped = (d for d in self.outline.definitions if d.tokens[0].start not in kept)
        blanks = [(token, "") for found in dropped for token in found.tokens]
        return edited(self.outline.text, [*blanks, *changes])

    def _require_constants(self) -> None:
        used = {word for found in self.kept if found.name for word in found.words}
        for found in self.kept:
            if found.name or "__constant__" not in found.words or {"=", "{"} & set(found.words):
                continue
            for name in map(declared_name, split_at_commas(found.tokens)):
                if name.text in used:
                    problem = (
                        f"the __constant__ '{name.text}' would be filled by host code, which is "
                        "not run. Give it a value here, with -D if it depends on the shape"
                    )
                    raise CompileError(self.outline.error(name, problem))


def find_kernel(outline: Outline, name: str, file: str) -> Entry:
    plain, angle, arguments = name.partition("<")
    for kernel in outline.kernels:
        if f"::{kernel.namespace}{kernel.name}".endswith(f"::{plain.strip()}"):
            if (
                kernel.words[0] == "template"
                and not angle
                and "=" not in kernel.words[: kernel.name_at]
            ):
                raise InputError(
                    f"{name} is a template. Give its arguments, as in '{name}<{{k}}>'."
                )
            place = Where(*outline.line_of(kernel.tokens[kernel.name_at or 0]))
            brackets = angle + arguments or ("<>" if kernel.words[0] == "template" else "")
            return Entry(kernel.namespace + kernel.name + brackets, kernel, place)
    problem = f"has no kernel {name!r}" if name else f"needs a kernel's name: {file}:NAME"
    names = ", ".join(kernel.name for kernel in outline.kernels[:30])
    listed = f"It defines: {names}." if names else "It has no __global__ function."
    raise InputError(f"{file} {problem}. {listed}")


def _declares_a_standard_type(found: Definition) -> bool:
    first, *rest = found.words
    name = rest[-2:-1] if first == "typedef" else rest[:1] if first == "using" else []
    return bool(_STANDARD_TYPES & set(name))
