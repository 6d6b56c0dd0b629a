"""Builds a kernel into a program: its own code, instrumented, and the emulator's runtime."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workbench.core.errors import DeviceError
from workbench.core.scratch import ScratchFolder
from workbench.cuda.cache import cached_build
from workbench.cuda.emulation.translate import translate
from workbench.cuda.host_compiler import Compiler, find_compiler
from workbench.cuda.source.headers import find_header
from workbench.cuda.source.program import Program
from workbench.cuda.source.tools import CompileError, compile_error, run_tool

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
    """An unknown name may be an intrinsic that we lack, or come from a header that is missing."""
    message = str(compile_error(log))
    unknown = re.search(r"'(\w+)' (was not declared|has not been|does not name|is not a mem)", log)
    if not unknown:
        return CompileError(message)
    in_groups = unknown[2] == "is not a mem" and "cooperative_groups" in program.words
    if in_groups or re.match(
        r"__|atomic|cu(da|rand)?[A-Z_]|(erf|normcdf|r?norm|cyl_)\w*f?$", unknown[1]
    ):
        note = f"If '{unknown[1]}' is part of CUDA and its header is included, it is not emulated."
        return CompileError(f"{message}\n{note}")
    note = f"These headers were not found (see -I): {', '.join(program.missing_headers)}."
    return CompileError(f"{message}\n{note}" if program.missing_headers else message)


def _link_error(log: str) -> CompileError:
    if "relocation truncated" in log:
        return CompileError("Its __device__ variables are too large: the emulator's limit is 2 GB.")
    if missing := re.search(r"undefined reference to `(.*)'", log):
        return CompileError(f"{missing[1]} is declared, but this file does not define it.")
    return CompileError(f"It does not link:\n{log.strip()[:2000]}")
