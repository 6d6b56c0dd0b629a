"""`pycuda.curandom`. Its arrays have cuRAND's distribution, but not a card's very numbers."""

import functools
import random
import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from workbench.auditing.subjects.hosted.cuda_c.pycuda.gpuarray import GPUArray
from workbench.auditing.subjects.hosted.cuda_c.pycuda.kernels import SourceModule
from workbench.auditing.subjects.hosted.cuda_c.pycuda.memory import DeviceAllocation, mem_alloc
from workbench.auditing.subjects.hosted.cuda_c.uniforms import draw_uniforms
from workbench.auditing.subjects.hosted.device import ATTRIBUTES
from workbench.auditing.subjects.hosted.stand_ins import Partial

_SEEDING = """
#include <curand_kernel.h>
__device__ STATE one;
__global__ void seed_generators(STATE* states, const int* seeds, unsigned long long offset) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    curand_init(seeds[i], i, offset, states + i);
}
"""


def rand(shape: Any, dtype: Any = np.float32, stream: Any = None) -> GPUArray:
    """Takes its seed from NumPy's global generator, as PyCUDA's does."""
    bits = np.random.PCG64(np.random.randint(2**31 - 1))
    return _uniforms(bits, "curandom.rand", shape, dtype, lambda u: u - u.dtype.type(_half_step(u)))


def seed_getter_uniform(n: int) -> GPUArray:
    return GPUArray.copy_of(np.full(n, random.getrandbits(31), np.int32))


def seed_getter_unique(n: int) -> GPUArray:
    return GPUArray.copy_of(np.random.randint(2**31 - 1, size=n, dtype=np.int32))


class XORWOWRandomNumberGenerator(Partial):
    """Fills arrays, and has states that the user's kernels may draw from."""

    state_type: ClassVar[str] = "curandStateXORWOW"
    block_count = ATTRIBUTES["multiprocessorcount"]
    generators_per_block = ATTRIBUTES["maxthreadsperblock"]

    def __init__(
        self, seed_getter: Callable[[int], GPUArray] | None = None, offset: int = 0
    ) -> None:
        count = self.block_count * self.generators_per_block
        self._seeds, self._offset = (seed_getter or seed_getter_unique)(count), offset
        if getattr(self._seeds, "dtype", None) != np.int32 or self._seeds.size != count:
            raise TypeError("seed must be GPUArray of integers of right length")
        digest = zlib.crc32(self._seeds.get().tobytes())
        self._generator = np.random.Generator(np.random.PCG64([digest, offset]))

    @functools.cached_property
    def state(self) -> DeviceAllocation:
        module = SourceModule(_SEEDING, options=[f"-DSTATE={self.state_type}"])
        states = mem_alloc(self._seeds.size * module.get_global("one")[1])
        seed, block = module.get_function("seed_generators"), (self.generators_per_block, 1, 1)
        seed(states, self._seeds, np.uint64(self._offset), block=block, grid=(self.block_count,))
        return states

    def gen_uniform(self, shape: Any, dtype: Any, stream: Any = None) -> GPUArray:
        return _uniforms(self._generator.bit_generator, "gen_uniform", shape, dtype, lambda u: u)

    def gen_normal(self, shape: Any, dtype: Any, stream: Any = None) -> GPUArray:
        return GPUArray.copy_of(self._generator.standard_normal(shape, dtype))

    def fill_uniform(self, data: GPUArray, stream: Any = None) -> None:
        data[...] = self.gen_uniform(data.shape, data.dtype)

    def fill_normal(self, data: GPUArray, stream: Any = None) -> None:
        data[...] = self.gen_normal(data.shape, data.dtype)


class MRG32k3aRandomNumberGenerator(XORWOWRandomNumberGenerator):
    """The same, with states of another kind."""

    state_type = "curandStateMRG32k3a"


def _half_step(uniforms: Any) -> float:
    """What cuRAND adds so that it never returns 0. PyCUDA's own `rand` adds nothing."""
    return 2.0**-33 if uniforms.dtype == np.float32 else 2.0**-54


def _uniforms(
    bits: Any, name: str, shape: Any, dtype: Any, finish: Callable[[Any], Any]
) -> GPUArray:
    if np.dtype(dtype).kind in "iu":
        words = bits.random_raw(int(np.prod(shape))).astype(dtype)
        return GPUArray.copy_of(words.reshape(shape))
    return GPUArray.copy_of(draw_uniforms(bits, name, shape, dtype, finish))
