"""Reading tensors without the script noticing, and many at once, with one wait for a device."""

import math
from collections.abc import Sequence
from threading import get_ident
from typing import Any, TypeGuard

import torch

from workbench.watching.backends.torch import private

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Below this size on average, copying tensors into one costs less than a reduction each.
_SMALL = 8192


class unobserved:  # noqa: N801
    """A context in which the watcher's own operations reach no mode, no graph, no autocast and
    no compiler.
    """

    __slots__ = ("_compiler", "_guard", "_with_gradients")

    def __enter__(self) -> None:
        self._compiler = private.set_compiler(None)
        self._guard = private.exclude_keys(private.OBSERVERS)
        self._guard.__enter__()
        self._with_gradients = torch.is_grad_enabled()
        private.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        private.set_grad_enabled(self._with_gradients)
        self._guard.__exit__(*error)
        if self._compiler is not None:
            private.set_compiler(self._compiler)


def dense(value: Any) -> bool:
    """An ordinary tensor with memory of its own: no subclass, sparse, nested or meta one."""
    return (
        type(value) in _PLAIN
        and private.has_storage(value)
        and not (value.is_meta or value.is_nested)
    )


def measurable(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary tensor of floats that can be read.

    To read one without memory would end the process: forward-mode autograd's zeros have none,
    and FSDP frees a tensor's while the tape still holds it.
    """
    return (
        dense(value)
        and value.dtype in _FLOATS
        and value.numel() > 0
        and value.untyped_storage().nbytes() > 0
        and not private.is_zero_tensor(value)
    )


def node_of(tensor: torch.Tensor) -> Any:
    """The node of autograd's graph that made it, or None."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made without gradients, of a weight that has changed since
        return None


def values_of(tensor: Any) -> torch.Tensor | None:
    """Gives an ordinary real tensor on the same memory, or None if there is no way to read it.

    Of a DTensor that is this rank's shard, so no collective is needed.
    """
    if type(tensor) not in _PLAIN:
        if is_distributed(tensor):
            return values_of(private.local_shard(tensor))
        if not isinstance(tensor, torch.Tensor) or private.has_own_dispatch(tensor):
            return None  # Only its own `__torch_dispatch__` knows what it holds.
        with private.without_torch_function():
            tensor = tensor.detach().as_subclass(torch.Tensor)
    if not dense(tensor):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in _FLOATS else None


def is_distributed(tensor: Any) -> bool:
    return private.is_dtensor(tensor)


def is_shard(tensor: Any) -> bool:
    """Whether other ranks hold a part of it."""
    return is_distributed(tensor) and private.local_shard(tensor).shape != tensor.shape


capturing_threads: set[int] = set()
"""Those between a `capture_begin` and its `capture_end`, whichever stream is current."""


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may wait for the GPU."""
    if capturing_threads and get_ident() in capturing_threads:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    """Whether a backward pass is running; also in autograd's own threads, as on a GPU."""
    return bool(private.graph_task() != -1)


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A flat copy of them all, if they are small and on one device."""
    if not tensors or sum(map(torch.Tensor.numel, tensors)) > _SMALL * len(tensors):
        return None
    try:
        flat: torch.Tensor = private.flatten(list(tensors))
    except (RuntimeError, TypeError):
        return None
    usable = dense(flat) and flat.dtype in _FLOATS
    return (flat.clone() if len(tensors) == 1 else flat) if usable else None


def all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all are finite. It is quick, and may say no when a sum merely overflows."""
    tensors = list(filter(measurable, tensors))
    flat = joined(tensors)
    if flat is not None:
        return math.isfinite(fetch(flat.sum()))
    return math.isfinite(sum(_norms(tensors, 2)))


def sizes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Euclidean norms. One is NaN or infinite exactly if its tensor holds such a value."""
    found = _norms(tensors, 2)
    overflowed = [i for i, size in enumerate(found) if size == math.inf]
    largest = _norms([tensors[i] for i in overflowed], math.inf)
    for i, size in zip(overflowed, largest, strict=True):
        found[i] = size
    return found


def stacked_norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their Euclidean norms, on the first one's device and without a wait for it."""
    norms, device = private.norms(list(tensors), 2), tensors[0].device
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms])


def _norms(tensors: Sequence[torch.Tensor], order: float) -> list[float]:
    by_device: dict[torch.device, list[int]] = {}
    for i, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(i)
    found = [0.0] * len(tensors)
    for chosen in by_device.values():
        norms = private.norms([tensors[i] for i in chosen], order)
        for i, norm in zip(chosen, fetch(torch.stack(norms)), strict=True):
            found[i] = norm
    return found


def fetch(norms: torch.Tensor) -> Any:
    """The one place where tracing waits for a device."""
    return norms.tolist()


_SAMPLE = 4096


def samples_of(tensors: Sequence[Any]) -> list[Any]:
    """A few hundred values of each as a NumPy array, or None where it cannot be read."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for i, tensor in enumerate(tensors):
        if tensor is not None and measurable(values := values_of(tensor)):
            # An odd stride, so that it does not keep to one column.
            chosen = values.detach().flatten()[:: values.numel() // 256 | 1]
            by_device.setdefault(values.device, {})[i] = chosen
    found: list[Any] = [None] * len(tensors)
    for parts in by_device.values():
        flat, start = torch.cat(list(parts.values())).cpu().double().numpy(), 0
        for i, part in parts.items():
            found[i] = flat[start : (start := start + len(part))]
    return found


class WeightSample:
    """Tells whether a weight has moved by more than rounding, from a sample of its values."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight, self._moved = weight, False
        self._start = self._sample().clone()

    def _sample(self) -> torch.Tensor:
        values = values_of(self.weight)
        assert values is not None
        return values.detach().flatten()[:: max(1, values.numel() // _SAMPLE)].float().cpu()

    def moved(self, steps: int) -> bool:
        # Averaging a weight with itself can shift it by a rounding error each time.
        drift = min(1.2e-7 * steps, 1e-3) * self._start.norm()
        self._moved = self._moved or not (self._sample() - self._start).norm() <= drift
        return self._moved
