"""Builds a kernel for a GPU with NVRTC, which needs no driver, nvcc or host compiler."""

import functools
import os
from pathlib import Path
from typing import Any

from workbench.cuda.cache import cached_build
from workbench.cuda.entry import gpu_source
from workbench.cuda.signature import KERNEL_FOLDER, Kernel
from workbench.errors import DeviceError

# Without fused multiply-adds the GPU rounds exactly as the CPU build does.
FLAGS = ("--std=c++17", "--fmad=false")


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # The loader's error types differ between versions.
        raise DeviceError(
            f"NVRTC, which compiles kernels for the GPU, did not load ({error}). "
            "Run `pip install cuda-bindings nvidia-cuda-nvrtc`."
        ) from error
    return nvrtc


def nvrtc_version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def build_cubin(kernel: Kernel, architecture: str) -> Path:
    """Machine code for one architecture, such as "sm_90". Drivers refuse PTX newer than they."""
    source = gpu_source(kernel)
    toolchain = f"nvrtc {nvrtc_version()} {FLAGS} {architecture}"
    return cached_build(
        kernel.function, ".cubin", source, toolchain, lambda: compile_cubin(kernel, architecture)[0]
    )


def compile_cubin(kernel: Kernel, architecture: str, *more_flags: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    nvrtc = _library()
    flags = [*FLAGS, f"--gpu-architecture={architecture}", f"-I{KERNEL_FOLDER}", *more_flags]
    _, program = nvrtc.nvrtcCreateProgram(gpu_source(kernel).encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(
                f"NVRTC {nvrtc_version()} could not build {kernel.source.name} "
                f"for {architecture}:\n{text[:4000]}"
            )
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
