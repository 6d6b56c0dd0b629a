"""Puts CuPy's modules together."""

import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np
import scipy.special

from workbench.auditing.subjects.hosted.cuda_c.cupy import arrays, cuda, kernels, random
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.stand_ins import Lacking, public_names, stand_in

_VERSION = "14.0.0"
_PARTS_OF_CUDA = ("memory", "device", "stream", "compiler", "driver", "function", "pinned_memory")
_PINNED = {
    f"{name}_pinned": getattr(np, name) for name in ("empty", "zeros", "empty_like", "zeros_like")
}
_EMPTY = (
    *("cupy.fft", "cupy.testing", "cupy.lib", "cupy.polynomial", "cupy.cuda.texture"),
    *("cupy.cuda.nvtx", "cupy.cuda.profiler", "cupy.cuda.cub", "cupy.cuda.thrust", "cupyx.scipy"),
    *("cupyx.profiler", "cupyx.scipy.sparse", "cupyx.scipy.stats", "cupyx.scipy.linalg"),
    *("cupyx.scipy.signal", "cupyx.scipy.ndimage", "cupyx.scipy.fft"),
)


class CuPy(CudaC):
    """CuPy, whether or not the real one is installed."""

    name = "CuPy"
    packs_arguments = False
    compile_error, lookup_error = cuda.CompileException, cuda.CUDADriverError

    def __init__(self, host: Host) -> None:
        state = functools.cache(random.RandomState)
        top = public_names(kernels, arrays) | {
            **{
                name: Lacking(f"cupy.{name}")
                for name in ("ElementwiseKernel", "ReductionKernel", "vectorize")
            },
            "__version__": _VERSION,
            "newaxis": None,
            "fromDlpack": arrays.from_dlpack,
            "is_available": cuda.is_available,
            "get_array_module": _array_module,
            "get_default_memory_pool": cuda.MemoryPool,
            "get_default_pinned_memory_pool": cuda.MemoryPool,
        }
        generators = public_names(random) | {"get_random_state": state}
        scatter_add = arrays.ndarray.version_of(np.add.at)
        modules = [
            stand_in("cupy", top, arrays.versions_of(np)),
            stand_in("cupy.linalg", {}, arrays.versions_of(np.linalg)),
            stand_in("cupy.random", generators, random.module_functions(state)),
            stand_in("cupy.typing", {}, lambda name: getattr(np.typing, name, None)),
            stand_in("cupy.cuda", public_names(cuda)),
            stand_in("cupy.cuda.runtime", cuda.RUNTIME),
            *(stand_in(f"cupy.cuda.{part}", public_names(cuda)) for part in _PARTS_OF_CUDA),
            stand_in("cupyx", {"scatter_add": scatter_add, **_PINNED}),
            stand_in("cupyx.jit", {"rawkernel": Lacking("cupyx.jit.rawkernel")}),
            stand_in("cupyx.scipy.special", {}, arrays.versions_of(scipy.special)),
            *(stand_in(name, {}) for name in _EMPTY),
        ]
        super().__init__(host, modules)

    def _in_place_of(self, real: Any, modules: dict[str, ModuleType]) -> Any:
        if type(real).__name__ == "RawKernel":  # It compiles late, so it can be made without a GPU.
            return kernels.RawKernel(real.code, real.name, real.options, real.backend)
        return super()._in_place_of(real, modules)


def _array_module(*values: Any) -> Any:
    return sys.modules["cupy"] if any(isinstance(v, arrays.ndarray) for v in values) else np
