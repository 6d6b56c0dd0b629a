"""The top-level definitions of preprocessed CUDA, so that host code can be left out.

This reads brackets and names only. Types are the compiler's business: see signature.h.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from workbench.cuda.source.tools import CompileError, error_at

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


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class Definition:
    tokens: list[Token]
    namespace: str
    name_at: int | None
    """The index of its name, if it is a function with a body."""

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
    def most_threads(self) -> int | None:
        found = re.search(
            r"__launch_bounds__ [( ]+(\d{1,9}) [,)]", " ".join(self.words[: self.name_at])
        )
        return int(found[1]) if found else None


class Outline:
    def __init__(self, text: str) -> None:
        self.text = text
        tokens = tokenize(text)
        self._require_balance(tokens)
        self.definitions = list(_definitions(tokens, ""))
        self.kernels = [found for found in self.definitions if found.is_kernel]

    def needed_by(self, kernels: Iterable[Definition]) -> list[Definition]:
        """Those kernels, the functions that they can reach, and the device's declarations."""
        functions: dict[str, list[Definition]] = {}
        kept = list(kernels)
        for found in self.definitions:
            if found.name and not found.is_kernel:
                functions.setdefault(found.name, []).append(found)
            elif not found.name and not _is_for_the_host(found):
                kept.append(found)
        for found in kept:  # It grows as we go.
            if found.name or not _is_prototype(found):
                kept += [f for word in set(found.words) for f in functions.pop(word, [])]
        return kept

    def error(self, token: Token, text: str) -> str:
        return error_at(*self.line_of(token), text)

    def line_of(self, token: Token) -> tuple[str, int]:
        *_, found = _LINE.finditer(self.text, 0, token.start)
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


def _definitions(tokens: list[Token], namespace: str) -> Iterator[Definition]:
    start = at = 0
    while at < len(tokens):
        text, end = tokens[at].text, at
        if text in _CLOSERS:
            end = closing(tokens, at)
        head = [token.text for token in tokens[start:at]] if text == "{" else []
        if "namespace" in head[:2] or (head[:1] == ["extern"] and len(head) == 2):
            inner = "".join(head[head.index("namespace") + 1 :]) if "namespace" in head else ""
            yield from _definitions(tokens[at + 1 : end], namespace + (inner and f"{inner}::"))
            start = end + 1
        elif head and (name_at := _function_name(tokens[start:at])) is not None:
            is_named = "operator" not in head and head[name_at - 1] not in ("::", "~")
            yield Definition(tokens[start : end + 1], namespace, name_at if is_named else None)
            start = end + 1
        elif text == ";":
            yield Definition(tokens[start : end + 1], namespace, None)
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
