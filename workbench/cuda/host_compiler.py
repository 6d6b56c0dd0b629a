"""Builds a kernel for this CPU, as a shared library."""

import errno
import os
import platform
import subprocess
import sys
from pathlib import Path

from workbench.core.errors import DeviceError
from workbench.core.scratch import ScratchFolder
from workbench.cuda.cache import cached_build
from workbench.cuda.entry import ENTRY, cpu_source
from workbench.cuda.processor import describe_processor
from workbench.cuda.signature import KERNEL_FOLDER, Kernel
from workbench.cuda.toolchain import Compiler, find_compiler

_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_ANOTHER = "CXX can name another compiler."
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
BUILD_SECONDS = 600  # Zig's first build also makes its own C library.
FLAGS = (
    "-std=c++17",
    "-O3",
    "-march=native" if _IS_X86 else "-mcpu=native",
    "-ffp-contract=off",  # a fused multiply-add would round differently from the GPU build
    "-fno-trapping-math",  # lets conditions become selects, so that loops vectorise
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-fPIC",
    "-shared",
)


def build_library(kernel: Kernel) -> Path:
    compiler, source = find_compiler(), cpu_source(kernel)
    cpu = sorted(describe_processor().items())  # The build uses all its instruction sets.
    toolchain = f"{compiler.identity} {FLAGS} {cpu}"
    return cached_build(
        kernel.function, _SUFFIX, source, toolchain, lambda: _compile(compiler, source, kernel)
    )


def _compile(compiler: Compiler, source: str, kernel: Kernel) -> bytes:
    failure = f"{compiler.program} could not build {kernel.source.name}"
    with ScratchFolder("build") as folder:
        Path(folder, "kernel.cpp").write_text(source, "utf-8", "backslashreplace")
        library = Path(folder, "kernel" + _SUFFIX)
        try:
            done = subprocess.run(
                [*compiler.command, *FLAGS, f"-I{KERNEL_FOLDER}", "kernel.cpp", "-o", library.name],
                cwd=folder,
                env=os.environ | {"TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=BUILD_SECONDS,
            )
        except OSError as error:
            raise DeviceError(f"{failure}: {error.strerror}. {_ANOTHER}") from error
        except subprocess.TimeoutExpired:
            raise DeviceError(f"{failure} within {BUILD_SECONDS} s. {_ANOTHER}") from None
        if done.returncode == 0:
            content = library.read_bytes() if library.is_file() else b""
            if ENTRY.encode() not in content:
                raise DeviceError(f"{failure}: it wrote no library. {_ANOTHER}")
            return content
    said = done.stderr.strip()[:4000] or f"It said nothing (status {done.returncode})."
    if os.strerror(errno.ENOSPC) in said:
        raise DeviceError(f"{failure}: the disk of {Path(folder).parent} (TMPDIR) is full.")
    in_source = f"{kernel.source.name}:" in said and kernel.source.parent != KERNEL_FOLDER
    raise DeviceError(f"{failure}:\n{said}" if in_source else f"{failure}. {_ANOTHER}\n{said}")
