"""Builds a kernel for this CPU, as a shared library."""

import errno
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from workbench.core.errors import DeviceError
from workbench.core.scratch import ScratchFolder
from workbench.cuda.cache import cached_build
from workbench.cuda.entry import ENTRY, cpu_source
from workbench.cuda.processor import describe_processor
from workbench.cuda.signature import KERNEL_FOLDER, Kernel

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


@dataclass(frozen=True)
class Compiler:
    """A C++ compiler's command, and the file whose size and time tell its version."""

    command: tuple[str, ...]
    program: Path

    @property
    def identity(self) -> str:
        stat = self.program.resolve().stat()
        return f"{self.command} {stat.st_size} {stat.st_mtime_ns}"


def find_compiler() -> Compiler:
    if chosen := _chosen_command():
        if program := _which(chosen[0]):
            return Compiler((program, *chosen[1:]), Path(program))
        raise DeviceError(f"CXX names the compiler {chosen[0]!r}, which is not found. Unset CXX.")
    for name in ("c++", "g++", "clang++"):
        if program := _which(name):
            return Compiler((program,), Path(program))
    zig = importlib.util.find_spec("ziglang")
    if zig and zig.origin:
        return Compiler((sys.executable, "-m", "ziglang", "cc", "-x", "c++"), Path(zig.origin))
    raise DeviceError(
        "No C++ compiler is found, and the CPU kernels need one. Run `pip install ziglang`, or "
        "install the system's: `sudo apt-get install g++` (Debian, Ubuntu), "
        "`xcode-select --install` (macOS)."
    )


def working_compiler() -> Compiler:
    """Finds the compiler and tests CXX, so that its faults are not blamed on the user's source."""
    compiler = find_compiler()
    if _chosen_command():
        _require_cpp(compiler)
    return compiler


@functools.cache
def _require_cpp(compiler: Compiler) -> None:
    command = [*compiler.command, "-x", "c++", "-std=c++17", "-E", "-"]
    try:
        done = subprocess.run(command, input=b"__cplusplus", capture_output=True, timeout=60)
        if done.returncode == 0 and b"201703L" in done.stdout:
            return
        said = done.stderr.decode(errors="replace").strip()[:400] or "it said nothing"
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    raise DeviceError(f"CXX names {compiler.program}, which does not read C++ ({said}). Unset CXX.")


def _chosen_command() -> list[str]:
    """Reads CXX: a program's path, perhaps with spaces, or a command as a shell would split it."""
    text = os.environ.get("CXX", "").strip()
    try:
        return [text] if text and _which(text) else shlex.split(text)
    except ValueError as error:
        raise DeviceError(f"CXX is {text!r}, which is no command ({error}). Unset CXX.") from None


def _which(name: str) -> str | None:
    """Finds a program's absolute path, since builds run in a folder of their own."""
    found = shutil.which(name)
    return found and str(Path(found).absolute())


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
