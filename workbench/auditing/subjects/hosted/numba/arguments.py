"""Types a launch's arguments, compares them with the kernel's signature, and packs them."""

import ctypes
import enum
import functools
import inspect
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import numba
import numpy as np
from numba import cuda, types
from numba.cuda.args import ArgHint
from numba.cuda.cudadrv.devicearray import sentry_contiguous
from numpy.typing import NDArray

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.numba.arrays import on_device
from workbench.auditing.subjects.hosted.numba.compiler import declared
from workbench.samplers.checks import ARGUMENT
from workbench.samplers.loading import calling_line

_parameters = functools.lru_cache(lambda function: [*inspect.signature(function).parameters])
_element_type = functools.lru_cache(numba.from_dtype)
_array_type = functools.lru_cache(types.Array)


@dataclass(frozen=True)
class ArrayArgument:
    """An array that a kernel is given, and the addresses that it spans."""

    name: str
    values: NDArray[Any]
    start: int
    end: int


class Arguments:
    """The arguments of one launch. `words` are what the compiled kernel takes, in its order."""

    def __init__(self, host: Host, kernel: Any, given: tuple[Any, ...]) -> None:
        self._host, self._kernel = host, kernel.py_func.__name__
        names = _parameters(kernel.py_func)
        if len(given) != len(names):
            self._reject(f"{len(given)} arguments, but it takes {len(names)}", "Give it each one.")
        if kernel.targetoptions.get("extensions"):
            host.refuse("a kernel's argument extensions")
        values = [self._unwrapped(value) for value in given]
        self.kinds = tuple(map(self._type_of, names, values))
        if signatures := [kinds for kinds, _ in declared(kernel)]:
            self.kinds = self._matching(signatures, names)
        self.words: list[int] = []
        self.arrays: list[ArrayArgument] = []
        for name, kind, value in zip(names, self.kinds, values, strict=True):
            self._pack(name, kind, value)

    def _unwrapped(self, value: Any) -> Any:
        """A host array is used in place, where a GPU copies it there and back."""
        if isinstance(value, ArgHint):
            inner = self._unwrapped(value.value)
            is_copied = isinstance(value, cuda.In) and type(value.value) is np.ndarray
            return inner.copy("K") if is_copied else inner
        if isinstance(value, tuple):
            parts = [self._unwrapped(part) for part in value]
            return value._make(parts) if hasattr(value, "_make") else tuple(parts)
        if (values := on_device(self._host, value)) is not None:
            return values
        if isinstance(value, np.ndarray):
            sentry_contiguous(value)
            return value if value.flags.writeable else value.copy("K")
        return value

    def _type_of(self, name: str, value: Any) -> Any:
        if getattr(value, "dtype", None) == np.float16:
            self._host.refuse("float16 in a Numba kernel")
        if isinstance(value, np.ndarray):
            layout = "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "A"
            return _array_type(_element_type(value.dtype), value.ndim, layout)
        if isinstance(value, tuple):
            return types.BaseTuple.from_types([self._type_of(name, v) for v in value], type(value))
        if not isinstance(value, int | float | complex | np.generic | enum.Enum):
            what = f"{type(value).__name__} for {name}, which no kernel can take"
            self._reject(what, "Pass an array, a number or a tuple.", argument=name)
        return numba.typeof(value)

    def _matching(self, signatures: list[Any], names: list[str]) -> tuple[Any, ...]:
        """Returns the declared types that fit best. With one signature, Numba checks nothing."""
        fitting = [kinds for kinds in signatures if all(map(_fits, self.kinds, kinds))]
        for name, given, wanted in zip(names, self.kinds, signatures[0], strict=False):
            if not fitting and not _fits(given, wanted):
                what = f"{given} for {name}, but its signature has {wanted}"
                fix = "Convert the argument, or change the signature."
                self._reject(what, fix, argument=name, given=str(given), expected=str(wanted))
        return tuple(max(fitting, key=lambda kinds: sum(map(operator.eq, self.kinds, kinds))))

    def _pack(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, types.BaseTuple):
            for n, part in enumerate(kind):
                self._pack(f"{name}[{n}]", part, value[n])
        elif isinstance(kind, types.Array):
            self._pack_array(name, kind, value)
        elif isinstance(kind, types.Record):
            self.words.append(self._add(name, np.array([value])).start)
        elif isinstance(kind, types.EnumMember):
            self._pack(name, kind.dtype, value.value)
        elif isinstance(kind, types.Complex):
            for part in (value.real, value.imag):
                self._pack(name, kind.underlying_float, part)
        elif isinstance(kind, types.Float):
            self.words.append(int(np.array(value, kind.name).view(f"i{kind.bitwidth // 8}").item()))
        elif isinstance(kind, types.Integer | types.Boolean):
            number = np.asarray(value).item()
            self.words.append(
                ctypes.c_int64(bool(number) if kind == types.boolean else number).value
            )
        else:
            self._host.refuse(f"an argument of type {kind}")

    def _pack_array(self, name: str, kind: Any, values: NDArray[Any]) -> None:
        """A kernel that declares a contiguous array ignores the strides, as it does on a GPU."""
        array, address = self._add(name, values), values.ctypes.data
        if kind.layout != "A" and address + values.nbytes > array.end:
            what = f"a broadcast or reversed array for {name}, but its signature has {kind}"
            self._reject(what, "Make it contiguous.", argument=name, expected=str(kind))
        # Numba's array: two owners, the size, an element's size, the memory, shape and strides.
        self.words += [0, 0, values.size, values.itemsize, address, *values.shape, *values.strides]

    def _add(self, name: str, values: NDArray[Any]) -> ArrayArgument:
        start = end = values.ctypes.data
        if values.size:
            spans = [(n - 1) * step for n, step in zip(values.shape, values.strides, strict=True)]
            start += sum(span for span in spans if span < 0)
            end += sum(span for span in spans if span > 0) + values.itemsize
        self.arrays.append(ArrayArgument(name, values, start, end))
        return self.arrays[-1]

    def _reject(self, what: str, fix: str, **evidence: Any) -> NoReturn:
        message, where = f"{self._kernel} is given {what}.", calling_line()
        finding = ARGUMENT.error(message, fix, where, {"kernel": self._kernel, **evidence})
        self._host.stop(MisbehavedError(finding))


def _fits(given: Any, wanted: Any) -> bool:
    """Whether a kernel that was compiled for `wanted` reads the value as it was meant."""
    whole = types.Integer | types.Boolean
    if isinstance(wanted, types.Array):
        return (
            isinstance(given, types.Array)
            and given.ndim == wanted.ndim
            and _storage(given.dtype) == _storage(wanted.dtype)
        )
    if isinstance(wanted, types.BaseTuple):
        same_length = isinstance(given, types.BaseTuple) and len(given) == len(wanted)
        return same_length and all(map(_fits, given, wanted))
    if isinstance(given, types.Array) and not given.ndim:
        given = given.dtype
    if isinstance(wanted, types.Integer):
        return isinstance(given, whole)
    if isinstance(wanted, types.Number | types.Boolean):
        return isinstance(given, whole | types.Float | type(wanted))
    return bool(given == wanted)


def _storage(element: Any) -> Any:
    """Returns how an element lies in memory, which leaves out signs and the names of fields."""
    if isinstance(element, types.Record):
        return element.size, [(_storage(f.type), f.offset) for f in element.fields.values()]
    if isinstance(element, types.Integer | types.Boolean):
        return getattr(element, "bitwidth", 8)
    return element
