"""The driver's own library, and its errors."""

import ctypes
import functools
import sys
from typing import Any

from workbench.core.errors import DeviceError

# The values of CUresult that are told apart.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
LAUNCH_OUT_OF_RESOURCES = 701
UNKNOWN = 999


class DriverError(DeviceError):
    """A call of the driver failed. Go by `code`, a CUresult: the wording differs by version."""

    def __init__(self, routine: str, code: int) -> None:
        self.code = code
        self.reason = f"{error_text(code) or 'unknown error'} (CUDA error {code})"
        super().__init__(f"The GPU's driver failed in {routine}: {self.reason}.")


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(
            "No NVIDIA driver is installed. If this machine has an NVIDIA GPU, install a driver "
            "(Ubuntu: `sudo ubuntu-drivers install`) and check it with `nvidia-smi`."
        ) from error


def call(routine: str, *arguments: Any) -> None:
    """Calls the driver. Handles must be `c_void_p`, because ctypes cuts an int to 32 bits."""
    if code := getattr(library(), routine)(*arguments):
        raise DriverError(routine, code)


def fetch(routine: str, kind: Any, *arguments: Any) -> Any:
    """Calls a routine whose first parameter receives its result, which has that ctypes type."""
    call(routine, ctypes.byref(result := kind()), *arguments)
    return result


def error_text(code: int) -> str:
    """The driver's words for a CUresult, or nothing if it has no such code."""
    library().cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
    return (text.value or b"").decode(errors="replace")


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the installed driver supports."""
    major, rest = divmod(fetch("cuDriverGetVersion", ctypes.c_int).value, 1000)
    return major, rest // 10
