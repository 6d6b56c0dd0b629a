"""Arrays in the emulated card's memory. NumPy computes with them, but they are not NumPy's."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.cuda_c.arguments import Argument
from workbench.auditing.subjects.hosted.memory import MEMORY, Bytes, as_numpy
from workbench.auditing.subjects.hosted.stand_ins import running_host
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.samplers.checks import OUT_OF_BOUNDS
from workbench.samplers.loading import calling_line

_Self = TypeVar("_Self", bound="DeviceArray")
_PLAIN = {"shape", "dtype", "strides", "size", "ndim", "nbytes", "itemsize", "flags"}
_TO_THE_HOST = {"item", "tolist", "tobytes"}
_LACKING = ("bind_to_texref", "scatter_", "reduced_view", "allocator", "cstruct", "mdspan")


class DeviceArray(NDArrayOperatorsMixin):
    """What CuPy's and PyCUDA's arrays have in common. `on_card` is a view of the card's memory."""

    on_card: NDArray[Any]
    __array_priority__ = 100

    @classmethod
    def viewing(cls: type[_Self], on_card: NDArray[Any]) -> _Self:
        array = object.__new__(cls)
        array.on_card = on_card
        return array

    @classmethod
    def unwritten_like(cls: type[_Self], model: NDArray[Any]) -> _Self:
        """Returns new memory, with its axes in the order that the model's have."""
        strides = None if model.flags.c_contiguous else np.empty_like(model).strides
        return cls.viewing(lay_out(model.shape, model.dtype, strides=strides))

    @classmethod
    def copy_of(cls: type[_Self], values: Any) -> _Self:
        array = cls.unwritten_like(values := np.asarray(values))
        array.on_card[...] = values
        return array

    @classmethod
    def compute(cls, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of NumPy's on device arrays, and puts its results on the card."""
        operands: list[DeviceArray] = []

        def unwrapped(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                value = cls.viewing(view_of(value))
            if not isinstance(value, DeviceArray):
                return value
            operands.append(value)
            return value.on_card

        def wrapped(value: Any) -> Any:
            if not isinstance(value, np.ndarray | np.generic):
                return value
            for operand in operands:
                if value is operand.on_card:
                    return operand
            is_view = any(np.may_share_memory(value, operand.on_card) for operand in operands)
            return cls.viewing(np.asarray(value)) if is_view else cls.copy_of(value)

        named = {name: _map_leaves(unwrapped, value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            return _map_leaves(wrapped, function(*_map_leaves(unwrapped, args), **named))

    @classmethod
    def apply_ufunc(cls, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        for value in inputs:
            if isinstance(value, np.ndarray) and value.ndim:
                raise TypeError(f"Unsupported type {type(value)}: copy it to the device first.")
        return cls.compute(getattr(ufunc, method), *inputs, **kwargs)

    @classmethod
    def version_of(cls, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(cls.compute, function)

    @property
    def address(self) -> int:
        return MEMORY.expose(self.on_card.__array_interface__["data"][0], self.on_card.dtype.name)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self.on_card.__array_interface__ | {"data": (self.address, False), "version": 3}

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        return self.on_card.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self.on_card.__dlpack_device__()

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A device array is not converted to NumPy implicitly. Call its get().")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.apply_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self.compute(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("on_card", "ctypes"):
            raise AttributeError(name)
        if name.startswith(_LACKING):
            running_host().refuse(f"{type(self).__name__}.{name}")
        found = getattr(self.on_card, name)
        if name in _PLAIN | _TO_THE_HOST:
            return found
        if callable(found):
            return functools.partial(self.compute, getattr(np.ndarray, name), self)
        return self.compute(getattr, self, name)

    def __getitem__(self, index: Any) -> Any:
        # With an ellipsis, one element is a view too.
        parts = index if isinstance(index, tuple) else (index,)
        if not isinstance(index, str) and not any(part is ... for part in parts):
            index = (*parts, ...)
        return self.compute(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.compute(operator.setitem, self, index, value)

    def __len__(self) -> int:
        return len(self.on_card)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.on_card)

    def __int__(self) -> int:
        return int(self.on_card.item())

    def __index__(self) -> int:
        return operator.index(self.on_card)

    def __float__(self) -> float:
        return float(self.on_card.item())

    def __format__(self, style: str) -> str:
        return format(self.on_card, style)

    def __repr__(self) -> str:
        return repr(self.on_card)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.copy_of, (self.on_card,)

    def set(self, values: NDArray[Any], *_: Any, **__: Any) -> None:
        if values.dtype != self.dtype or values.size != self.size:
            own = f"{self.dtype} {self.shape}"
            raise ValueError(f"An array of {own} cannot be set from {values.dtype} {values.shape}.")
        self.on_card[...] = values.reshape(self.shape)


def lay_out(
    shape: Any, dtype: Any, address: int | None = None, strides: Any = None, order: Any = "C"
) -> NDArray[Any]:
    """Returns a view of the card's memory at `address`, or else of new memory."""
    shape = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if strides is not None and size:
        size = dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    content = MEMORY.allocate(size) if address is None else bytes_at(address, size)
    view: NDArray[Any] = np.ndarray(shape, dtype, content, strides=strides, order=order)
    return view


def bytes_at(address: int, size: int) -> Bytes:
    """Returns that much of the card's memory. Stops the host code if the allocation is smaller."""
    if not size:
        return np.empty(0, np.uint8)
    if (found := MEMORY.find(address)) is None:
        raise ValueError(f"{address:#x} is not an address on the device, or has been freed.")
    content, offset = found
    if size > (length := len(content) - offset):
        host = running_host()
        where = calling_line()
        message = f"This line uses {size:,} bytes of device memory that has only {length:,}."
        fix = "Check the size and the dtype on both sides: NumPy's default is 64 bits."
        evidence = {"argument": f"line {where.line}", "index": size - 1, "length": length}
        host.stop(
            KernelFaultError(OUT_OF_BOUNDS.error(message, fix, where, evidence), "outside", 0)
        )
    return content[offset : offset + size]


def view_of(array: Any) -> NDArray[Any]:
    """Returns a view of a tensor, or of anything with `__cuda_array_interface__`."""
    if isinstance(array, DeviceArray):
        return array.on_card
    if not isinstance(array, torch.Tensor):
        return as_numpy(array)
    MEMORY.add(array)
    if array.dtype is not torch.bfloat16:
        return array.detach().numpy()
    try:
        import ml_dtypes
    except ImportError:
        running_host().refuse("an array of bfloat16 without the package ml_dtypes")
    return np.asarray(array.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))


def array_argument(value: Any) -> Argument | None:
    """Returns the argument for a device array of any library, or None for anything else."""
    if isinstance(value, torch.Tensor):
        address = MEMORY.expose_tensor(value)
    elif isinstance(value, DeviceArray):
        address = value.address
    elif hasattr(value, "__cuda_array_interface__"):
        address = DeviceArray.viewing(as_numpy(value)).address
    else:
        return None
    return Argument.pointer(address, MEMORY.dtype_name_at(address))


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, part) for part in value)
    return function(value)
