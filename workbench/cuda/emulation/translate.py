"""Turns device code into C++ for the emulator, or refuses it by name."""

import re
from collections.abc import Iterator

from workbench.cuda.source.headers import find_header
from workbench.cuda.source.outline import ATTRIBUTES, Token, closing, declared_name, split_at_commas
from workbench.cuda.source.program import Program
from workbench.cuda.source.tools import CompileError

ENTRY_FILE = "the kernel's name"

_REFUSED = {
    r"(asm|__asm|__asm__) (\(|volatile|__volatile__)": "inline PTX",
    r"<<< .*": "launching a kernel from a kernel",
    r"cub ::": "CUB",
    r"thrust ::": "Thrust",
    r"cuda ::": "libcu++ (cuda::)",
    r"(nvcuda|wmma) ::": "tensor cores (wmma)",
    r"(__half2?|__nv_bfloat162?|nv_bfloat16|__nv_fp8\w+) .*": "16-bit and 8-bit floats",
    r"(tex[123]D\w*|surf[123]D\w*|cudaTextureObject_t) .*": "textures and surfaces",
    r"curandState(Mtgp32|Sobol|ScrambledSobol)\w* .*": "a generator that the host must set up",
    r"(clock|clock64) \(": "the GPU's clock",
    r"(this_grid|this_cluster|coalesced_threads) \(": "a group other than a block or a tile",
}
_LIBRARY = {"malloc", "free", "memcpy", "memset", "printf"}
_HOST_FUNCTIONS = {"rand", "srand", "drand48", "random", "time", "exit", "abort", "calloc"}
_STANDARD_HEADERS = {"algorithm", "array", "functional", "numeric", "tuple", "initializer_list"}


def translate(program: Program) -> str:
    tokens = program.tokens
    _refuse(program, tokens)
    headers = [f"<{name}>" for name in program.libraries if name in _STANDARD_HEADERS]
    headers *= "std" in program.words
    if "math_constants.h" in program.libraries:
        headers.append(f'"{find_header("math_constants.h")}"')
    if "cooperative_groups" in program.words:
        headers.append('"groups.h"')
    entries = ", ".join(f"WB_ENTRY(::{entry.name})" for entry in program.entries)
    return (
        "".join(f"#include {header}\n" for header in headers)
        + program.text(
            [*_renamed(tokens), *_shared(tokens), *_guarded(program), *_empty_loops(tokens)]
        )
        + f'\n#line 1 "{ENTRY_FILE}"\nconst wb::Entry wb::entries[2] = {{{entries}}};\n'
    )


def _refuse(program: Program, tokens: list[Token]) -> None:
    patterns = dict(_REFUSED)
    if "cuda_fp16.h" in program.libraries:
        patterns[r"half2? [*\w]+"] = "16-bit floats"
    refused = re.compile("|".join(f"(?P<_{n}>{pattern})" for n, pattern in enumerate(patterns)))
    own = {found.name for found in program.outline.definitions}
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        what = None
        if found := refused.fullmatch(f"{token.text} {after.text}"):
            what = list(patterns.values())[int(str(found.lastgroup)[1:])]
        elif token.text in _HOST_FUNCTIONS - own and _is_call(before, after):
            what = "a host function, which no GPU has either"
        if what:
            problem = f"'{token.text}' is not emulated on the CPU: {what}"
            raise CompileError(program.outline.error(token, problem))


def _is_call(before: Token, after: Token) -> bool:
    """Of a free function: not a method's, and no declaration."""
    declares = before.text.isidentifier() and before.text not in ("return", "else")
    return after.text == "(" and before.text not in (".", "->") and not declares


def _renamed(tokens: list[Token]) -> Iterator[tuple[Token, str]]:
    for at, token in enumerate(tokens[1:-1], 1):
        if token.text in _LIBRARY and _is_call(tokens[at - 1], tokens[at + 1]):
            yield token, f"wb_{token.text}"
            if tokens[at - 2].text == "std":
                yield tokens[at - 2], ""
    yield from ((token, "") for token in tokens if token.text == "__noinline__")


def _empty_loops(tokens: list[Token]) -> Iterator[tuple[Token, str]]:
    """With no instruction of its own, a loop that hangs would be blamed on the line before."""
    for at, token in enumerate(tokens[:-1]):
        if token.text in ("for", "while"):
            body = tokens[(start := closing(tokens, at + 1) + 1) : start + 2]
            if [part.text for part in body] == ["{", "}"]:
                yield body[0], '{ asm volatile("nop");'


def _guarded(program: Program) -> Iterator[tuple[Token, str]]:
    """Puts a gap after each `__device__` array, where an overrun shows."""
    for found in program.kept:
        words = found.words
        plain = not {"{", "=", "extern", "template", "__shared__"} & set(words)
        if (
            plain
            and "__device__" in words
            and "[" in words
            and "(" not in words[: words.index("[")]
        ):
            yield found.tokens[words.index("__device__")], "WB_IN_ORDER"
            yield found.tokens[-1], f"; WB_IN_ORDER wb::Gap wb_gap_{found.tokens[0].start};"


def _shared(tokens: list[Token]) -> Iterator[tuple[Token, str]]:
    """`__shared__ float a[4];` becomes a typedef, and a reference to memory of that type."""
    for at, token in enumerate(tokens):
        if token.text != "__shared__":
            continue
        start = at
        while start and tokens[start - 1].text not in (";", "{", "}"):
            start -= 1
        declaration, blanked = [], []
        end = start
        while end < len(tokens) - 1 and tokens[end].text != ";":
            text = tokens[end].text
            last = closing(tokens, end + 1) if text in ATTRIBUTES - {"decltype"} else end
            if last > end or text in ("static", "extern"):
                blanked += tokens[end : last + 1]
            else:
                last = closing(tokens, end) if text == "{" else end
                declaration += tokens[end : last + 1]
            end = last + 1
        dynamic = str(any(token.text == "extern" for token in blanked)).lower()
        names = [declared_name(part) for part in split_at_commas(declaration) if part]
        references = "".join(
            f' auto& {name} = wb::shared<wb_{name}_t, {dynamic}>([] {{}}, "{name}");'
            for name, _ in names
        )
        yield from ((token, "") for token in blanked)
        yield from ((name, f"wb_{name.text}_t") for name in names if name != token)
        yield from ((token, "typedef"), (tokens[end], ";" + references))
