"""`cupy.ndarray`, and the functions of `cupy` that are not simply NumPy's."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import dlpack

from workbench.auditing.subjects.hosted.cuda_c.arrays import DeviceArray, lay_out, view_of
from workbench.auditing.subjects.hosted.cuda_c.cupy.cuda import Device, MemoryPointer, UnownedMemory


class ndarray(DeviceArray):  # noqa: N801
    """An array on the card, in memory of its own or at `memptr`."""

    device = Device()

    def __init__(
        self,
        shape: Any,
        dtype: Any = float,
        memptr: Any = None,
        strides: Any = None,
        order: str = "C",
    ) -> None:
        self.on_card = lay_out(shape, dtype, memptr and memptr.ptr, strides, order)

    @property
    def data(self) -> MemoryPointer:
        return MemoryPointer(UnownedMemory(self.address, self.nbytes, self), 0)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(self._wrapped_around(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(self._wrapped_around(index), value)

    def get(
        self, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> NDArray[Any]:
        if out is None:
            return np.array(self.on_card, order=order)
        np.copyto(out, self.on_card, "no")
        return np.asarray(out)

    def take(self, indices: Any, axis: int | None = None, out: Any = None) -> Any:
        return self.compute(np.take, self, indices, axis, out, mode="wrap")

    def toDlpack(self) -> Any:  # noqa: N802
        return self.__dlpack__()

    def _wrapped_around(self, index: Any) -> Any:
        """In an array of indices, CuPy takes one that is out of range modulo the length."""
        parts = index if isinstance(index, tuple) else (index,)
        kinds = [part.dtype.kind if isinstance(part, DeviceArray) else "" for part in parts]
        is_plain = "b" not in kinds and not any(part is None or part is ... for part in parts)
        if not (is_plain and any(kinds) and len(parts) <= self.ndim):
            return index
        each = zip(parts, kinds, self.shape, strict=False)
        return tuple(
            part.on_card % np.int64(length) if kind == "i" else part for part, kind, length in each
        )


def array(obj: Any, dtype: Any = None, copy: Any = True, order: Any = "K", **options: Any) -> Any:
    options.pop("blocking", None)
    if not isinstance(obj, ndarray) and _is_on_card(obj):
        obj = ndarray.viewing(view_of(obj))
    return ndarray.compute(np.array if copy else np.asarray, obj, dtype, order=order, **options)


def asarray(a: Any, dtype: Any = None, order: Any = None, blocking: bool = False) -> Any:
    return array(a, dtype, copy=False, order=order or "K")


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=False, order="C")


def asnumpy(
    a: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
) -> NDArray[Any]:
    return asarray(a).get(order=order, out=out) if _is_on_card(a) else np.asarray(a, order=order)


def from_dlpack(source: Any, **_: Any) -> ndarray:
    tensor = source if isinstance(source, torch.Tensor) else dlpack.from_dlpack(source)
    return ndarray.viewing(view_of(tensor))


def empty(shape: Any, dtype: Any = float, order: str = "C") -> ndarray:
    return ndarray(shape, dtype, order=order)


def empty_like(prototype: Any, dtype: Any = None, order: Any = "K", shape: Any = None) -> ndarray:
    model = view_of(prototype) if _is_on_card(prototype) else prototype
    return ndarray.unwritten_like(np.empty_like(model, dtype, order, shape=shape))


def take(a: ndarray, indices: Any, axis: int | None = None, out: Any = None) -> Any:
    return a.take(indices, axis, out)


def fuse(function: Any = None, **_: Any) -> Any:
    """Fusing changes only the speed."""
    return function if callable(function) else fuse


def memoize(for_each_device: bool = False) -> Callable[..., Any]:
    return functools.cache


def versions_of(source: ModuleType) -> Callable[[str], Any]:
    """Returns what looks up a name in NumPy or SciPy, and makes it work on the card."""

    def find(name: str) -> Any:
        found = vars(source).get(name)
        if isinstance(found, np.ufunc):
            return _Ufunc(found)
        if isinstance(found, ModuleType):
            return None
        if callable(found) and not isinstance(found, type):
            return ndarray.version_of(found)
        return found

    return find


class _Ufunc:
    def __init__(self, ufunc: np.ufunc, method: str = "__call__") -> None:
        self._ufunc, self._method = ufunc, method

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return ndarray.apply_ufunc(self._ufunc, self._method, *inputs, **kwargs)

    def __getattr__(self, method: str) -> "_Ufunc":
        getattr(self._ufunc, method)
        return _Ufunc(self._ufunc, method)


def _is_on_card(value: Any) -> bool:
    return isinstance(value, DeviceArray | torch.Tensor) or hasattr(
        value, "__cuda_array_interface__"
    )
