"""Finds the definitions in preprocessed CUDA, and keeps only what the chosen kernels need.

This reads brackets and names only. Types are the compiler's business: see signature.h.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.errors import InputError
from workbench.core.findings import Where
from workbench.cuda.source.compiler import CompileError, error_at, is_a_library_header

_TOKEN = re.compile(
    r"""(?ms)^\#[^\n]*|(R"(\w*)\(.*?\)\2"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|"""
    r"""\d[\w.']*|\w+|<<<|::|->|\S)"""
)
_LINE = re.compile(r'(?m)^#line (\d{1,10}) "(.*)"$')
_MOST_OPEN = 256
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
ATTRIBUTES = {
    "__launch_bounds__",
    "__attribute__",
    "__align__",
    "alignas",
    "__declspec",
    "decltype",
}
_ON_DEVICE = {"__device__", "__constant__", "__shared__"}
_HOST_ONLY = re.compile(
    r"<<<|\b(torch|at|c10|thrust) ::|namespace (torch|at)\b|pybind11|\bcuda[A-Z]|curandGenerator"
    r"|\bstd :: (vector|string|map|unordered_map|mt19937|unique_ptr|shared_ptr|cout|cerr|mutex)"
)

_STANDARD_TYPES = {f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_STANDARD_TYPES |= {"size_t"}
_FLOAT16_HEADERS = {"cuda_fp16.h": r"\b(__\w*)?half", "cuda_bf16.h": r"\b(__\w*|nv_)bfloat16"}
_BRING_FLOAT16 = r"(torch|ATen|c10|cub|cupy)/|cublas|cudnn|cuda_fp[468]|mma\.h"


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class Definition:
    """One top-level definition or declaration, as its tokens."""

    tokens: list[Token]
    namespace: str
    name_at: int | None
    """The index of its name, if it is a function with a body."""
    has_c_linkage: bool

    @property
    def name(self) -> str:
        return "" if self.name_at is None else self.tokens[self.name_at].text

    @property
    def words(self) -> list[str]:
        return [token.text for token in self.tokens]

    @property
    def is_kernel(self) -> bool:
        return self.name_at is not None and "__global__" in self.words[: self.name_at]

    @property
    def parameter_names(self) -> list[str]:
        assert self.name_at is not None
        opening = self.words.index("(", self.name_at)
        inside = self.tokens[opening + 1 : closing(self.tokens, opening)]
        return [declared_name(part).text for part in split_at_commas(inside) if part]

    @property
    def variable_names(self) -> list[str]:
        """The `__device__` and `__constant__` variables that it defines, with their namespace."""
        outer = _outermost(self.tokens)
        words = {token.text for token in outer}
        is_plain = not words & {"template", "typedef", "__shared__", "constexpr"}
        in_memory = words & {"__device__", "__constant__", "__managed__"}
        if not (is_plain and in_memory) or _function_name(self.tokens) is not None:
            return []
        return [self.namespace + declared_name(part).text for part in split_at_commas(outer)]

    @property
    def most_threads(self) -> int | None:
        found = re.search(
            r"__launch_bounds__ [( ]+(\d{1,9}) [,)]", " ".join(self.words[: self.name_at])
        )
        return int(found[1]) if found else None


class Outline:
    """All top-level definitions of a preprocessed file."""

    def __init__(self, text: str) -> None:
        self.text, self._marks = text, list(_LINE.finditer(text))
        tokens = tokenize(text)
        self._require_balance(tokens)
        self.definitions = list(_definitions(tokens, "", in_extern_c=False))
        self.kernels = [found for found in self.definitions if found.is_kernel]

    def is_unmangled(self, kernel: Definition) -> bool:
        """Whether it, or an earlier declaration of it, is `extern "C"`."""
        declared = (found for found in self.definitions if found.has_c_linkage)
        return any({kernel.name, "__global__"} <= set(found.words) for found in declared)

    def needed_by(
        self, kernels: Iterable[Definition], without: Sequence[Definition] = ()
    ) -> list[Definition]:
        """Those kernels, the functions that they can reach, and the device's declarations."""
        functions: dict[str, list[Definition]] = {}
        kept = list(kernels)
        for found in self.definitions:
            if found.name and not found.is_kernel:
                functions.setdefault(found.name, []).append(found)
            elif not found.name and not _is_for_the_host(found) and found not in without:
                kept.append(found)
        for found in kept:  # It grows as we go.
            if found.name or not _is_prototype(found):
                kept += [f for word in set(found.words) for f in functions.pop(word, [])]
        return kept

    def error(self, token: Token, text: str) -> str:
        return error_at(*self.line_of(token), text)

    def line_of(self, token: Token) -> tuple[str, int]:
        found = self._marks[bisect.bisect(self._marks, token.start, key=re.Match.start) - 1]
        line = int(found[1]) + self.text.count("\n", found.end(), token.start) - 1
        return re.sub(r"\\(.)", r"\1", found[2]), line

    def _require_balance(self, tokens: list[Token]) -> None:
        opened: list[Token] = []
        stray = None
        for token in tokens:
            if token.text in _CLOSERS:
                opened.append(token)
                if len(opened) > _MOST_OPEN:
                    problem = f"more than {_MOST_OPEN} brackets are open here"
                    raise CompileError(self.error(token, problem))
            elif token.text in _CLOSERS.values():
                if not opened or _CLOSERS[opened[-1].text] != token.text:
                    stray = token if not opened or opened[-1].text == "{" else None
                    break
                opened.pop()
        if stray or opened:
            token = stray or opened[-1]
            what = "closes nothing" if stray else "is never closed"
            problem = self.error(token, f"this '{token.text}' {what}")
            raise CompileError(f"It does not compile.\n{problem}")


def tokenize(text: str) -> list[Token]:
    return [Token(found[1], found.start()) for found in _TOKEN.finditer(text) if found[1]]


def edited(text: str, changes: Iterable[tuple[Token, str]]) -> str:
    parts, done = [], 0
    for token, replacement in sorted(changes, key=lambda change: change[0].start):
        parts += [text[done : token.start], replacement + "\n" * token.text.count("\n")]
        done = token.end
    return "".join([*parts, text[done:]])


def closing(tokens: list[Token], opening: int) -> int:
    depth = 0
    for at in range(opening, len(tokens)):
        depth += (tokens[at].text in _CLOSERS) - (tokens[at].text in _CLOSERS.values())
        if depth == 0:
            return at
    return len(tokens) - 1


def split_at_commas(tokens: list[Token]) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    depth = angles = 0
    for token in tokens:
        depth += (token.text in _CLOSERS) - (token.text in _CLOSERS.values())
        angles += 0 if depth else (token.text == "<") - (token.text == ">")
        if token.text == "," and not depth and not angles:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def declared_name(tokens: list[Token]) -> Token:
    """The last name before any size or default value."""
    end = next((at for at, token in enumerate(tokens) if token.text in ("[", "=")), len(tokens))
    return next((t for t in reversed(tokens[:end]) if t.text.isidentifier()), tokens[0])


def _outermost(tokens: list[Token]) -> list[Token]:
    """Leaves out attributes, and all that is inside brackets."""
    kept, at = [], 0
    while at < len(tokens):
        kept += [tokens[at]] * (tokens[at].text not in {*ATTRIBUTES, "(", "{"})
        at = closing(tokens, at) + 1 if tokens[at].text in _CLOSERS else at + 1
    return kept


def _definitions(tokens: list[Token], namespace: str, in_extern_c: bool) -> Iterator[Definition]:
    start = at = 0
    while at < len(tokens):
        text, end = tokens[at].text, at
        if text in _CLOSERS:
            end = closing(tokens, at)
        head = [token.text for token in tokens[start:at]] if text == "{" else []
        is_c = in_extern_c or any(token.text == '"C"' for token in tokens[start : start + 3])
        if "namespace" in head[:2] or (head[:1] == ["extern"] and len(head) == 2):
            inner = "".join(head[head.index("namespace") + 1 :]) if "namespace" in head else ""
            yield from _definitions(
                tokens[at + 1 : end], namespace + (inner and f"{inner}::"), is_c
            )
            start = end + 1
        elif head and (name_at := _function_name(tokens[start:at])) is not None:
            is_named = "operator" not in head and head[name_at - 1] not in ("::", "~")
            yield Definition(
                tokens[start : end + 1], namespace, name_at if is_named else None, is_c
            )
            start = end + 1
        elif text == ";":
            yield Definition(tokens[start : end + 1], namespace, None, is_c)
            start = end + 1
        at = end + 1


def _function_name(head: list[Token]) -> int | None:
    at, angles, name_at = 0, 0, None
    while at < len(head):
        text, before = head[at].text, head[at - 1].text if at else ""
        if text == "operator":
            return at
        if text == "(" and not angles and before not in ATTRIBUTES:
            return name_at
        if text == "=" and not angles:
            return None
        angles += (text == "<") - (text == ">")
        name_at = at if text.isidentifier() and not angles else name_at
        at = closing(head, at) + 1 if text in _CLOSERS else at + 1
    return None


def _is_prototype(found: Definition) -> bool:
    return "{" not in found.words and _function_name(found.tokens) is not None


def _is_for_the_host(found: Definition) -> bool:
    words = found.words
    return not _ON_DEVICE & set(words) and bool(_HOST_ONLY.search(" ".join(words)))


@dataclass(frozen=True)
class Entry:
    """A kernel that will be launched."""

    name: str
    """As C++ would name it from outside, with any template arguments."""
    definition: Definition
    place: Where


class Program:
    """A file's device code, cut down to what the kernels that will run can reach.

    Where host code runs, it can reach the `variables`. The definitions in `without` are left out.
    """

    def __init__(
        self,
        outline: Outline,
        libraries: Sequence[str],
        entries: list[Entry],
        has_host_code: bool = False,
        without: Sequence[Definition] = (),
    ) -> None:
        self.outline, self.libraries, self.entries = outline, libraries, entries
        needed = outline.needed_by((entry.definition for entry in entries), without)
        # Code written for NVRTC declares these for itself, and not always as the C library does.
        self.kept = [found for found in needed if not _declares_a_standard_type(found)]
        self.words = {word for found in self.kept for word in found.words}
        self.missing_headers = [name for name in libraries if not is_a_library_header(name)]
        self.variables: list[str] = []
        if has_host_code:
            self.variables = [name for found in self.kept for name in found.variable_names]
        else:
            self._require_constants()

    @property
    def tokens(self) -> list[Token]:
        tokens = (token for found in self.kept for token in found.tokens)
        return sorted(tokens, key=lambda token: token.start)

    @property
    def uses_curand(self) -> bool:
        included = any(name.startswith("curand") for name in self.libraries)
        return included and any(word.startswith("curand") for word in self.words)

    @property
    def float16_headers(self) -> list[str]:
        """CUDA's headers of 16-bit floats that it includes, or may get through a library's."""
        words = " ".join(self.words)
        is_indirect = any(re.match(_BRING_FLOAT16, name) for name in self.libraries)
        return [
            header
            for header, used in _FLOAT16_HEADERS.items()
            if header in self.libraries or (is_indirect and re.search(used, words))
        ]

    def text(self, changes: Sequence[tuple[Token, str]] = ()) -> str:
        """Returns the kept code with `changes` made. The rest is blanked, so lines do not move."""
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
