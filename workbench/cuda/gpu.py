"""Runs kernels on a GPU through PyCUDA, on torch's tensors and in torch's stream order."""

import atexit
import ctypes
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import cuda as torch_cuda

from workbench.core.errors import DeviceError
from workbench.cuda.backend import NO_FAULT, Backend, Runner
from workbench.cuda.entry import ENTRY, GPU_BLOCK, gpu_blocks
from workbench.cuda.machine import Triple
from workbench.cuda.nvrtc import build_cubin
from workbench.cuda.signature import Kernel

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: no implicit wait on stream 0, which capture forbids
_MAILBOXES_PER_PAGE = 256


def driver_version() -> str:
    """The newest CUDA version that the installed driver supports."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(
            "No NVIDIA driver is installed. If this machine has an NVIDIA GPU, install driver "
            "580 or newer (Ubuntu: `sudo ubuntu-drivers install`) and check it with `nvidia-smi`."
        ) from error
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def torch_gpus() -> tuple[int, int]:
    """How many GPUs torch sees, and the index of its current one."""
    if torch_cuda.is_available():
        try:
            return torch_cuda.device_count(), torch_cuda.current_device()
        except RuntimeError as error:
            raise DeviceError(f"torch could not start CUDA: {error}") from error
    if torch.version.cuda is None:
        raise DeviceError(
            f"torch {torch.__version__} is built without CUDA. For a CUDA build, run "
            "`pip install --force-reinstall torch --index-url "
            "https://download.pytorch.org/whl/cu130`."
        )
    raise DeviceError(
        f"torch, built for CUDA {torch.version.cuda}, sees no GPU. Check that `nvidia-smi` lists "
        "one and shows that CUDA version or newer, and that CUDA_VISIBLE_DEVICES does not hide it."
    )


def import_pycuda() -> Any:
    try:
        import pycuda.driver
    except ImportError as error:
        raise DeviceError(
            f"PyCUDA, which launches kernels on the GPU, did not load ({error}). Run `make cuda` "
            "in the project's folder, or `pip install pycuda` if you have the CUDA toolkit."
        ) from error
    return pycuda.driver


def _stream_handle(index: int) -> int:
    """Returns torch's current stream, as Triton does: the public call builds an object."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(index) if raw else torch_cuda.current_stream(index).cuda_stream)


def _tensor_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class GpuBackend(Backend):
    """Runs kernels on one GPU, in the context that torch uses."""

    thread_per_item = True

    def __init__(self, index: int) -> None:
        self.kind, self.name, self._index = "cuda", f"cuda:{index}", index
        self._driver = import_pycuda()
        self.device = _tensor_device(index)
        self._functions: dict[object, list[Any]] = {}
        self._mailbox_pages: list[torch.Tensor] = []
        self._mailboxes_used = 0
        try:
            self._driver.init()
            card = self._driver.Device(index)
            self.label = f"GPU ({card.name()})"
            self.architecture = "sm_{}{}".format(*card.compute_capability())
            self._context = card.retain_primary_context()  # the one that torch uses
        except self._driver.Error as error:
            raise DeviceError(f"The CUDA driver refused GPU {index}: {error}") from error
        with self._current():
            self._stream = self._driver.Stream(_NON_BLOCKING)
        self._stream_in_torch = torch_cuda.ExternalStream(self._stream.handle, index)
        atexit.register(self._close)

    def runner(self, kernel: Kernel, count: int) -> Runner:
        if kernel not in self._functions:
            (entry,) = self.load(kernel, build_cubin(kernel, self.architecture), [ENTRY])
            entry.prepare(kernel.format)
        functions = self._functions[kernel]
        grid = (gpu_blocks(kernel, count), 1, 1)

        def run(*values: float) -> int:
            stream = self._begin_launch()
            try:
                functions[0].prepared_async_call(grid, (GPU_BLOCK, 1, 1), stream, *values)
            except self._driver.Error as error:
                raise self._failure(error) from error
            finally:
                self._end_launch(stream)
            return NO_FAULT

        return run

    def new_mailbox(self) -> torch.Tensor:
        # Never freed or reused: a queued kernel may write to one after its owner is gone.
        slot = self._mailboxes_used % _MAILBOXES_PER_PAGE
        if slot == 0:
            page = torch.full((_MAILBOXES_PER_PAGE, 2), NO_FAULT, device="cpu")
            self._mailbox_pages.append(page.pin_memory())
        self._mailboxes_used += 1
        return self._mailbox_pages[-1][slot]

    def synchronize(self) -> None:
        torch_cuda.synchronize(self._index)

    def seconds(self, work: Callable[[], object]) -> float:
        stream = torch_cuda.current_stream(self._index)
        start, end = (torch_cuda.Event(enable_timing=True) for _ in range(2))
        self.synchronize()
        start.record(stream)
        work()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def free_memory(self) -> int:
        cached = torch_cuda.memory_reserved(self._index) - torch_cuda.memory_allocated(self._index)
        return torch_cuda.mem_get_info(self._index)[0] + cached

    def load(self, owner: object, cubin: Path, names: Sequence[str]) -> list[Any]:
        """Loads a module's functions. Keep the list itself, which is emptied on unloading."""
        with self._current():
            module = self._driver.module_from_buffer(cubin.read_bytes())
            self._functions[owner] = [module.get_function(name) for name in names]
        return self._functions[owner]

    def unload(self, owner: object) -> None:
        with self._current():
            self._functions.pop(owner, []).clear()

    def launch(
        self,
        function: Any,
        layout: str,
        values: Sequence[int],
        grid: Triple,
        block: Triple,
        shared_bytes: int = 0,
    ) -> None:
        """Launches a loaded function. `layout` is the `struct` format of the values."""
        stream = self._begin_launch()
        try:
            function.prepare(layout)
            function.prepared_async_call(grid, block, stream, *values, shared_size=shared_bytes)
        except self._driver.Error as error:
            raise self._failure(error) from error
        finally:
            self._end_launch(stream)

    def static_shared_bytes(self, function: Any) -> int:
        with self._current():
            return int(function.get_attribute(self._driver.function_attribute.SHARED_SIZE_BYTES))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Pushes the context for a while. PyCUDA aborts if a thread ends with one pushed."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self._driver.Error as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"CUDA failed on {self.label}: {error}")

    # Two calls, because context managers would cost more than the launch itself.
    def _begin_launch(self) -> Any:
        """Orders our stream within torch's by events, since PyCUDA cannot launch on torch's."""
        stream = self._stream if _stream_handle(self._index) else None
        if stream is not None:
            self._stream_in_torch.wait_stream(torch_cuda.current_stream(self._index))
        try:
            self._context.push()
        except self._driver.Error as error:
            raise self._failure(error) from error
        return stream

    def _end_launch(self, stream: Any) -> None:
        try:
            self._context.pop()
        except self._driver.Error as error:
            raise self._failure(error) from error
        if stream is not None:
            torch_cuda.current_stream(self._index).wait_stream(self._stream_in_torch)

    def _close(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A context broken earlier was reported then.
            try:
                with self._current():
                    self._context.synchronize()
                    for functions in self._functions.values():
                        functions.clear()  # unloads the module, even if a runner is still held
                    del self._stream
            except DeviceError:
                pass
            self._context.detach()
