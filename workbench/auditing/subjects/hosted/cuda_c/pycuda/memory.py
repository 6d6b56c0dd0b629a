"""The allocations and copies of `pycuda.driver`."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.cuda_c.arguments import Argument, MismatchError, Parameter
from workbench.auditing.subjects.hosted.cuda_c.arrays import bytes_at, lay_out
from workbench.auditing.subjects.hosted.memory import MEMORY, Bytes
from workbench.auditing.subjects.hosted.stand_ins import ignored, running_host
from workbench.core.findings import Where
from workbench.samplers.loading import calling_line


class Declared(NamedTuple):
    """The type that CUDA code has given to an allocation."""

    owner: str
    parameter: Parameter
    where: Where | None
    """The line of the launch; None for a module's variable."""


class PointerHolderBase:
    """Host code derives from it to pass a pointer of its own, such as a tensor's."""

    def __index__(self) -> int:
        return int(self.get_pointer())  # type: ignore[attr-defined]

    __int__ = __index__


class DeviceAllocation:
    """Bytes on the card. What they stand for is learnt from the copies and the launches."""

    def __init__(self, content: NDArray[Any], declared: Declared | None = None) -> None:
        self._content: NDArray[Any] | None = content
        self._address: int = content.__array_interface__["data"][0]
        self.declared = declared
        self.dtype_name = ""
        """That of the array which was last copied here, until a kernel has taken it."""

    def __index__(self) -> int:
        return MEMORY.expose(self._address, self.dtype_name)

    __int__ = __index__

    def free(self) -> None:
        self._content = None

    def _require(self, dtype: np.dtype[Any]) -> None:
        """Stops the host code if an array of that type disagrees with what was declared."""
        if self.declared:
            owner, parameter, where = self.declared
            if not parameter.may_cast and not parameter.takes_array_of(dtype.name):
                mismatch = MismatchError.between(parameter, Argument.pointer(0, dtype.name))
                host = running_host()
                host.stop(MisbehavedError(mismatch.finding(owner, where or calling_line())))


class HostAllocation:
    """The base of a NumPy array that kernels can reach too."""

    def __init__(self, on_card: NDArray[Any], is_managed: bool) -> None:
        self._on_card, self.is_managed = on_card, is_managed
        self.__array_interface__ = on_card.__array_interface__

    def get_device_pointer(self) -> int:
        return MEMORY.expose(self.__array_interface__["data"][0], self._on_card.dtype.name)

    free = staticmethod(ignored)


class ArgumentHandler:
    """Passes a NumPy array through device memory of its own."""

    def __init__(self, ary: NDArray[Any]) -> None:
        self.array = ary

    @functools.cached_property
    def dev_alloc(self) -> DeviceAllocation:
        return mem_alloc_like(self.array)


class In(ArgumentHandler):
    """Is copied to the card before the launch."""


class Out(ArgumentHandler):
    """Is copied back after the launch."""


class InOut(In, Out):
    """Is copied both ways."""


def mem_alloc(size: int) -> DeviceAllocation:
    if operator.index(size) <= 0:
        raise ValueError(f"cuMemAlloc failed: {size} is no size.")
    return DeviceAllocation(MEMORY.allocate(size))


def mem_alloc_like(ary: NDArray[Any]) -> DeviceAllocation:
    return mem_alloc(ary.nbytes)


def memcpy_htod(dest: Any, src: Any, stream: Any = None) -> None:
    content = _bytes_of(src)
    dtype = src.dtype if isinstance(src, np.ndarray | np.generic) else np.dtype(np.uint8)
    if isinstance(dest, DeviceAllocation):
        is_variable = dest.declared and not dest.declared.where
        is_blank = not content.any()  # Zeros are zeros in any type.
        if is_variable and not is_blank:
            dest._require(dtype)
        dest.declared = dest.declared if is_variable else None
        dest.dtype_name = "" if is_blank else dtype.name
    bytes_at(MEMORY.expose(int(dest), dtype.name * bool(content.any())), len(content))[:] = content


def memcpy_dtoh(dest: Any, src: Any, stream: Any = None) -> None:
    if isinstance(src, DeviceAllocation) and isinstance(dest, np.ndarray):
        src._require(dest.dtype)
    content = _bytes_of(dest)
    content[:] = bytes_at(int(src), len(content))


def memcpy_dtod(dest: Any, src: Any, size: int, stream: Any = None) -> None:
    bytes_at(int(dest), size)[:] = bytes_at(int(src), size)
    if isinstance(dest, DeviceAllocation):
        dest.declared = dest.declared if dest.declared and not dest.declared.where else None
        dest.dtype_name = MEMORY.dtype_name_at(int(src))


def _memset(width: int, dest: Any, data: int, count: int, stream: Any = None) -> None:
    bytes_at(int(dest), count * width).view(f"u{width}")[:] = int(data) % 256**width
    if isinstance(dest, DeviceAllocation):
        dest.dtype_name = ""


def to_device(bf_obj: Any) -> DeviceAllocation:
    content = np.ascontiguousarray(bf_obj) if isinstance(bf_obj, np.ndarray) else bf_obj
    memcpy_htod(allocation := mem_alloc(len(_bytes_of(content))), content)
    return allocation


def from_device(devptr: Any, shape: Any, dtype: Any, order: Any = "C") -> NDArray[Any]:
    memcpy_dtoh(result := np.empty(shape, dtype, order), devptr)
    return result


def from_device_like(devptr: Any, other_ary: NDArray[Any]) -> NDArray[Any]:
    memcpy_dtoh(result := np.empty_like(other_ary), devptr)
    return result


def register_host_memory(ary: NDArray[Any], flags: int = 0) -> NDArray[Any]:
    """Copies are no faster for it here."""
    return ary


def _host_array(
    is_managed: bool, is_zeroed: bool, shape: Any, dtype: Any, order: str = "C", *_: Any, **__: Any
) -> NDArray[Any]:
    array = np.asarray(HostAllocation(lay_out(shape, dtype, order=order), is_managed))
    if is_zeroed:
        _bytes_of(array)[:] = 0
    return array


def _host_array_like(
    is_managed: bool, is_zeroed: bool, array: NDArray[Any], *_: Any, **__: Any
) -> NDArray[Any]:
    order = "C" if array.flags.c_contiguous else "F"
    return _host_array(is_managed, is_zeroed, array.shape, array.dtype, order)


def _bytes_of(buffer: Any) -> Bytes:
    """Returns a view of a host buffer, in the order of its memory."""
    if not isinstance(buffer, np.ndarray):
        return np.frombuffer(buffer, np.uint8)
    if not buffer.flags.forc:
        raise ValueError("ndarray is not contiguous")
    return np.asarray(buffer).ravel("K").view(np.uint8)


VARIANTS: dict[str, Any] = {
    **{f"{copy.__name__}_async": copy for copy in (memcpy_htod, memcpy_dtoh, memcpy_dtod)},
    **{
        f"memset_d{8 * width}{suffix}": functools.partial(_memset, width)
        for width in (1, 2, 4)
        for suffix in ("", "_async")
    },
    **{
        f"{kind}_{fill}{suffix}": functools.partial(make, kind == "managed", fill == "zeros")
        for kind in ("pagelocked", "aligned", "managed")
        for fill in ("empty", "zeros")
        for suffix, make in (("", _host_array), ("_like", _host_array_like))
    },
}
"""The driver's families of functions, such as `memset_d32_async` and `pagelocked_zeros_like`."""
