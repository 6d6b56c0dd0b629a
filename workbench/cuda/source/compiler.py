"""Runs the host's compiler on the user's CUDA, within limits, and quotes what it objects to."""

import contextlib
import linecache
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from workbench.core.errors import DeviceError, InputError
from workbench.core.findings import Where
from workbench.core.scratch import ScratchFolder
from workbench.cuda.nvidia_files import include_folders
from workbench.cuda.toolchain import working_compiler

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
_QUOTED_ERROR = re.compile(r"(?m)^(.+):(\d+): error: (.*)")
_OWN_FOLDER = str(Path(__file__).parents[1])

EMULATED_ARCHITECTURE = 75
MAX_EXPANDED_BYTES = 4_000_000
# The emulator and NVRTC have what these declare, even if an -I folder holds the toolkit's own.
_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
    *("device_functions.h", "device_atomic_functions.h", "math_functions.h", "vector_types.h"),
    *("curand.h", "curand_kernel.h", "curand_normal.h", "curand_uniform.h"),
    *("curand_philox4x32_x.h", "math_constants.h", "cuda_fp16.h", "cuda_bf16.h"),
    *("cooperative_groups.h", "math.h", "stdio.h", "stdlib.h", "stdint.h", "float.h", "assert.h"),
)
_MARK = "__wb_header__"

_LIBRARIES = r"[\w/]+$|(torch|ATen|c10|pybind11|thrust|cub|sys)/|cuda|curand|device_|cooperative"


class CompileError(InputError):
    """The user's source does not compile. Each error is a line `file:line: error: text`."""

    @property
    def where(self) -> Where:
        """The place of the first error."""
        found = _QUOTED_ERROR.search(str(self))
        return Where(found[1], int(found[2])) if found else Where()

    @property
    def first(self) -> str:
        """The first error, without its place."""
        found = _QUOTED_ERROR.search(str(self))
        return found[3] if found else str(self)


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
    """Quotes a compiler's errors. One inside our headers goes on the user's own line."""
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


@dataclass(frozen=True)
class Source:
    """The text of the user's CUDA file."""

    name: str
    """What messages call it."""
    text: str
    folders: tuple[Path, ...]
    """Where its headers are looked for."""


@dataclass(frozen=True)
class Expanded:
    """A source after preprocessing."""

    text: str
    """With `#line` directives that lead back to the files."""
    libraries: tuple[str, ...]
    """The headers that were left out."""


def emulated_architecture(source: Source) -> int:
    """The card that the emulator poses as. Code for bfloat16 is often left out on older ones."""
    return 80 if re.search("bf16|bfloat16", source.text) else EMULATED_ARCHITECTURE


def line_directive(file: str, line: int) -> str:
    quoted = file.replace("\\", "\\\\").replace('"', '\\"')
    return f'#line {line} "{quoted}"'


def preprocess(source: Source, defines: Sequence[str], architecture: int) -> Expanded:
    """Expands a file's macros and its own headers. Libraries' headers are only noted."""
    lines = source.text.splitlines(keepends=True)
    linecache.cache[source.name] = (len(source.text), None, lines, source.name)  # for quoting
    with ScratchFolder("source") as name:
        folder, stubs = Path(name), Path(name, "stubs")
        Path(name, "source").mkdir()
        Path(name, "source/main").write_text(
            f"{line_directive(source.name, 1)}\n{source.text}\n", encoding="utf-8", errors="replace"
        )
        command = [
            *working_compiler().command,
            *("-x", "c++", "-std=c++17", "-nostdinc", "-w", "source/main", "-o", "out"),
            *("-D__CUDACC__", "-D__NVCC__", "-DCUDART_VERSION=13000", "-D__CUDACC_VER_MAJOR__=13"),
            f"-D__CUDA_ARCH__={architecture}0",
            *(f"-I{path}" for path in (stubs, *source.folders)),
            *(f"-D{define}" for define in defines),
        ]
        for header in _BUILT_IN:
            _write_stub(stubs, header)
        # Each missing <header> ends a run, so -MG lists them all first.
        headers = run_tool([*command, "-M", "-MG", "-H"], folder).stderr
        # The page watches them for changes, also if one of them has an error.
        for included in set(re.findall(r"(?m)^\.+ (.*)", headers)):
            sys.audit("workbench.include", included)
        listed = (
            Path(name, "out").read_text("utf-8", "replace") if Path(name, "out").exists() else ""
        )
        for header in re.findall(r"(?<!\S)(?<!\\ )\w[\w+-]*(?:/[\w+-]+)*(?:\.\w+)?(?!\S)", listed):
            _write_stub(stubs, header)
        done = run_tool([*command, "-E"], folder)
        if done.returncode:
            raise compile_error(done.stderr)
        if Path(name, "out").stat().st_size > MAX_EXPANDED_BYTES:
            raise CompileError(
                f"With its headers, {source.name} is larger than {MAX_EXPANDED_BYTES:,} bytes."
            )
        text = Path(name, "out").read_text("utf-8", "replace")
    libraries = tuple(dict.fromkeys(re.findall(f'{_MARK} "(.*)"', text)))
    text = re.sub(f'(?m)^(# 0 "|# \\d+ "{re.escape(name)}|{_MARK}).*\n', "", text)
    return Expanded(re.sub(r'(?m)^# (\d+ ".*")[ \d]*$', r"#line \1", text), libraries)


def _write_stub(stubs: Path, header: str) -> None:
    path = stubs / header
    if not path.is_dir() and not any(parent.is_file() for parent in path.parents):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{_MARK} "{header}"\n')


def is_a_library_header(name: str) -> bool:
    folders = [Path("/usr/include"), *include_folders()]
    known = re.match(_LIBRARIES, name) or name in ("float.h", "stddef.h", "stdarg.h", "stdbool.h")
    return bool(known) or any((folder / name).is_file() for folder in folders)
