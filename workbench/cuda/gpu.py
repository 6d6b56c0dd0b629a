"""Runs kernels on a GPU, on torch's tensors and in torch's stream order."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import cuda as torch_cuda

from workbench.core.errors import DeviceError
from workbench.cuda.backend import NO_FAULT, Backend, Runner
from workbench.cuda.driver.card import Card
from workbench.cuda.driver.choice import Loaded
from workbench.cuda.driver.launcher import Module, Shape, Start
from workbench.cuda.entry import ENTRY
from workbench.cuda.gpu_layout import gpu_layout
from workbench.cuda.nvrtc import architecture_for, build_cubin
from workbench.cuda.signature import Kernel

_MAILBOXES_PER_PAGE = 256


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
            "https://download.pytorch.org/whl/cu130`, or `cu126` with a driver before 580."
        )
    raise DeviceError(
        f"torch, built for CUDA {torch.version.cuda}, sees no GPU. Check that `nvidia-smi` lists "
        "one and shows that CUDA version or newer, and that CUDA_VISIBLE_DEVICES does not hide it."
    )


def _public_stream_handle(index: int) -> int:
    return int(torch_cuda.current_stream(index).cuda_stream)


# torch's current stream, read as Triton does: the public call builds an object.
_stream_handle = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream_handle)


def _tensor_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class GpuBackend(Backend):
    """Runs kernels on one GPU through one launcher, in the context that torch uses."""

    thread_per_item = True

    def __init__(self, index: int, launcher: Loaded) -> None:
        self.kind, self.name, self._index = "cuda", f"cuda:{index}", index
        self.device, self.card = _tensor_device(index), Card(index)
        self.label = f"GPU ({self.card.name})"
        self.architecture = architecture_for(self.card.name, self.card.capability)
        self.launcher_name, self._launcher = launcher.name, launcher.open(self.card)
        self._modules: dict[Kernel, Module] = {}
        self._mailbox_pages: list[torch.Tensor] = []
        self._mailboxes_used = 0

    def runner(self, kernel: Kernel, count: int) -> Runner:
        if kernel not in self._modules:
            self._modules[kernel] = self.load(build_cubin(kernel, self.architecture), [ENTRY])
        layout = gpu_layout(kernel)
        shape = Shape((layout.blocks(count), 1, 1), (layout.block, 1, 1))
        return self.in_stream_order(self._modules[kernel].bind(0, kernel.format, shape))

    def load(self, cubin: Path, names: Sequence[str]) -> Module:
        return self._launcher.load(cubin.read_bytes(), names)

    def in_stream_order(self, start: Start) -> Runner:
        """Makes a bound kernel launch on torch's current stream, from any thread."""
        index, context, current_context = self._index, self.card.context, self.card.current_context

        def run(*values: float) -> int:
            if current_context() == context:
                start(_stream_handle(index), values)
            else:
                self._start_without_the_context(start, values)
            return NO_FAULT

        return run

    def _start_without_the_context(self, start: Start, values: Sequence[float]) -> None:
        """A new thread keeps the context, as after torch's first kernel there.

        Elsewhere it is only pushed, since setting it would change torch's current device.
        """
        if self.card.current_context() is None and torch_cuda.current_device() == self._index:
            self.card.make_current()
            start(_stream_handle(self._index), values)
        else:
            with self.card.pushed():
                start(_stream_handle(self._index), values)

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
