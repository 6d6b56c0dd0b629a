"""Expands a file's macros and its own headers. Libraries' headers are only noted."""

import linecache
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.core.scratch import ScratchFolder
from workbench.cuda.host_compiler import working_compiler
from workbench.cuda.source.tools import CompileError, compile_error, run_tool

MAX_EXPANDED_BYTES = 4_000_000
# Either target has what these declare, even if an -I folder holds the toolkit's own.
_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
    *("device_functions.h", "device_atomic_functions.h", "math_functions.h", "vector_types.h"),
    *("curand.h", "curand_kernel.h", "curand_normal.h", "curand_uniform.h"),
    *("curand_philox4x32_x.h", "math_constants.h", "cuda_fp16.h", "cuda_bf16.h"),
    *("cooperative_groups.h", "math.h", "stdio.h", "stdlib.h", "stdint.h", "float.h", "assert.h"),
)
_MARK = "__wb_header__"


@dataclass(frozen=True)
class Source:
    name: str
    """What messages call it."""
    text: str
    folders: tuple[Path, ...]
    """Where its headers are looked for."""


@dataclass(frozen=True)
class Expanded:
    text: str
    """With `#line` directives that lead back to the files."""
    libraries: tuple[str, ...]
    """The headers that were left out."""


def preprocess(source: Source, defines: Sequence[str], architecture: int) -> Expanded:
    lines = source.text.splitlines(keepends=True)
    linecache.cache[source.name] = (len(source.text), None, lines, source.name)  # for quoting
    with ScratchFolder("source") as name:
        folder, stubs = Path(name), Path(name, "stubs")
        quoted = source.name.replace("\\", "\\\\").replace('"', '\\"')
        Path(name, "source").mkdir()
        Path(name, "source/main").write_text(
            f'#line 1 "{quoted}"\n{source.text}\n', encoding="utf-8", errors="replace"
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
        run_tool([*command, "-M", "-MG"], folder)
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
    for included in set(re.findall(r'(?m)^# 1 "(.*)" 1', text)):
        sys.audit("workbench.include", included)  # The page watches it for changes.
    libraries = tuple(dict.fromkeys(re.findall(f'{_MARK} "(.*)"', text)))
    text = re.sub(f'(?m)^(# 0 "|# \\d+ "{re.escape(name)}|{_MARK}).*\n', "", text)
    return Expanded(re.sub(r'(?m)^# (\d+ ".*")[ \d]*$', r"#line \1", text), libraries)


def _write_stub(stubs: Path, header: str) -> None:
    path = stubs / header
    if not path.is_dir() and not any(parent.is_file() for parent in path.parents):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{_MARK} "{header}"\n')
