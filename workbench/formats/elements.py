"""The type of an array's elements: NumPy's dtypes, and the narrow floats that NumPy lacks."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from workbench.core.errors import InputError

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
# Under torch's names: the bits of the mantissa, the exponent's bias, and the bytes that are NaN.
FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
    "float8_e8m0fnu": (0, 127, [0xFF]),
}


@dataclass(frozen=True)
class Element:
    """An element type says how an array's numbers are stored, and turns them into values."""

    name: str
    storage: np.dtype[Any]
    """The dtype of the bytes, with their order. Unsigned integers for bfloat16 and float8."""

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
        """Returns stored elements as real numbers. Complex ones become their magnitude."""
        if self.name == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        if self.name in FLOAT8:
            return np.asarray(_float8_values(self.name)[stored])
        return np.abs(stored) if self.storage.kind == "c" else stored

    def from_bytes(self, content: bytes) -> NDArray[Any]:
        return np.frombuffer(content, self.storage, len(content) // self.width)


@functools.cache
def _float8_values(name: str) -> NDArray[np.float32]:
    """Returns the number that each of the 256 bytes stands for."""
    mantissa_bits, bias, nan = FLOAT8[name]
    codes = np.arange(256)
    if mantissa_bits:
        exponents, mantissas = np.divmod(codes % 128, 1 << mantissa_bits)
        values = np.ldexp(
            (exponents > 0) + mantissas / (1 << mantissa_bits), np.maximum(exponents, 1) - bias
        )
        values[128:] *= -1
    else:  # Powers of 2, without a sign.
        values = np.ldexp(1.0, codes - bias)
    values[nan] = np.nan
    if name == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    return np.asarray(values, np.float32)
