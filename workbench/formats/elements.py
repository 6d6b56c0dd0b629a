"""The type of an array's elements: NumPy's dtypes, and bfloat16, which NumPy lacks."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workbench.errors import InputError

_SPELLINGS = {
    "bf16": "bfloat16",
    "f16": "float16",
    "fp16": "float16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
    "i32": "int32",
    "i64": "int64",
    # As in C and Fortran, whose bytes these usually are; NumPy would make them 64 bits wide.
    "float": "float32",
    "real": "float32",
    "int": "int32",
    "integer": "int32",
}


@dataclass(frozen=True)
class Element:
    name: str
    storage: np.dtype[Any]
    """With the byte order. Unsigned integers for bfloat16."""

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> Self:
        return cls(dtype.name, dtype)

    @classmethod
    def named(cls, text: str, big_endian: bool = False) -> Self:
        name = text.strip().lower().removeprefix("torch.").removeprefix("np.")
        name = _SPELLINGS.get(name, name)
        try:
            dtype = np.dtype("uint16" if name == "bfloat16" else name)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind not in "biufc":
            raise InputError(
                f"dtype {text!r} is unknown. Choose from: float16, bfloat16, float32, float64, "
                "int8 to int64, uint8 to uint64, bool, complex64, complex128."
            )
        dtype = dtype.newbyteorder(">") if big_endian else dtype
        return cls(name if name == "bfloat16" else dtype.name, dtype)

    @property
    def width(self) -> int:
        return self.storage.itemsize

    @property
    def is_float(self) -> bool:
        return self.name == "bfloat16" or self.storage.kind == "f"

    @property
    def is_numeric(self) -> bool:
        return self.storage.kind in "biufc"

    @property
    def byte_order(self) -> str:
        return {">": "big", "<": "little"}.get(self.storage.byteorder, sys.byteorder)

    def __str__(self) -> str:
        return f"big-endian {self.name}" if self.byte_order == "big" else self.name

    def values(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Real numbers: complex ones become their magnitude."""
        if self.name == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return np.abs(stored) if self.storage.kind == "c" else stored

    def from_bytes(self, content: bytes) -> NDArray[Any]:
        return np.frombuffer(content, self.storage, len(content) // self.width)
