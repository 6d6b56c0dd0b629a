"""Builds a kernel for the emulator: translated to C++, instrumented, and linked to the runtime."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workbench.core.errors import DeviceError
from workbench.core.scratch import ScratchFolder
from workbench.cuda.cache import cached_build
from workbench.cuda.nvidia_files import find_header
from workbench.cuda.source.compiler import CompileError, compile_error, run_tool
from workbench.cuda.source.program import (
    ATTRIBUTES,
    Outline,
    Program,
    Token,
    closing,
    declared_name,
    split_at_commas,
)
from workbench.cuda.toolchain import Compiler, find_compiler

HERE = Path(__file__).parent
_COMMON = ("-std=c++17", "-w", "-pipe", "-fno-exceptions", "-fno-rtti", "-fno-pie")
_RUNTIME_FLAGS = (*_COMMON, "-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    *_COMMON,
    *(
        "-O1",
        "-gdwarf-4",
        "-g1",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fsigned-char",
        "-U_FORTIFY_SOURCE",
    ),
    # The runtime supplies the functions that these call.
    "-fsanitize=thread,bounds,return,float-cast-overflow,shift-exponent",
    *("--param=tsan-instrument-func-entry-exit=0", "-fstack-protector-strong"),
    # A faulty kernel must do what it says, not what the optimiser may assume.
    *("-fwrapv", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks", "-fcheck-new"),
    *(
        "-fno-aggressive-loop-optimizations",
        "-fno-allocation-dce",
        "-fno-tree-dse",
        "-fstack-clash-protection",
    ),
    *("-fno-threadsafe-statics", "-fmax-errors=10", "-fno-diagnostics-show-caret"),
    f"-I{HERE / 'device'}",
)

ENTRY_FILE = "the kernel's name"

_REFUSED = {
    r"(asm|__asm|__asm__) (\(|volatile|__volatile__)": "inline PTX",
    r"<<< .*": "launching a kernel from a kernel",
    r"cub ::": "CUB",
    r"thrust ::": "Thrust",
    r"cuda ::": "libcu++ (cuda::)",
    r"(nvcuda|wmma) ::": "tensor cores (wmma)",
    r"__nv_(fp[468]|cvt_)\w+ .*": "8-bit floats, and smaller ones",
    r"(tex[123]D\w*|surf[123]D\w*|cudaTextureObject_t) .*": "textures and surfaces",
    r"(texture|surface) <": "textures and surfaces",
    r"curandState(Mtgp32|Sobol|ScrambledSobol)\w* .*": "a generator that the host must set up",
    r"(clock|clock64) \(": "the GPU's clock",
    r"(this_grid|this_cluster|coalesced_threads) \(": "a group other than a block or a tile",
}
_LIBRARY = {"malloc", "free", "memcpy", "memset", "printf"}
_HOST_FUNCTIONS = {"rand", "srand", "drand48", "random", "time", "exit", "abort", "calloc"}
# NVRTC has no C library, so a kernel or a table may have one of its names.
_TAKEN_NAMES = {"select", "random", "rand", "index", "gamma", "remove", "y0", "y1", "j0", "j1"}
_STANDARD_HEADERS = {"algorithm", "array", "functional", "numeric", "tuple", "initializer_list"}


class RefusedError(CompileError):
    """The source uses something that a GPU has, and the emulator lacks."""

    def __init__(self, message: str, what: str) -> None:
        super().__init__(message)
        self.what = what


def build_program(program: Program) -> Path:
    source, compiler = translate(program), _gnu_compiler()
    curand = find_header("curand_kernel.h") if program.uses_curand else None
    flags = (*_KERNEL_FLAGS, *(["-DWB_CURAND", f"-idirafter{curand.parent}"] if curand else []))
    toolchain = (
        f"{compiler.identity} {flags} {curand and curand.stat().st_mtime_ns} {_own_sources()}"
    )

    def build() -> bytes:
        runtime, prelude = _prebuilt(compiler, flags, toolchain)
        with ScratchFolder("build") as name:
            folder = Path(name)
            (folder / "kernel.cpp").write_text(source, encoding="utf-8")
            # Should the compiler reject the precompiled header, it reads the plain one.
            (folder / "prelude.h.gch").symlink_to(prelude)
            (folder / "prelude.h").write_bytes(b'#include "%s/device/prelude.h"\n' % bytes(HERE))
            command = [*compiler.command, *flags, "-include", "prelude.h", "-c", "kernel.cpp"]
            if (done := run_tool(command, folder)).returncode:
                raise _explained(done.stderr, program)
            command = [*compiler.command, "-no-pie", "-Wl,--as-needed", str(runtime), "kernel.o"]
            if (done := run_tool(command, folder)).returncode:
                raise _link_error(done.stderr)
            return (folder / "a.out").read_bytes()

    path = cached_build("emulated", ".run", source, toolchain, build)
    if not os.access(path, os.X_OK):  # The cache may be read-only.
        path.chmod(0o755)
    return path


@functools.cache
def _gnu_compiler() -> Compiler:
    compiler = find_compiler()
    said = run_tool([*compiler.command, "--version"], HERE).stdout
    if sys.platform == "linux" and "Free Software" in said:
        return compiler
    if sys.platform == "linux" and (program := shutil.which("g++")):
        return Compiler((program,), Path(program))
    raise DeviceError(
        "Emulating CUDA on the CPU needs Linux and g++ (Debian: `sudo apt-get install g++`)."
    )


@functools.cache
def _own_sources() -> str:
    files = [*sorted(HERE.glob("[dr]*/**/*.*")), HERE.parent / "source/signature.h"]
    return "".join(path.read_text("utf-8") for path in files)


def _prebuilt(compiler: Compiler, flags: Sequence[str], toolchain: str) -> list[Path]:
    """The runtime and the precompiled header, which every kernel shares."""

    def build(name: str, suffix: str, arguments: list[str | Path]) -> Path:
        def run() -> bytes:
            with ScratchFolder("build") as folder:
                done = run_tool([*compiler.command, *arguments, "-o", "out"], Path(folder))
                if done.returncode:
                    raise DeviceError(f"g++ could not build the emulator:\n{done.stderr[:4000]}")
                return Path(folder, "out").read_bytes()

        return cached_build(name, suffix, "", toolchain, run)

    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(build, "runtime", ".o", [*_RUNTIME_FLAGS, "-c", HERE / "runtime/main.cpp"]),
            pool.submit(
                build, "prelude", ".gch", [*flags, "-xc++-header", HERE / "device/prelude.h"]
            ),
        ]
        return [future.result() for future in builds]


def _explained(log: str, program: Program) -> CompileError:
    """Words a compiler's error. An unknown name may be an intrinsic, or from a missing header."""
    message = str(compile_error(log))
    unknown = re.search(r"'(\w+)' (was not declared|has not been|does not name|is not a mem)", log)
    if not unknown:
        return CompileError(message)
    in_groups = unknown[2] == "is not a mem" and "cooperative_groups" in program.words
    if in_groups or re.match(
        r"__|atomic|cu(da|rand)?[A-Z_]|(erf|normcdf|r?norm|cyl_)\w*f?$", unknown[1]
    ):
        note = f"If '{unknown[1]}' is part of CUDA and its header is included, it is not emulated."
        return RefusedError(f"{message}\n{note}", f"'{unknown[1]}'")
    note = f"These headers were not found (see -I): {', '.join(program.missing_headers)}."
    return CompileError(f"{message}\n{note}" if program.missing_headers else message)


def _link_error(log: str) -> CompileError:
    if "relocation truncated" in log:
        message = "Its __device__ variables are too large: the emulator's limit is 2 GB."
        return RefusedError(message, "over 2 GB of __device__ variables")
    if missing := re.search(r"undefined reference to `(.*)'", log):
        return CompileError(f"{missing[1]} is declared, but this file does not define it.")
    return CompileError(f"It does not link:\n{log.strip()[:2000]}")


def translate(program: Program) -> str:
    """Turns device code into C++ for the emulator, or refuses it by name."""
    tokens = program.tokens
    require_emulated(program.outline, tokens)
    headers = [f"<{name}>" for name in program.libraries if name in _STANDARD_HEADERS]
    headers *= "std" in program.words
    if "math_constants.h" in program.libraries:
        headers.append(f'"{find_header("math_constants.h")}"')
    headers += [f'"{name}"' for name in program.float16_headers]
    if "cooperative_groups" in program.words:
        headers.append('"groups.h"')
    own = {name for found in program.kept for name in (found.name, *found.variable_names)}
    entries = "".join(f"WB_ENTRY(::{entry.name}), " for entry in program.entries)
    variables = "".join(f"wb::variable(::{name}), " for name in program.variables)
    return (
        "".join(f"#include {header}\n" for header in headers)
        + "".join(f"#define {name} wb_own_{name}\n" for name in sorted(own & _TAKEN_NAMES))
        + program.text(
            [
                *_renamed(tokens),
                *_shared(tokens),
                *_guarded(program),
                *_defined(program),
                *_empty_loops(tokens),
            ]
        )
        + f'\n#line 1 "{ENTRY_FILE}"\nwb::Entry wb::entries[] = {{{entries}{{}}}};\n'
        + f"const wb::Variable wb::variables[] = {{{variables}{{}}}};\n"
    )


def require_emulated(outline: Outline, tokens: list[Token]) -> None:
    """Raises an error at the first of these tokens that the emulator cannot run."""
    refused = re.compile("|".join(f"(?P<_{n}>{pattern})" for n, pattern in enumerate(_REFUSED)))
    own = {found.name for found in outline.definitions}
    for before, token, after in zip([*tokens[-1:], *tokens], tokens, tokens[1:], strict=False):
        problem = f"'{token.text}' is not emulated on the CPU"
        if found := refused.fullmatch(f"{token.text} {after.text}"):
            what = list(_REFUSED.values())[int(str(found.lastgroup)[1:])]
            message = outline.error(token, f"{problem}: {what}")
            raise RefusedError(message, f"'{token.text}' ({what})")
        if token.text in _HOST_FUNCTIONS - own and _is_call(before, after):
            what = "a host function, which no GPU has either"
            raise CompileError(outline.error(token, f"{problem}: {what}"))


def _is_call(before: Token, after: Token) -> bool:
    """Whether the tokens around a name make it a call of a free function."""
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
    """Puts an instruction in empty loops, so that a hang is not blamed on the line before."""
    for at, token in enumerate(tokens[:-1]):
        if token.text in ("for", "while"):
            body = tokens[(start := closing(tokens, at + 1) + 1) : start + 2]
            if [part.text for part in body] == ["{", "}"]:
                yield body[0], '{ asm volatile("nop");'


def _guarded(program: Program) -> Iterator[tuple[Token, str]]:
    """Puts a gap after each `__device__` and `__constant__` array, where an overrun shows."""
    for found in program.kept:
        words = found.words
        plain = not {"{", "=", "extern", "template", "__shared__"} & set(words)
        spaces = [token for token in found.tokens if token.text in ("__device__", "__constant__")]
        if plain and spaces and "[" in words and "(" not in words[: words.index("[")]:
            yield spaces[0], "WB_IN_ORDER"
            yield found.tokens[-1], f"; WB_IN_ORDER wb::Gap wb_gap_{found.tokens[0].start};"


def _defined(program: Program) -> Iterator[tuple[Token, str]]:
    """Drops the `extern` of a variable that is declared only once, as CUDA's compilers do."""
    for found in program.kept if program.variables else []:
        names = found.variable_names
        if names and program.variables.count(names[0]) == 1:
            yield from (
                (token, "") for token in found.tokens[:2] if token.text in ("extern", '"C"')
            )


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
