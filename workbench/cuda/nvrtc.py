"""Builds a kernel for a GPU with NVRTC, which needs no driver, nvcc or host compiler."""

import ctypes
import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from workbench.core.errors import DeviceError
from workbench.cuda.cache import cached_build
from workbench.cuda.driver.library import driver_version
from workbench.cuda.entry import gpu_source
from workbench.cuda.nvidia_files import NEWEST_CUDA, OLDEST_CUDA, nvrtc_candidates, wheel_name
from workbench.cuda.signature import KERNEL_FOLDER, Kernel

OLDEST_CARD = 6, 0
"""The lowest compute capability that the kernels are built for: Pascal."""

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


class Nvrtc(NamedTuple):
    """The NVRTC library that serves."""

    library: ctypes.CDLL
    path: Path
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@functools.cache
def find_nvrtc() -> Nvrtc:
    """Loads the NVRTC that belongs to torch. `cuda-bindings` may be absent, or of another CUDA."""
    torch_major, driver_major = int((torch.version.cuda or "0").partition(".")[0]), NEWEST_CUDA
    with suppress(DeviceError):  # Kernels can be built without a driver.
        driver_major = driver_version()[0]
    refusals = []
    for path in nvrtc_candidates(Path(torch.__file__).parent, torch_major, driver_major):
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            refusals.append(str(error))
            continue
        library.nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
        found = Nvrtc(library, path, major.value, minor.value)
        with suppress(OSError):  # NVRTC asks for this by name, and may not look beside itself.
            ctypes.CDLL(str(path.with_name(f"libnvrtc-builtins.so.{found}")))
        return found
    package = wheel_name("nvidia-cuda-nvrtc", max(torch_major or driver_major, OLDEST_CUDA))
    raise DeviceError(
        f"NVRTC, which compiles kernels for the GPU, did not load ({refusals[0]}). "
        f"Run `pip install {package}`."
    )


def architecture_for(card: str, capability: tuple[int, int]) -> str:
    """What to build for a card, such as "sm_90". It also runs code for a lower minor version."""
    has = "{} has compute capability {}.{}".format(card, *capability)
    if capability < OLDEST_CARD:
        raise DeviceError("{}, and the kernels need {}.{} or newer.".format(has, *OLDEST_CARD))
    nvrtc, number = find_nvrtc(), 10 * capability[0] + capability[1]
    nvrtc.library.nvrtcGetNumSupportedArchs(byref(count := c_int()))
    nvrtc.library.nvrtcGetSupportedArchs(known := (c_int * count.value)())
    if fitting := [each for each in known if each // 10 == capability[0] and each <= number]:
        return f"sm_{max(fitting)}"
    if number < min(known):
        raise DeviceError(
            f"{has}, which is too old for CUDA {nvrtc}. Use a torch for CUDA 12: `pip install "
            "--force-reinstall torch --index-url https://download.pytorch.org/whl/cu126`."
        )
    raise DeviceError(
        f"{has}, which is too new for CUDA {nvrtc}. Run `pip install --upgrade torch`."
    )


def build_cubin(kernel: Kernel, architecture: str) -> Path:
    """Builds machine code for an architecture such as "sm_90". Older drivers refuse PTX."""
    source = gpu_source(kernel)
    toolchain = f"nvrtc {find_nvrtc()} {FLAGS} {architecture}"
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
            f"NVRTC {find_nvrtc()} could not build {kernel.source.name} "
            f"for {architecture}:\n{compiled.log[:4000]}"
        )
    return compiled


def compile_source(source: str, flags: Sequence[str], kernels: Sequence[str] = ()) -> Compiled:
    """Compiles a source with NVRTC. `kernels` are C++ expressions, such as `&sample<4>`."""
    nvrtc, program = find_nvrtc().library, c_void_p()
    text = source.encode(errors="backslashreplace")
    nvrtc.nvrtcCreateProgram(byref(program), text, b"kernel.cu", 0, None, None)
    try:
        for kernel in kernels:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        options = (c_char_p * len(flags))(*map(os.fsencode, flags))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if failed:
            return Compiled(b"", "", [], log)
        symbols = [c_char_p() for _ in kernels]
        for kernel, symbol in zip(kernels, symbols, strict=True):
            nvrtc.nvrtcGetLoweredName(program, kernel.encode(), byref(symbol))
        return Compiled(
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            [_text(symbol.value or b"") for symbol in symbols],
            log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace").strip()


def _fetch(program: c_void_p, get_size: Any, get: Any) -> bytes:
    get_size(program, byref(size := c_size_t()))
    get(program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw
