"""`pycuda.gpuarray`, whose arithmetic NumPy does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.cuda_c.arrays import DeviceArray, lay_out
from workbench.auditing.subjects.hosted.cuda_c.pycuda.memory import DeviceAllocation

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_AS_IN_NUMPY = (
    *("sum", "max", "min", "any", "all", "maximum", "minimum", "where", "concatenate", "stack"),
    *("transpose", "reshape", "logical_and", "logical_or", "logical_not", "take", "arange"),
)
_MATHS = (
    *("fabs", "ceil", "floor", "exp", "log", "log10", "sqrt", "fmod", "frexp", "ldexp", "modf"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
)


class GPUArray(DeviceArray):
    """An array on the card, in memory of its own or at `gpudata`."""

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        allocator: Any = None,
        base: Any = None,
        gpudata: Any = None,
        strides: Any = None,
        order: str = "C",
    ) -> None:
        self.on_card = lay_out(
            shape, dtype, None if gpudata is None else int(gpudata), strides, order
        )

    @property
    def gpudata(self) -> DeviceAllocation:
        allocation = DeviceAllocation(self.on_card)
        allocation.dtype_name = self.on_card.dtype.name
        return allocation

    @property
    def ptr(self) -> int:
        return self.address

    @property
    def mem_size(self) -> int:
        return self.on_card.size

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        # A comparison gives ones and zeros of the array's own type.
        return result.astype(self.dtype) if ufunc in _COMPARISONS else result

    def get(self, ary: NDArray[Any] | None = None, *_: Any, **__: Any) -> NDArray[Any]:
        if ary is None:
            return np.array(self.on_card)
        if ary.dtype != self.dtype:
            raise TypeError("self and ary must have the same dtype")
        ary[...] = self.on_card.reshape(ary.shape)
        return ary

    def get_async(self, stream: Any = None, ary: NDArray[Any] | None = None) -> NDArray[Any]:
        return self.get(ary)

    set_async = DeviceArray.set

    def fill(self, value: Any, stream: Any = None) -> "GPUArray":
        self.on_card[...] = value
        return self

    def astype(self, dtype: Any, stream: Any = None) -> "GPUArray":
        return self.copy_of(self.on_card.astype(dtype))

    def copy(self) -> "GPUArray":
        return self.copy_of(self.on_card)

    def reverse(self, stream: Any = None) -> "GPUArray":
        return self.copy_of(self.on_card[::-1])

    def mul_add(self, selffac: Any, other: Any, otherfac: Any, *_: Any, **__: Any) -> Any:
        return selffac * self + otherfac * other


empty = GPUArray


def to_gpu(ary: NDArray[Any], allocator: Any = None, stream: Any = None) -> GPUArray:
    if not isinstance(ary, np.ndarray | np.generic):
        raise TypeError(f"to_gpu takes a NumPy array, not a {type(ary).__name__}.")
    return GPUArray.copy_of(ary)


to_gpu_async = to_gpu


def zeros(shape: Any, dtype: Any = float, allocator: Any = None, order: Any = "C") -> GPUArray:
    return GPUArray.copy_of(np.zeros(shape, dtype, order))


def ones(shape: Any, dtype: Any = float, allocator: Any = None, order: str = "C") -> GPUArray:
    return GPUArray(shape, dtype, order=order).fill(1)


def empty_like(other_ary: Any, dtype: Any = None, order: Any = "K") -> GPUArray:
    model = other_ary.on_card if isinstance(other_ary, GPUArray) else other_ary
    return GPUArray.unwritten_like(np.empty_like(model, dtype, order))


def zeros_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    return empty_like(other_ary, dtype, order).fill(0)


def ones_like(other_ary: Any, dtype: Any = None, order: str = "K") -> GPUArray:
    return empty_like(other_ary, dtype, order).fill(1)


def dot(a: GPUArray, b: GPUArray, dtype: Any = None, **_: Any) -> Any:
    return (a * b).sum(dtype=dtype)


def if_positive(criterion: GPUArray, then_: Any, else_: Any, **_: Any) -> Any:
    return GPUArray.compute(np.where, criterion.on_card > 0, then_, else_)


def _from_numpy(name: str) -> Callable[..., Any]:
    def call(*args: Any, stream: Any = None, allocator: Any = None, **kwargs: Any) -> Any:
        return GPUArray.compute(getattr(np, name), *args, **kwargs)

    return call


FUNCTIONS = {name: _from_numpy(name) for name in _AS_IN_NUMPY}
CUMATH = {name: _from_numpy(name) for name in _MATHS} | {
    f"a{name}": _from_numpy(f"arc{name}") for name in ("sin", "cos", "tan")
}
