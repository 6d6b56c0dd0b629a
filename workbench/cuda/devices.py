"""Choosing where kernels run."""

import functools
import warnings
from typing import NamedTuple

import torch

from workbench.core.errors import DeviceError, InputError
from workbench.cuda import gpu
from workbench.cuda.backend import Backend
from workbench.cuda.cpu import CpuBackend
from workbench.cuda.driver.choice import Loaded, chosen_launcher
from workbench.cuda.driver.library import driver_version
from workbench.cuda.eager import require_eager
from workbench.cuda.launch import Control, Launch
from workbench.cuda.nvidia_files import OLDEST_CUDA
from workbench.cuda.signature import KERNEL_FOLDER, Array, Draws, Kernel

RANDOM_WORDS = Kernel(
    KERNEL_FOLDER / "random_words.cu",
    "random_words",
    (Draws(1), Array("words", torch.int32, writes=True)),
)
# Philox4x32-10's published answer for a zero key and counter.
KNOWN_WORDS = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


class Choice(NamedTuple):
    """The device that was chosen, and the reason if it is not the GPU."""

    backend: Backend
    why_not_gpu: str = ""
    """Set when "auto" chose the CPU."""


def choose_device(device: str | torch.device) -> Choice:
    """Takes cpu, cuda, cuda:N, or auto: the GPU if it works, else the CPU and the reason."""
    require_eager("A new sampler, environment or agent")
    kind, colon, index = str(device).strip().lower().partition(":")
    if kind == "cpu" and index in ("", "0"):
        return Choice(cpu_backend())
    if kind == "cuda" and (index.isdecimal() or not colon):
        return Choice(gpu_backend(int(index) if colon else None))
    if kind != "auto" or colon:
        raise InputError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}.')
    try:
        return Choice(gpu_backend(None))
    except DeviceError as error:
        if torch.cuda.is_available():
            warnings.warn(f"Using the CPU, although there is a GPU. {error}", stacklevel=3)
        return Choice(cpu_backend(), str(error))


@functools.cache
def cpu_backend() -> Backend:
    return CpuBackend()


def gpu_backend(index: int | None) -> Backend:
    if driver_version()[0] < OLDEST_CUDA:
        raise DeviceError(
            f"The NVIDIA driver is too old for CUDA {OLDEST_CUDA}. Install driver 525 or newer."
        )
    count, current = gpu.torch_gpus()
    if index is not None and index >= count:
        raise DeviceError(f"There is no GPU {index}: torch sees {count}, numbered from 0.")
    opened = _open_gpu(current if index is None else index, chosen_launcher())
    if isinstance(opened, str):
        raise DeviceError(opened)
    return opened


def random_words(backend: Backend, count: int, seed: int = 0, counter: int = 0) -> list[int]:
    control = Control(backend, seed, purpose=0)
    control.load_state_dict({"seed": seed, "counter": counter})
    words = torch.zeros(count, dtype=torch.int32, device=backend.device)
    Launch(RANDOM_WORDS, backend, [count], control)(words)
    return [word % 2**32 for word in words.tolist()]


@functools.cache
def _open_gpu(index: int, launcher: Loaded) -> Backend | str:
    """Returns the GPU once it has run a kernel correctly, or else what went wrong."""
    try:
        backend = gpu.GpuBackend(index, launcher)
        words = random_words(backend, 4)
    except RuntimeError as error:  # Ours, or torch's own on a card that it was not built for.
        return str(error)
    if words != KNOWN_WORDS:
        return (
            f"{backend.label} gave wrong random numbers in the self-check. Run `workbench doctor`."
        )
    return backend
