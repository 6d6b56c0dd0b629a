"""The emulated card's memory. It is this process's own, so a device pointer is a plain address."""

import ctypes
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.cuda.machine import UNWRITTEN

Bytes = NDArray[np.uint8]

_BLANK = np.full(8, UNWRITTEN, np.uint8)
# A byte or a 16-bit float could hold that by right.
_UNWRITTEN_INTEGERS = [int(_BLANK.view(kind)[0]) for kind in ("i2", "i4", "u4", "i8")]
_UNWRITTEN_FLOATS = [float(_BLANK.view(kind)[0]) for kind in ("i4", "f4", "f8")]


def is_unwritten(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks what new memory holds, also after a cast to a wider type, as by `.long()`."""
    return np.isin(values, _UNWRITTEN_FLOATS if values.dtype.kind == "f" else _UNWRITTEN_INTEGERS)


class Memory:
    """The allocations that a pointer may lead into. None is kept alive by being listed here."""

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._storages = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> Bytes:
        """Returns new memory, marked as unwritten. It lives as long as any view of it."""
        tensor = torch.full((size,), UNWRITTEN, dtype=torch.uint8, device="cpu")
        self.add(tensor)
        return tensor.numpy()

    def add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        # A tensor made from another library's array must not displace that array's allocation.
        known = self._storages.get(start := storage.data_ptr())
        if known is None or known.data_ptr() != start or known.nbytes() < storage.nbytes():
            self._storages[start] = storage

    def holds(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._storages:
            return True
        # A tensor made from another library's array has a storage of its own, which cannot grow.
        return not storage.resizable() and self.find(storage.data_ptr()) is not None

    def find(self, address: int) -> tuple[Bytes, int] | None:
        """Returns the whole allocation that holds this address, and the offset into it."""
        for start, storage in list(self._storages.items()):
            if start <= address < start + storage.nbytes() and start == storage.data_ptr():
                content: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(start)
                content.owner = storage
                return np.frombuffer(content, np.uint8), address - start
        return None


def as_numpy(device_array: Any) -> NDArray[Any]:
    """Returns a view of anything with `__cuda_array_interface__`, which points to our memory."""
    described = device_array.__cuda_array_interface__ | {"version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=described, owner=device_array))
