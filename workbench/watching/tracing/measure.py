"""Measuring many tensors at once, with one wait for each device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Below this, copying tensors into one costs less than a reduction each.
_SMALL = 4096


@contextmanager
def unobserved() -> Iterator[None]:
    """The watcher's own operations reach no mode, no graph and no autocast."""
    with torch._C._DisableTorchDispatch(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def dense(value: Any) -> bool:
    """An ordinary tensor with memory of its own: no subclass, sparse, nested or meta one."""
    return (
        type(value) in _PLAIN
        and torch._C._has_storage(value)
        and not (value.is_meta or value.is_nested)
    )


def measurable(value: Any) -> TypeGuard[torch.Tensor]:
    return dense(value) and value.dtype in _FLOATS and value.numel() > 0


def capturing() -> bool:
    """Nothing may wait for the GPU while a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Quick, and may say no when a sum merely overflows."""
    small: dict[Any, list[torch.Tensor]] = {}
    large = []
    for tensor in tensors:
        if tensor.numel() <= _SMALL:
            small.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        else:
            large.append(tensor)
    joined = [torch._C._nn.flatten_dense_tensors(group) for group in small.values()]
    return math.isfinite(sum(_norms([*joined, *large], 2)))


def sizes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Euclidean norms. One is NaN or infinite exactly if its tensor holds such a value."""
    found = _norms(tensors, 2)
    overflowed = [i for i, size in enumerate(found) if size == math.inf]
    largest = _norms([tensors[i] for i in overflowed], math.inf)
    for i, size in zip(overflowed, largest, strict=True):
        found[i] = size
    return found


def _norms(tensors: Sequence[torch.Tensor], order: float) -> list[float]:
    by_device: dict[torch.device, list[int]] = {}
    for i, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(i)
    found = [0.0] * len(tensors)
    for chosen in by_device.values():
        norms = torch._foreach_norm([tensors[i] for i in chosen], order)
        for i, norm in zip(chosen, _fetch(torch.stack(norms)), strict=True):
            found[i] = norm
    return found


def _fetch(norms: torch.Tensor) -> list[float]:
    """The one place where tracing waits for a device."""
    return norms.tolist()
