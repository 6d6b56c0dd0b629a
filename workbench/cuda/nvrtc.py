"""Builds a kernel for a GPU with NVRTC, which needs no driver, nvcc or host compiler."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.errors import DeviceError
from workbench.cuda.cache import cached_build
from workbench.cuda.entry import gpu_source
from workbench.cuda.signature import KERNEL_FOLDER, Kernel

# Without fused multiply-adds the GPU rounds exactly as the CPU build does.
# The CPU's build takes a function without __device__, so this one must too.
FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    """What NVRTC made of a source."""

    cubin: bytes
    """Empty if it did not compile."""
    ptx: str
    names: list[str]
    """The symbols of the kernels that were asked for."""
    log: str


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
    """Builds machine code for an architecture such as "sm_90". Older drivers refuse PTX."""
    source = gpu_source(kernel)
    toolchain = f"nvrtc {nvrtc_version()} {FLAGS} {architecture}"
    return cached_build(
        kernel.function, ".cubin", source, toolchain, lambda: compile_cubin(kernel, architecture)[0]
    )


def compile_cubin(kernel: Kernel, architecture: str, *more_flags: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    compiled = compile_kernel(kernel, architecture, *more_flags)
    return compiled.cubin, compiled.log


def compile_kernel(kernel: Kernel, architecture: str, *more_flags: str) -> Compiled:
    flags = [*FLAGS, f"--gpu-architecture={architecture}", f"-I{KERNEL_FOLDER}", *more_flags]
    compiled = compile_source(gpu_source(kernel), flags)
    if not compiled.cubin:
        raise DeviceError(
            f"NVRTC {nvrtc_version()} could not build {kernel.source.name} "
            f"for {architecture}:\n{compiled.log[:4000]}"
        )
    return compiled


def compile_source(source: str, flags: Sequence[str], kernels: Sequence[str] = ()) -> Compiled:
    """Compiles a source with NVRTC. `kernels` are C++ expressions, such as `&sample<4>`."""
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(errors="backslashreplace"), b"kernel.cu", 0, [], []
    )
    try:
        for kernel in kernels:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return Compiled(b"", "", [], log)
        return Compiled(
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            [_text(nvrtc.nvrtcGetLoweredName(program, name.encode())[1]) for name in kernels],
            log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace").strip()


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
