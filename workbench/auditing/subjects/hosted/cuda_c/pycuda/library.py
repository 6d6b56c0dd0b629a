"""Puts PyCUDA's modules together."""

import functools
from typing import Any

from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.cuda_c.pycuda import (
    curandom,
    driver,
    gpuarray,
    kernels,
    memory,
)
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.stand_ins import (
    Lacking,
    Partial,
    ignored,
    public_names,
    stand_in,
)

_VERSION = 2026, 1
_LACKING = {
    "elementwise": ["ElementwiseKernel"],
    "reduction": ["ReductionKernel"],
    "scan": ["InclusiveScanKernel", "ExclusiveScanKernel"],
    "gl": [],
    "sparse": [],
    "debug": [],
}


class PyCuda(CudaC):
    """PyCUDA, whether or not the real one is installed."""

    name = "PyCUDA"
    packs_arguments = True
    compile_error, lookup_error = driver.CompileError, driver.LogicError

    def __init__(self, host: Host) -> None:
        started = {"context": driver.Context(), "device": driver.Device(0)}
        contents: dict[str, dict[str, Any]] = {
            "autoinit": started,
            "autoprimaryctx": started,
            "driver": public_names(driver, memory, kernels)
            | memory.VARIANTS
            | {"RuntimeError": driver.LaunchError, "MemoryError": driver.LaunchError},
            "compiler": {
                "SourceModule": kernels.SourceModule,
                "DynamicSourceModule": kernels.SourceModule,
                "DEFAULT_NVCC_FLAGS": [],
            },
            "gpuarray": public_names(gpuarray) | gpuarray.FUNCTIONS,
            "cumath": gpuarray.CUMATH,
            "curandom": public_names(curandom),
            "characterize": {
                "sizeof": _sizeof,
                "platform_bits": lambda: 64,
                "has_stack": lambda: True,
                "has_double_support": lambda: True,
            },
            "tools": {
                "make_default_context": driver.Context,
                "clear_context_caches": ignored,
                "context_dependent_memoize": functools.cache,
                "DeviceMemoryPool": _DeviceMemoryPool,
            },
        }
        contents["_driver"] = contents["driver"]
        for part, names in _LACKING.items():
            contents[part] = {name: Lacking(f"pycuda.{part}.{name}") for name in names}
        version = {"VERSION": _VERSION, "VERSION_TEXT": ".".join(map(str, _VERSION))}
        parts = (stand_in(f"pycuda.{part}", names) for part, names in contents.items())
        super().__init__(host, [stand_in("pycuda", version), *parts])


class _DeviceMemoryPool(Partial):
    allocate = staticmethod(memory.mem_alloc)
    free_held = stop_holding = staticmethod(ignored)


def _sizeof(type_name: str, preamble: str = "") -> int:
    module = kernels.SourceModule(f"{preamble}\n__device__ char measure[sizeof({type_name})];")
    return module.get_global("measure")[1]
