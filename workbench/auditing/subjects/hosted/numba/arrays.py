"""Numba's device arrays, over the emulated card's memory."""

import math
from typing import Any

import numpy as np
import torch
from numba.cuda.cudadrv import devicearray
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.memory import as_numpy


class DeviceArray(devicearray.DeviceNDArray):  # type: ignore[misc]
    """Stands in for a `DeviceNDArray`. `values` is its memory."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values, self.stream = values, 0
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.ndim, self.size, self.alloc_size = values.ndim, values.size, values.nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dict(self.values.__array_interface__, stream=None)

    @property
    def device_ctypes_pointer(self) -> Any:
        return self.values.ctypes._as_parameter_

    @property
    def flags(self) -> dict[str, bool]:
        return {name: self.values.flags[name] for name in ("C_CONTIGUOUS", "F_CONTIGUOUS")}

    def is_c_contiguous(self) -> bool:
        return self.values.flags.c_contiguous

    def is_f_contiguous(self) -> bool:
        return self.values.flags.f_contiguous

    def __dlpack__(self, **options: Any) -> Any:
        return self.values.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self.values.__dlpack_device__()

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        source = ary.values if isinstance(ary, DeviceArray) else np.asarray(ary)
        devicearray.sentry_contiguous(self)
        _require_alike(self.values, source)
        self.values[...] = source.reshape(self.shape)

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        if ary is None:
            return self.values.copy("K")
        devicearray.check_array_compatibility(self.values, ary)
        ary[...] = self.values.reshape(ary.shape)
        return ary

    def __getitem__(self, item: Any, stream: Any = 0) -> Any:
        return self._view(self.values[item])

    def __setitem__(self, key: Any, value: Any, stream: Any = 0) -> None:
        self.values[key] = value

    getitem, setitem = __getitem__, __setitem__

    def reshape(self, *newshape: Any, **options: Any) -> Any:
        if not self.values.flags.forc:
            raise NotImplementedError("A strided device array cannot be reshaped.")
        return self._view(self.values.reshape(*newshape, **options))

    def ravel(self, order: Any = "C", stream: Any = 0) -> Any:
        return self.reshape(-1, order=order)

    def squeeze(self, axis: Any = None, stream: Any = 0) -> Any:
        return self._view(self.values.squeeze(axis))

    def transpose(self, axes: Any = None) -> Any:
        return DeviceArray(self.values.transpose(axes).copy())

    def view(self, dtype: Any) -> Any:
        return self._view(self.values.view(dtype))

    def split(self, section: int, stream: Any = 0) -> Any:
        return (self[start : start + section] for start in range(0, self.size, section))

    def _view(self, part: Any) -> Any:
        if not isinstance(part, np.ndarray):
            return part
        if part.size and not np.may_share_memory(part, self.values):
            raise NotImplementedError("On a device array, this operation would need a copy.")
        return DeviceArray(part)


class MappedArray(np.ndarray[Any, Any]):
    """Memory that both the host and kernels use, as from `mapped_array` or `managed_array`."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dict(self.__array_interface__, stream=None)

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        return DeviceArray(np.asarray(self)).copy_to_host(ary)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        DeviceArray(np.asarray(self)).copy_to_device(ary)


def allocate(host: Host, shape: Any, dtype: Any, strides: Any, order: Any) -> NDArray[Any]:
    """Returns an array in the card's memory, marked as unwritten."""
    shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if strides and size:
        size = dtype.itemsize + int(np.dot(np.subtract(shape, 1), strides))
    memory = host.memory.allocate(size)
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, strides=strides, order=order)
    return array


def on_device(host: Host, value: Any) -> NDArray[Any] | None:
    """Returns the memory of a tensor or a device array, or None for anything else."""
    if isinstance(value, DeviceArray):
        return value.values
    if isinstance(value, torch.Tensor):
        try:
            return value.numpy()  # As on a GPU, it raises for a tensor that requires grad.
        except TypeError:
            host.refuse(f"a Numba array of {value.dtype}")
    if not hasattr(value, "__cuda_array_interface__"):
        return None
    values = as_numpy(value)
    is_ours = isinstance(value, MappedArray) or host.memory.find(values.ctypes.data)
    if values.size and not is_ours:
        host.refuse("an array that was made on a real GPU")
    return values


def _require_alike(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype != source.dtype:
        raise TypeError(f"An array of {source.dtype} cannot be copied to one of {target.dtype}.")
    if target.squeeze().shape != source.squeeze().shape:
        raise ValueError(f"The shape {source.shape} cannot be copied to {target.shape}.")
