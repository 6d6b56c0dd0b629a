"""Finds this machine's C++ compiler. The page's server uses it too, so it must not need torch."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from workbench.core.errors import DeviceError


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
