"""PyCUDA's modules and functions, and how it turns Python's values into arguments."""

import operator
import os
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted.cuda_c.arguments import Argument
from workbench.auditing.subjects.hosted.cuda_c.arrays import array_argument
from workbench.auditing.subjects.hosted.cuda_c.building import Recipe
from workbench.auditing.subjects.hosted.cuda_c.card import Kernel
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.cuda_c.pycuda import memory
from workbench.auditing.subjects.hosted.memory import MEMORY
from workbench.auditing.subjects.hosted.stand_ins import Partial, ignored
from workbench.samplers.loading import calling_line

_LIBRARY = "pycuda"


class SourceModule(Partial):
    """CUDA C++, compiled at once. Each has variables of its own."""

    def __init__(
        self,
        source: str,
        nvcc: str = "nvcc",
        options: Sequence[str] | None = None,
        keep: bool = False,
        no_extern_c: bool = False,
        arch: str | None = None,
        code: str | None = None,
        cache_dir: Any = None,
        include_dirs: Sequence[str] | None = None,
    ) -> None:
        folders = (f"-I{os.fspath(folder)}" for folder in include_dirs or ())
        recipe = Recipe(source, (*(options or ()), *folders), is_extern_c=not no_extern_c)
        self._module = CudaC.running(_LIBRARY).load(recipe)

    @property
    def module(self) -> "SourceModule":
        return self

    def get_function(self, name: str) -> "Function":
        return Function(CudaC.running(_LIBRARY).kernel(self._module, name))

    def get_global(self, name: str) -> tuple[memory.DeviceAllocation, int]:
        content, declaration = CudaC.running(_LIBRARY).variable(self._module, name)
        declared = memory.Declared("The module", declaration, None)
        return _VariableAddress(content, declared), len(content)


class _VariableAddress(memory.DeviceAllocation):
    """PyCUDA gives a plain integer, so sums must work."""

    def __add__(self, offset: int) -> int:
        return int(self) + offset

    __radd__ = __add__


class Function(Partial):
    """A kernel of a `SourceModule`."""

    set_cache_config = set_shared_config = staticmethod(ignored)

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._format = kernel, ""

    @property
    def max_threads_per_block(self) -> int:
        return self._kernel.most_threads

    def get_attribute(self, name: str) -> Any:
        if name != "MAX_THREADS_PER_BLOCK":
            CudaC.running(_LIBRARY).host.refuse(f"a kernel's attribute {name}")
        return self.max_threads_per_block

    def set_attribute(self, name: str, value: int) -> None:
        if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":
            self._kernel.most_dynamic_bytes = value

    def __call__(
        self,
        *args: Any,
        block: Any = None,
        grid: Any = (1, 1),
        shared: int = 0,
        stream: Any = None,
        time_kernel: bool = False,
        texrefs: Any = (),
    ) -> float | None:
        if block is None:
            raise ValueError("must specify block size")
        arguments = [_argument(number, value) for number, value in enumerate(args)]
        seconds = self._launch(grid, block, shared, args, arguments)
        for handler in args:
            if isinstance(handler, memory.Out):
                memory.memcpy_dtoh(handler.array, handler.dev_alloc)
        return seconds if time_kernel else None

    def prepare(self, arg_types: Any, texrefs: Any = None) -> "Function":
        self._format = "".join(map(_format_of, arg_types))
        return self

    def prepared_call(self, grid: Any, block: Any, *args: Any, shared_size: int = 0) -> None:
        self.prepared_timed_call(grid, block, *args, shared_size=shared_size)

    def prepared_async_call(
        self, grid: Any, block: Any, stream: Any, *args: Any, shared_size: int = 0
    ) -> None:
        self.prepared_timed_call(grid, block, *args, shared_size=shared_size)

    def prepared_timed_call(
        self, grid: Any, block: Any, *args: Any, shared_size: int = 0
    ) -> Callable[[], float]:
        codes = list(_codes(self._format))
        if len(codes) != len(args):
            raise struct.error(f"pack requires exactly {len(codes)} arguments")
        seconds = self._launch(grid, block, shared_size, args, list(map(_prepared, codes, args)))
        return lambda: seconds

    def _launch(
        self, grid: Any, block: Any, shared: int, values: Sequence[Any], arguments: list[Argument]
    ) -> float:
        """Returns how many seconds it took."""
        if len(block) != 3:
            raise TypeError(f"PyCUDA's block has three sizes, as in (256, 1, 1); not {block}.")
        library, start = CudaC.running(_LIBRARY), time.perf_counter()
        parameters = library.launch(self._kernel, grid, block, shared, arguments)
        for value, parameter in zip(values, parameters, strict=True):
            if type(value) is memory.DeviceAllocation and parameter.type.is_pointer:
                where = calling_line()
                value.declared = memory.Declared(self._kernel.name, parameter, where)
                value.dtype_name = ""
        return time.perf_counter() - start


def _argument(number: int, value: Any) -> Argument:
    if isinstance(value, memory.ArgumentHandler):
        if isinstance(value, memory.In):
            memory.memcpy_htod(value.dev_alloc, value.array)
        return Argument.pointer(int(value.dev_alloc), value.array.dtype.name)
    if isinstance(value, np.ndarray) and getattr(value.base, "is_managed", False):
        return Argument.pointer(value.base.get_device_pointer(), value.dtype.name)  # type: ignore[union-attr]
    if isinstance(value, np.number | np.void | np.ndarray):
        return Argument.by_value(value)
    if argument := array_argument(value):
        return argument
    if isinstance(value, memory.DeviceAllocation | memory.PointerHolderBase):
        return _pointer(getattr(value, "gpudata", value))
    if hasattr(value, "gpudata"):
        return _pointer(value.gpudata)
    hint = "Give a number a NumPy type, as in np.int32(n)."
    raise TypeError(
        f"invalid type on parameter #{number} (0-based): {type(value).__name__}. {hint}"
    )


def _pointer(value: Any) -> Argument:
    if isinstance(value, memory.DeviceAllocation):
        return Argument.pointer(int(value), value.dtype_name)
    return Argument.pointer(address := int(value), MEMORY.dtype_name_at(address))


def _format_of(kind: Any) -> str:
    if isinstance(kind, str):
        return kind
    if isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.number)):
        dtype = np.dtype(kind)
        return f"{dtype.itemsize}s" if dtype.kind == "V" else dtype.char
    return "P"


def _codes(format: str) -> Iterator[str]:
    for count, code in re.findall(r"(\d*)([A-Za-z?])", format):
        yield from [count + code] if code == "s" else [code] * int(count or 1)


def _prepared(code: str, value: Any) -> Argument:
    is_held = isinstance(value, memory.DeviceAllocation | memory.PointerHolderBase)
    if is_held and code in "PlLqQnN":
        return _pointer(value)
    if code.endswith("s"):
        content = struct.pack(code, memoryview(value).tobytes())
        return Argument(content, np.dtype(f"V{len(content)}"))
    dtype = np.dtype({"n": "p", "N": "P"}.get(code, code))
    if dtype.kind in "iu":
        return Argument.by_value(np.uint64(operator.index(value) % 2**64).astype(dtype))
    return Argument.by_value(dtype.type(value))
