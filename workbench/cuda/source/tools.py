"""Running the compiler on somebody's code, within limits, and quoting what it objects to."""

import contextlib
import linecache
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from workbench.core.errors import DeviceError, InputError

TOOL_SECONDS = 30
MEMORY_BYTES = 4 << 30
_FILE_BYTES = 256 << 20
_MOST_ERRORS = 5
# As g++ writes it, and as NVRTC does.
_DIAGNOSTIC = re.compile(
    r"(?m)^(?P<file>.+?)(?::(\d+)(?::\d+)?|\((\d+)\)): +"
    r"(?:(?:fatal |catastrophic )?error[^:\n]*: (?P<text>.*)"
    r"|required from here|note: in expansion.*)$"
)
_OWN_FOLDER = str(Path(__file__).parents[1])


class CompileError(InputError):
    """Each error is on a line of its own, as `file:line: error: text`."""


def limited(command: Sequence[str | Path]) -> list[str | Path]:
    """The command, with limits on its memory and on the files that it writes."""
    limits = f"ulimit -v {MEMORY_BYTES >> 10}; ulimit -f {_FILE_BYTES // 512}; ulimit -c 0"
    script = f'{{ {limits}; }} 2>/dev/null; exec "$@"'
    return ["/bin/sh", "-c", script, "sh", *command]


def run_tool(command: Sequence[str | Path], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        process = subprocess.Popen(
            limited(command),
            cwd=folder,
            env={**os.environ, "LC_ALL": "C", "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise DeviceError(f"Cannot run {command[0]}: {error.strerror}.") from error
    with process:
        try:
            said = process.communicate(timeout=TOOL_SECONDS)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            process.kill()
            raise CompileError(f"The compiler did not finish within {TOOL_SECONDS} s.") from None
    return subprocess.CompletedProcess(command, process.returncode, *said)


def error_at(file: str, line: int, text: str) -> str:
    # A #line may name anything, such as a device that never ends.
    quotable = file in linecache.cache or os.path.isfile(file)  # noqa: PTH113
    quoted = linecache.getline(file, line).strip()[:160] if quotable else ""
    return f"{file}:{line}: error: {text}" + (f"\n    {quoted}" if quoted else "")


def compile_error(log: str) -> CompileError:
    """An error inside one of our headers is put on the user's line that led there."""
    if re.search("out of memory|memory exhausted|Cannot allocate", log):
        return CompileError(f"The compiler ran out of its {MEMORY_BYTES >> 30} GB of memory.")
    errors: dict[tuple[str, int], str] = {}
    place, unplaced = None, None
    for found in _DIAGNOSTIC.finditer(log):
        if not found["file"].startswith(_OWN_FOLDER) or found["file"].endswith(".cu"):
            place = found["file"], int(found[2] or found[3])
        unplaced = found["text"] or unplaced
        if place and unplaced:
            errors.setdefault(place, unplaced[:300])
            place, unplaced = None, None
    lines = [error_at(*place, text) for place, text in list(errors.items())[:_MOST_ERRORS]]
    return CompileError("It does not compile.\n" + ("\n".join(lines) or log.strip()[:2000]))
