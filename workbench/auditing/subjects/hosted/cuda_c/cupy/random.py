"""`cupy.random`. Its arrays have CuPy's distributions, but not a card's very numbers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted.cuda_c.cupy.arrays import ndarray
from workbench.auditing.subjects.hosted.cuda_c.library import CudaC
from workbench.auditing.subjects.hosted.cuda_c.uniforms import Floats, draw_uniforms
from workbench.auditing.subjects.hosted.stand_ins import Partial


def _bits(seed: Any = None, **_: Any) -> np.random.BitGenerator:
    if isinstance(seed, np.random.BitGenerator):
        return seed
    if seed is None:
        return np.random.PCG64(CudaC.running("cupy").entropy.spawn(1)[0])
    return np.random.PCG64(seed if isinstance(seed, np.random.SeedSequence) else int(seed))


BitGenerator = XORWOW = MRG32k3a = Philox4x3210 = _bits


class _Source(Partial):
    """Makes uniforms as CuPy does. NumPy's generator of the same kind has the other methods."""

    _numpy: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._numpy, name):
            return super().__getattr__(name)
        method = getattr(self._numpy, name)

        def call(*args: Any, dtype: Any = None, **kwargs: Any) -> Any:
            if args and isinstance(args[-1], type | np.dtype):
                args, dtype = args[:-1], args[-1]
            if name in ("randint", "integers") and dtype is not None:
                kwargs["dtype"] = dtype
            drawn = ndarray.compute(method, *args, **kwargs)
            drawn = ndarray.copy_of(drawn) if isinstance(drawn, int | float) else drawn
            return drawn if dtype is None else drawn.astype(dtype, copy=False)

        return call

    def random(self, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
        return self._made(
            "random", size, dtype, lambda u: np.where(u == 1, u.dtype.type(0), u), out
        )

    def standard_exponential(self, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
        return self._made("standard_exponential", size, dtype, lambda u: -np.log(u), out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        unit = self.random(_size(size, low, high), dtype)
        return (low + unit * (high - low)).astype(dtype, copy=False)

    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        return (scale * self.standard_exponential(_size(size, scale), dtype)).astype(
            dtype, copy=False
        )

    def _made(
        self, name: str, size: Any, dtype: Any, finish: Callable[[Floats], Floats], out: Any = None
    ) -> Any:
        size = size if out is None else out.shape
        drawn = draw_uniforms(self._bits, f"cupy.random.{name}", size, dtype, finish)
        if out is None:
            return ndarray.copy_of(drawn)
        out[...] = drawn
        return out


class Generator(_Source):
    """What `default_rng` returns."""

    def __init__(self, seed: Any = None) -> None:
        self._bits = _bits(seed)
        self._numpy = np.random.Generator(self._bits)


class RandomState(_Source):
    """The older kind of generator. One of them serves the module's own functions."""

    def __init__(self, seed: Any = None, method: Any = None) -> None:
        self.seed(seed)

    def seed(self, seed: Any = None) -> None:
        self._bits = _bits(seed)
        self._numpy = np.random.RandomState(self._bits)

    random_sample = ranf = sample = _Source.random

    def rand(self, *size: int, dtype: Any = float) -> Any:
        return self.random(size, dtype)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        noise = self._made("gumbel", _size(size, loc, scale), dtype, lambda u: -np.log(-np.log(u)))
        return (loc + scale * noise).astype(dtype, copy=False)


def default_rng(seed: Any = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(seed)


def module_functions(state: Callable[[], RandomState]) -> Callable[[str], Any]:
    """Returns what looks up a function of the module, which draws from `state()`."""

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(state(), name)(*args, **kwargs)

    def find(name: str) -> Any:
        is_known = hasattr(RandomState, name) or hasattr(np.random.RandomState, name)
        return functools.partial(call, name) if is_known else None

    return find


def _size(size: Any, *parameters: Any) -> Any:
    shapes = (getattr(parameter, "shape", ()) for parameter in parameters)
    return np.broadcast_shapes(*shapes) if size is None else size
