"""Runs a plain CUDA kernel on a GPU: NVRTC builds it, and it is launched on torch's memory."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.core.findings import Where
from workbench.cuda.backend import Runner
from workbench.cuda.cache import cached_build
from workbench.cuda.driver.launcher import Shape
from workbench.cuda.driver.library import (
    INVALID_VALUE,
    LAUNCH_OUT_OF_RESOURCES,
    OUT_OF_MEMORY,
    DriverError,
)
from workbench.cuda.gpu import GpuBackend
from workbench.cuda.machine import SHARED_BYTES, UNWRITTEN, CType, Geometry, Launches, Outcome, Use
from workbench.cuda.nvidia_files import find_header, include_folders
from workbench.cuda.nvrtc import Compiled, compile_source, find_nvrtc
from workbench.cuda.source.compiler import CompileError, compile_error
from workbench.cuda.source.program import Program

_HEADERS = Path(__file__).parent / "source"
_WITHOUT_CCCL = _HEADERS / "without_cccl"
_CCCL_LIBRARIES = r"cub/|cuda/|cooperative_groups"
_DEVICE_LIBRARIES = _CCCL_LIBRARIES + r"|cuda_(fp|bf)|mma\.h|math_constants\.h"
_GUARD_BYTES, _GUARD = 1 << 16, 0x5A  # on each side of an array
# With these the driver declines a launch. Any other error comes from a kernel that ran.
_REFUSALS = (INVALID_VALUE, OUT_OF_MEMORY, LAUNCH_OUT_OF_RESOURCES)


class _Array(NamedTuple):
    name: str
    use: Use
    element: int
    guarded: torch.Tensor

    @property
    def inside(self) -> torch.Tensor:
        return self.guarded[_GUARD_BYTES:-_GUARD_BYTES]


def gpu_source(program: Program) -> str:
    headers = [name for name in program.libraries if re.match(_DEVICE_LIBRARIES, name)]
    headers += [name for name in program.float16_headers if name not in headers]
    if program.uses_curand:
        headers.append(find_header("curand_kernel.h", cuda_major=find_nvrtc().major).name)
    types = "".join(
        f"typedef decltype(&::{entry.name}) wb_entry_{number};\n"
        for number, entry in enumerate(program.entries)
    )
    return f"""{"".join(f"#include <{name}>{chr(10)}" for name in headers)}
#include "nvrtc_prelude.h"
#include "signature.h"
{program.text()}
#line 1 "the kernel's name"
{types}
extern "C" __global__ void wb_describe(int entry, int* out) {{
    if (entry) wb::describe(wb_entry_{len(program.entries) - 1}(), out);
    else wb::describe(wb_entry_0(), out);
}}
"""


def build_module(program: Program, architecture: str) -> tuple[Path, list[str]]:
    """The cubin, and the kernels' names in it."""
    source = gpu_source(program)
    flags = ["--std=c++17", "-default-device", f"--gpu-architecture={architecture}"]
    flags += [f"-I{folder}" for folder in _folders_for(program)]

    @functools.cache
    def build() -> Compiled:
        compiled = compile_source(source, flags, [f"&::{entry.name}" for entry in program.entries])
        if not compiled.cubin:
            hint = "That is NVRTC, which has no C++ library. --device cpu emulates the kernel."
            raise CompileError(f"{compile_error(compiled.log)}\n{hint}")
        return compiled

    files = sorted([*_HEADERS.glob("*.h"), *filter(Path.is_file, _WITHOUT_CCCL.rglob("*"))])
    own = "".join(path.read_text("utf-8") for path in files)
    toolchain = f"nvrtc {find_nvrtc()} {flags} {own}"
    names = cached_build(
        "plain", ".names", source, toolchain, lambda: " ".join(build().names).encode()
    )
    cubin = cached_build("plain", ".cubin", source, toolchain, lambda: build().cubin)
    return cubin, names.read_text().split()


def _folders_for(program: Program) -> list[Path]:
    """Where headers are sought. Only a kernel that includes one of CCCL's needs that installed."""
    major = find_nvrtc().major
    if any(re.match(_CCCL_LIBRARIES, name) for name in program.libraries):
        find_header("cuda/std/type_traits", "nvidia-cuda-cccl", major)
        return [_HEADERS, *include_folders(major)]
    return [_HEADERS, _WITHOUT_CCCL, *include_folders(major)]


class PlainGpu:
    """The `Machine` that runs the user's kernel on a GPU.

    A GPU says little of a fault. Only a write just outside an array is traced, by a guard zone.
    """

    def __init__(self, backend: GpuBackend, program: Program) -> None:
        self._backend, self._arrays = backend, dict[int, _Array]()
        cubin, names = build_module(program, backend.architecture)
        self._module = backend.load(cubin, [*names, "wb_describe"])
        self._runners: dict[tuple[int, Geometry], Runner] = {}
        self._static_bytes = [self._module.static_shared_bytes(n) for n in range(len(names))]
        self._signatures = [self._describe(entry) for entry in range(len(names))]
        self._has_dynamic_memory = "extern" in program.words and "__shared__" in program.words

    def signature(self, entry: int) -> list[CType]:
        return self._signatures[entry]

    def allocate(self, name: str, use: Use, size: int, element: int) -> int:
        guarded = self._bytes(size + 2 * _GUARD_BYTES).fill_(_GUARD)
        array = _Array(name, use, element, guarded)
        self._arrays[array.inside.zero_().data_ptr()] = array
        return array.inside.data_ptr()

    def upload(self, address: int, values: NDArray[Any]) -> None:
        self._arrays[address].inside.copy_(torch.tensor(values.reshape(-1).view(np.uint8)))

    def download(self, address: int) -> bytes:
        return self._arrays[address].inside.cpu().numpy().tobytes()

    def bind_launch(
        self, entry: int, geometry: Geometry, words: Sequence[int]
    ) -> Callable[[], object]:
        """Prepares one launch with those arguments."""
        sizes = [8 if type.is_pointer else type.number_bytes for type in self._signatures[entry]]
        if (entry, geometry) not in self._runners:
            layout = "".join({1: "B", 2: "H", 4: "I", 8: "Q"}[size] for size in sizes)
            shape = Shape(geometry.grid, geometry.block, self._dynamic_bytes(entry, geometry))
            if self._static_bytes[entry] + shape.shared_bytes > SHARED_BYTES:
                self._module.allow_shared_bytes(entry, shape.shared_bytes)
            start = self._module.bind(entry, layout, shape)
            self._runners[entry, geometry] = self._backend.in_stream_order(start)
        values = [word % 256**size for word, size in zip(words, sizes, strict=True)]
        return functools.partial(self._runners[entry, geometry], *values)

    def launch(self, launches: Launches) -> Outcome:
        entry, geometry, limit = launches.entry, launches.geometry, self._backend.card.shared_bytes
        if (needed := self._static_bytes[entry] + self._dynamic_bytes(entry, geometry)) > limit:
            return _failed("opt-in-limit", bytes=needed, limit=limit)
        outputs = [array.inside for array in self._arrays.values() if array.use == "output"]
        drawn = self._bytes(len(launches.words), sum(map(len, outputs)))
        try:
            for words, out in zip(launches.words[:, 2:].tolist(), drawn, strict=True):
                for output in outputs:
                    output.fill_(UNWRITTEN)
                self.bind_launch(entry, geometry, words)()
                torch.cat(outputs, out=out)
            stray = self._stray_write()
            return Outcome(None, {"guard-zone": stray}) if stray else Outcome(drawn.cpu().numpy())
        except DriverError as error:
            return _failed("gpu-refused" if error.code in _REFUSALS else "gpu", name=error.reason)
        except RuntimeError:  # torch's, which has no code. The driver repeats that of a crash.
            try:
                self._backend.card.wait()
            except DriverError as crash:
                return _failed("gpu", name=crash.reason)
            raise

    def locate(self, calls: Sequence[int]) -> Where:
        return Where()

    def close(self) -> None:
        self._arrays.clear()
        try:
            self._module.unload()
        except DriverError:
            return  # The fault that broke the context has been reported.

    def _bytes(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._backend.device)

    def _dynamic_bytes(self, entry: int, geometry: Geometry) -> int:
        if geometry.shared_bytes is None and self._has_dynamic_memory:
            return SHARED_BYTES - self._static_bytes[entry]
        return geometry.shared_bytes or 0

    def _describe(self, entry: int) -> list[CType]:
        words = torch.zeros(1 + 3 * 4096, dtype=torch.int32, device=self._backend.device)
        start = self._module.bind(-1, "iP", Shape((1, 1, 1), (1, 1, 1)))
        self._backend.in_stream_order(start)(entry, words.data_ptr())
        return CType.listed_in(words.tolist())

    def _stray_write(self) -> dict[str, Any] | None:
        for name, _, element, guarded in self._arrays.values():
            size = len(guarded) - 2 * _GUARD_BYTES
            for start in (size + _GUARD_BYTES, 0):
                if len(changed := (guarded[start : start + _GUARD_BYTES] != _GUARD).nonzero()):
                    index = (start + int(changed[0]) - _GUARD_BYTES) // element
                    return {
                        "kind": "guard-zone",
                        "name": name,
                        "index": index,
                        "length": size // element,
                    }
        return None


def _failed(kind: str, **facts: object) -> Outcome:
    return Outcome(None, {kind: {"kind": kind, **facts}})
