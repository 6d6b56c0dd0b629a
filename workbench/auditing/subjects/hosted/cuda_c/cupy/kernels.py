"""CuPy's raw kernels and modules, and how it turns Python's values into arguments."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted.cuda_c.arguments import Argument
from workbench.auditing.subjects.hosted.cuda_c.arrays import array_argument
from workbench.auditing.subjects.hosted.cuda_c.building import Recipe
from workbench.auditing.subjects.hosted.cuda_c.card import Kernel, Module
from workbench.auditing.subjects.hosted.cuda_c.cupy.cuda import MemoryPointer, UnownedMemory
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.memory import MEMORY
from workbench.auditing.subjects.hosted.stand_ins import Partial

_LIBRARY = "cupy"


class RawModule(Partial):
    """CUDA C++, compiled when it is first used. Those of one source and options are one module."""

    def __init__(
        self,
        *,
        code: str | None = None,
        path: Any = None,
        options: tuple[str, ...] = (),
        backend: str = "nvrtc",
        name_expressions: Sequence[str] | None = None,
        **_: Any,
    ) -> None:
        if (code is None) == (path is None):
            raise TypeError("Exactly one of `code` and `path` must be given.")
        self.code, self.path, self.options, self.backend = code, path, options, backend
        self.name_expressions = tuple(name_expressions or ())

    @functools.cached_property
    def _module(self) -> Module:
        library, text = CudaC.running(_LIBRARY), self.code
        options = (*self.options, *["-D__CUDACC_RTC__"] * (self.backend == "nvrtc"))
        if text is None:
            text = Path(self.path).read_text("utf-8", "replace")
            if re.search(r"(?m)\0|^\.version \d", text):
                library.host.refuse(f"code that is already compiled ({os.fspath(self.path)})")
            options += (f"-I{Path(self.path).parent}",)
        return library.load_once(Recipe(text, options, self.name_expressions))

    def compile(self, log_stream: Any = None) -> None:
        self._module  # noqa: B018

    def get_function(self, name: str) -> "RawKernel":
        kernel = RawKernel(self.code or "", name, self.options, self.backend)
        kernel._source = self
        kernel.compile()
        return kernel

    def get_global(self, name: str) -> MemoryPointer:
        content, _ = CudaC.running(_LIBRARY).variable(self._module, name)
        address = MEMORY.expose(content.ctypes.data, "")
        return MemoryPointer(UnownedMemory(address, len(content), content), 0)


class RawKernel(Partial):
    """One kernel of a source."""

    def __init__(
        self, code: str, name: str, options: tuple[str, ...] = (), backend: str = "nvrtc", **_: Any
    ) -> None:
        self.code, self.name, self.options, self.backend = code, name, options, backend
        self._source = RawModule(code=code, options=options, backend=backend)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return CudaC.running(_LIBRARY).kernel(self._source._module, self.name)

    @property
    def max_threads_per_block(self) -> int:
        return self._kernel.most_threads

    @property
    def max_dynamic_shared_size_bytes(self) -> int:
        return self._kernel.most_dynamic_bytes

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size: int) -> None:
        self._kernel.most_dynamic_bytes = size

    def compile(self, log_stream: Any = None) -> None:
        self._kernel  # noqa: B018

    def __call__(
        self, grid: Any, block: Any, args: Any, *, shared_mem: int = 0, stream: Any = None
    ) -> None:
        if not (isinstance(grid, tuple) and isinstance(block, tuple)):
            raise TypeError("CuPy's grid and block are tuples, as in (256,).")
        grid, block = (tuple(max(1, size) for size in sizes) for sizes in (grid, block))
        arguments = [_argument(value) for value in args]
        CudaC.running(_LIBRARY).launch(self._kernel, grid, block, shared_mem, arguments)


def _argument(value: Any) -> Argument:
    if value is None:
        return Argument.pointer(0, "")
    if isinstance(value, MemoryPointer):
        return Argument.pointer(value.ptr, MEMORY.dtype_name_at(value.ptr))
    if isinstance(value, np.ndarray) and value.size != 1:
        raise TypeError(
            f"A numpy.ndarray of shape {value.shape} cannot be passed to a kernel. Copy it to the "
            "device with cupy.asarray."
        )
    if isinstance(value, int):
        return Argument.by_value(np.uint64(value) if value >= 2**63 else np.int64(value))
    if isinstance(value, np.ndarray | np.generic | float | complex):
        return Argument.by_value(value)
    if argument := array_argument(value):
        return argument
    raise TypeError(f"Unsupported type {type(value)}")
