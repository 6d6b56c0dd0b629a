"""What a plain CUDA kernel needs from the place where it runs: a GPU, or the emulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.core.findings import Where

MAX_BLOCK = 1024
SHARED_BYTES = 48 << 10
"""The shared memory that a block has without opting in, and the most that may be static."""
MAX_SHARED_BYTES = 227 << 10
"""The most that a block can opt in to on any card. The H100 and the B200 allow it."""
UNWRITTEN = 0xA5
"""Each byte of an output holds this before a launch."""
NOT_CHOSEN = 2**64 - 1
NULL_PAGE = 2**21
"""An address below this is a null pointer with an index, or a number and no pointer at all."""
_BFLOAT16 = "E"
_C_NAMES = {"float32": "float", "float64": "double", "float16": "half", "bfloat16": "nv_bfloat16"}

Use = Literal["input", "output", "kept"]
Triple = tuple[int, int, int]


class CType(NamedTuple):
    """A parameter's type, as source/signature.h describes it."""

    kind: str
    number_bytes: int
    pointee_bytes: int

    @classmethod
    def listed_in(cls, words: Sequence[int]) -> list["CType"]:
        triples = (words[1 + 3 * n : 4 + 3 * n] for n in range(words[0]))
        return [cls(chr(kind), *sizes) for kind, *sizes in triples]

    @property
    def is_pointer(self) -> bool:
        return self.pointee_bytes >= 0

    @property
    def is_float(self) -> bool:
        return self.kind in ("f", _BFLOAT16)

    @property
    def dtype(self) -> np.dtype[Any]:
        """What holds its numbers in NumPy. That has no bfloat16, whose bits go in a uint16."""
        return np.dtype(f"{'u' if self.kind == _BFLOAT16 else self.kind}{self.number_bytes}")

    @property
    def dtype_name(self) -> str:
        """What torch calls its numbers."""
        return "bfloat16" if self.kind == _BFLOAT16 else self.dtype.name

    def encode(self, values: ArrayLike) -> NDArray[Any]:
        """Returns the nearest numbers of this type, as a contiguous array of `dtype`."""
        if self.kind != _BFLOAT16:
            return np.ascontiguousarray(values, self.dtype)
        floats = np.ascontiguousarray(values, np.float32)
        bits = floats.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(floats), 0x7FFF, nearest).astype(np.uint16)

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Returns the numbers that an array of `dtype` stands for."""
        if self.kind != _BFLOAT16:
            return stored
        return (stored.astype(np.uint32) << 16).view(np.float32)

    def __str__(self) -> str:
        if self.kind in "VO":
            name = "pointer" if self.kind == "O" else "struct" if self.number_bytes else "void"
        else:
            name = _C_NAMES.get(self.dtype_name, self.dtype_name)
        return name + "*" * self.is_pointer


class Geometry(NamedTuple):
    """The grid, the block and the shared memory of a launch."""

    grid: Triple
    block: Triple
    shared_bytes: int | None
    """Bytes of dynamic shared memory. With None, a block gets what it has without opting in."""
    working_threads: int
    """How many threads have a row. Any more are there only to fill a block."""

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * math.prod(self.block)


@dataclass(frozen=True)
class Launches:
    """A request for a series of launches of one kernel."""

    entry: int
    geometry: Geometry
    words: NDArray[np.uint64]
    """A row for each launch: which random number to replace, with what, and then the arguments."""
    timeout: float
    """Seconds that one block may take."""
    careful: int = 0
    """How many of the first launches are also searched for races, which is slower."""


@dataclass
class Outcome:
    """What a series of launches wrote, and what the machine noticed meanwhile."""

    outputs: NDArray[np.uint8] | None
    """[launches, bytes]: the outputs in the order of their allocation, or None after a fault."""
    events: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What was noticed, by kind, in order. A fault comes last."""
    numbers_drawn: int = 0


class Machine(Protocol):
    """A place where the user's kernel runs, with memory of its own: a GPU, or the emulator."""

    def signature(self, entry: int) -> list[CType]: ...

    def allocate(self, name: str, use: Use, size: int, element: int) -> int:
        """The address of `size` zero bytes."""

    def upload(self, address: int, values: NDArray[Any]) -> None: ...

    def download(self, address: int) -> bytes: ...

    def launch(self, launches: Launches) -> Outcome: ...

    def locate(self, calls: Sequence[int]) -> Where:
        """The first of these code addresses that lies in the user's source."""

    def close(self) -> None: ...
