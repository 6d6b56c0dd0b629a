"""Lends the host's arrays to a kernel's process, and takes them back.

There each array lies alone in a slot of addresses, as runtime/loans.h describes, so pointers are
converted on the way in and out. An array keeps its slot, so a kernel may store a pointer to it.
"""

import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.cuda_c.arguments import Parameter
from workbench.auditing.subjects.hosted.memory import MEMORY, Bytes, content_of

# As in runtime/regions.h and runtime/loans.h.
_SLOTS, _SLOT_BITS, _FIRST_SLOT, _FILE_SLOT_BITS = 192, 38, 136, 32
_OFFSET = (1 << _SLOT_BITS - 1) + 0xB7A00000
_MOST_BYTES = 2**31
_FIRST_COPY, _PAGE = 2**18, 4096
_MAY_HOLD_POINTERS = ("int64", "uint64", "int8", "uint8", "void", "bytes")


class TooMuchError(Exception):
    """A launch reaches more memory than can be lent. Its text names the limit."""


class Slots:
    """The file through which arrays are lent, and the slot that each has in it."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file = os.memfd_create("workbench-card")
        else:
            with tempfile.TemporaryFile() as file:
                self.file = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.file)
        os.ftruncate(self.file, (_SLOTS + 1) << _FILE_SLOT_BITS)  # It takes no room until written.
        self._numbers = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._views: dict[int, Bytes] = {}

    def number_of(self, storage: torch.UntypedStorage, in_use: Collection[int]) -> int:
        """Returns its slot. If none is free, it gets the one that was unused for longest."""
        number = self._numbers.pop(storage, None)
        if number is None:
            taken = dict.fromkeys(self._numbers.values())
            free = (each for each in range(_SLOTS) if each not in taken)
            number = next(free, None)
        if number is None:
            oldest = next((s for s, each in self._numbers.items() if each not in in_use), None)
            if oldest is None:
                raise TooMuchError(f"a launch that reaches more than {_SLOTS} arrays")
            number = self._numbers.pop(oldest)
        self._numbers[storage] = number
        return number

    def storage_in(self, number: int) -> torch.UntypedStorage | None:
        return next((storage for storage, each in self._numbers.items() if each == number), None)

    def view(self, number: int, size: int) -> Bytes:
        if size > _MOST_BYTES:
            raise TooMuchError("an array of more than 2 GB")
        if len(self._views.get(number, ())) < size:
            mapped = mmap.mmap(self.file, size, offset=(number + 1) << _FILE_SLOT_BITS)
            self._views[number] = np.frombuffer(mapped, np.uint8)
        return self._views[number]


@dataclass
class _Loan:
    original: Bytes
    copy: Bytes
    holds_pointers: bool
    element: int
    is_not_bytes: bool = False
    low: int = 0
    high: int = 0

    @property
    def terms(self) -> list[int]:
        return [len(self.original), self.element, self.low, self.high, self.is_not_bytes]


class Loans:
    """The arrays that one launch reaches. Only the part that its threads come near is copied."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._loans: dict[int, _Loan] = {}
        self._reachable: set[int] = set()

    def lend(self, address: int, parameter: Parameter, is_not_bytes: bool) -> int:
        """Returns the kernel's address for it. With `is_not_bytes`, a lone byte is a fault."""
        storage = MEMORY.storage_at(address)
        if storage is None or not storage.nbytes():
            return address
        number, offset = self._number_of(storage), address - storage.data_ptr()
        is_first = number not in self._loans
        loan = self._loan(number, storage, parameter.element_bytes)
        if is_first:
            is_table = parameter.type.kind == "O"
            loan.holds_pointers = is_table or (loan.holds_pointers and parameter.may_hold_pointers)
        loan.is_not_bytes = is_not_bytes and is_first
        self._cover(loan, offset, offset + _FIRST_COPY)
        return _start_of(number) + offset

    def offer(self) -> list[int]:
        terms = (word for number, loan in self._loans.items() for word in (number, *loan.terms))
        return [len(self._loans), *terms]

    def extend(self, address: int, size: int) -> list[int]:
        number, offset = slot_of(address)
        if (storage := self._slots.storage_in(number)) is None or not storage.nbytes():
            return [0, 1, 0, 0, False]
        loan = self._loan(self._number_of(storage), storage, element=4)
        if 0 <= offset < len(loan.original):
            room = max(2 * (loan.high - loan.low), _FIRST_COPY)
            self._cover(loan, offset - room * (offset < loan.low), offset + size + room)
        return loan.terms

    def take_back(self) -> None:
        for loan in self._loans.values():
            if loan.holds_pointers:
                self.to_host(loan.copy[loan.low : loan.high])
            loan.original[loan.low : loan.high] = loan.copy[loan.low : loan.high]

    def to_kernel(self, content: Bytes) -> None:
        """Converts each word that points into an array whose address host code has taken."""
        storages, starts, ends = self._exposed
        if not storages:
            return
        words = _words(content)
        near = np.flatnonzero(words - starts[0] <= ends.max() - starts[0])
        if not near.size:
            return
        owners = np.searchsorted(starts, words[near], "right") - 1
        inside = words[near] <= ends[owners]
        for owner in np.unique(owners[inside]):
            chosen, start = near[inside & (owners == owner)], starts[owner]
            moved = np.uint64(_start_of(self._number_of(storages[owner])))
            words[chosen] = words[chosen] - start + moved

    def to_host(self, content: Bytes) -> None:
        words = _words(content)
        numbers = (words >> np.uint64(_SLOT_BITS)) - np.uint64(_FIRST_SLOT)
        near = np.flatnonzero(numbers < _SLOTS)
        for number in np.unique(numbers[near]).tolist() if near.size else []:
            if (storage := self._slots.storage_in(number)) is not None:
                start = np.uint64(_start_of(number))
                chosen = near[words[near] - start <= storage.nbytes()]
                words[chosen] = words[chosen] - start + np.uint64(storage.data_ptr())

    @functools.cached_property
    def _exposed(self) -> tuple[list[torch.UntypedStorage], NDArray[Any], NDArray[Any]]:
        storages = sorted(MEMORY.exposed, key=lambda storage: storage.data_ptr())
        starts = np.array([storage.data_ptr() for storage in storages], np.uint64)
        return storages, starts, starts + np.array([s.nbytes() for s in storages], np.uint64)

    def _number_of(self, storage: torch.UntypedStorage) -> int:
        self._reachable.add(number := self._slots.number_of(storage, self._reachable))
        return number

    def _loan(self, number: int, storage: torch.UntypedStorage, element: int) -> _Loan:
        if number not in self._loans:
            names = MEMORY.exposed.get(storage, {0: ""}).values()
            holds_pointers = any(not name or name.startswith(_MAY_HOLD_POINTERS) for name in names)
            copy = self._slots.view(number, storage.nbytes())
            self._loans[number] = _Loan(content_of(storage), copy, holds_pointers, element)
        return self._loans[number]

    def _cover(self, loan: _Loan, low: int, high: int) -> None:
        low, high = max(low // _PAGE * _PAGE, 0), min(-(-high // _PAGE) * _PAGE, len(loan.original))
        if loan.low == loan.high:
            loan.low = loan.high = low
        for start, end in ((low, loan.low), (loan.high, high)):
            if start < end:
                loan.copy[start:end] = loan.original[start:end]
                if loan.holds_pointers:
                    self.to_kernel(loan.copy[start:end])
        loan.low, loan.high = min(low, loan.low), max(high, loan.high)


def slot_of(address: int) -> tuple[int, int]:
    """Returns the number of the slot that a kernel's address is in, and its offset in the array."""
    number = (address >> _SLOT_BITS) - _FIRST_SLOT
    return number, address - _start_of(number)


def _start_of(number: int) -> int:
    return ((_FIRST_SLOT + number) << _SLOT_BITS) + _OFFSET


def _words(content: Bytes) -> NDArray[np.uint64]:
    return content[: len(content) // 8 * 8].view(np.uint64)
