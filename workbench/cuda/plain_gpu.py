"""Runs a plain CUDA kernel on a GPU: NVRTC builds it, and PyCUDA launches it on torch's memory."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.core.errors import DeviceError
from workbench.core.findings import Where
from workbench.cuda.cache import cached_build
from workbench.cuda.gpu import GpuBackend
from workbench.cuda.machine import UNWRITTEN, CType, Geometry, Launches, Outcome, Use
from workbench.cuda.nvrtc import Compiled, compile_source, nvrtc_version
from workbench.cuda.source.compiler import CompileError, compile_error, find_header, nvidia_folders
from workbench.cuda.source.program import Program

_HEADERS = Path(__file__).parent / "source"
_DEVICE_LIBRARIES = r"cub/|cuda/|cooperative_groups|cuda_(fp|bf)|mma\.h|math_constants\.h"
_GUARD_BYTES, _GUARD = 1 << 16, 0x5A  # on each side of an array
_SHARED_BYTES = 48 << 10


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
    if program.uses_curand:
        find_header("nv/target", package="nvidia-cuda-cccl")
        headers.append(find_header("curand_kernel.h").name)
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
    flags += [f"-I{folder}" for folder in (_HEADERS, *nvidia_folders())]

    @functools.cache
    def build() -> Compiled:
        compiled = compile_source(source, flags, [f"&::{entry.name}" for entry in program.entries])
        if not compiled.cubin:
            hint = "That is NVRTC, which has no C++ library. --device cpu emulates the kernel."
            raise CompileError(f"{compile_error(compiled.log)}\n{hint}")
        return compiled

    own = "".join(path.read_text("utf-8") for path in sorted(_HEADERS.glob("*.h")))
    toolchain = f"nvrtc {nvrtc_version()} {flags} {own}"
    names = cached_build(
        "plain", ".names", source, toolchain, lambda: " ".join(build().names).encode()
    )
    cubin = cached_build("plain", ".cubin", source, toolchain, lambda: build().cubin)
    return cubin, names.read_text().split()


class PlainGpu:
    """The `Machine` that runs the user's kernel on a GPU.

    A GPU says little of a fault. Only a write just outside an array is traced, by a guard zone.
    """

    def __init__(self, backend: GpuBackend, program: Program) -> None:
        self._backend, self._arrays = backend, dict[int, _Array]()
        cubin, names = build_module(program, backend.architecture)
        self._functions = backend.load(self, cubin, [*names, "wb_describe"])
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
    ) -> Callable[[], None]:
        """Prepares one launch with those arguments."""
        function, (grid, block, shared, _) = self._functions[entry], geometry
        sizes = [8 if type.is_pointer else type.number_bytes for type in self._signatures[entry]]
        layout = "".join({1: "B", 2: "H", 4: "I", 8: "Q"}[size] for size in sizes)
        if shared is None and self._has_dynamic_memory:
            shared = _SHARED_BYTES - self._backend.static_shared_bytes(function)
        values = [word % 256**size for word, size in zip(words, sizes, strict=True)]
        launch = self._backend.launch
        return functools.partial(launch, function, layout, values, grid, block, shared or 0)

    def launch(self, launches: Launches) -> Outcome:
        outputs = [array.inside for array in self._arrays.values() if array.use == "output"]
        drawn = self._bytes(len(launches.words), sum(map(len, outputs)))
        try:
            for words, out in zip(launches.words[:, 2:].tolist(), drawn, strict=True):
                for output in outputs:
                    output.fill_(UNWRITTEN)
                self.bind_launch(launches.entry, launches.geometry, words)()
                torch.cat(outputs, out=out)
            stray = self._stray_write()
            return Outcome(None, {"guard-zone": stray}) if stray else Outcome(drawn.cpu().numpy())
        except RuntimeError as error:  # Ours from a launch, or torch's from the next copy.
            said = str(error).splitlines()[0]
            kind = "gpu-refused" if "out of resources" in said else "gpu"
            return Outcome(None, {kind: {"kind": kind, "name": said}})

    def locate(self, calls: Sequence[int]) -> Where:
        return Where()

    def close(self) -> None:
        self._arrays.clear()
        try:
            self._backend.unload(self)
        except DeviceError:
            return  # The fault that broke the context has been reported.

    def _bytes(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._backend.device)

    def _describe(self, entry: int) -> list[CType]:
        words = torch.zeros(1 + 3 * 4096, dtype=torch.int32, device=self._backend.device)
        self._backend.launch(
            self._functions[-1], "iP", [entry, words.data_ptr()], (1, 1, 1), (1, 1, 1)
        )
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
