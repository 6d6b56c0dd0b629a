"""The emulated card's memory. It is this process's own, so a device pointer is a plain address."""

import ctypes
import weakref
from collections import deque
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
        self.exposed: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, str]]
        self.exposed = weakref.WeakKeyDictionary()
        """Those whose address host code knows, with the dtype's name at each such address."""
        self.recent: deque[torch.UntypedStorage] = deque(maxlen=32)
        """The last of those in this call. A card's pool keeps a temporary intact for its launch."""

    def allocate(self, size: int) -> Bytes:
        """Returns new memory, marked as unwritten. It lives as long as any view of it."""
        tensor = torch.full((size,), UNWRITTEN, dtype=torch.uint8, device="cpu")
        self.add(tensor)
        return tensor.numpy()

    def add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        # A tensor made from another library's array must not displace that array's allocation.
        whole = None if storage.resizable() else self.storage_at(start)
        if whole is None or start + storage.nbytes() > whole.data_ptr() + whole.nbytes():
            self._storages[start] = storage

    def expose(self, address: int, dtype_name: str) -> int:
        """Notes that host code takes this address, of such numbers if the name is not empty."""
        if (storage := self.storage_at(address)) is not None:
            known = self.exposed.setdefault(storage, {})
            known[address] = dtype_name or known.get(address, "")
            self.recent.append(storage)
        return address

    def expose_tensor(self, tensor: torch.Tensor) -> int:
        self.add(tensor)
        start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
        return self.expose(int(start), str(tensor.dtype).removeprefix("torch."))

    def dtype_name_at(self, address: int) -> str:
        storage = self.storage_at(address)
        return "" if storage is None else self.exposed.get(storage, {}).get(address, "")

    def holds(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._storages:
            return True
        # A tensor made from another library's array has a storage of its own, which cannot grow.
        return not storage.resizable() and self.storage_at(storage.data_ptr()) is not None

    def find(self, address: int) -> tuple[Bytes, int] | None:
        """Returns the whole allocation that holds this address, and the offset into it."""
        storage = self.storage_at(address)
        return None if storage is None else (content_of(storage), address - storage.data_ptr())

    def storage_at(self, address: int) -> torch.UntypedStorage | None:
        if (storage := self._storages.get(address)) is not None and storage.data_ptr() == address:
            return storage
        for start, storage in list(self._storages.items()):
            if start <= address < start + storage.nbytes() and start == storage.data_ptr():
                return storage
        return None


MEMORY = Memory()
"""There is one for all hosts, since host code may keep its arrays from one audit to the next."""


def content_of(storage: torch.UntypedStorage) -> Bytes:
    content: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    content.owner = storage
    return np.frombuffer(content, np.uint8)


def as_numpy(device_array: Any) -> NDArray[Any]:
    """Returns a view of anything with `__cuda_array_interface__`, which points to our memory."""
    described = device_array.__cuda_array_interface__ | {"version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=described, owner=device_array))
