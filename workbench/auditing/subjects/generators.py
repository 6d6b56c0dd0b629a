"""Counts the uniforms and exponentials of torch, NumPy and `random`, and replaces a chosen one.

Each generator runs as usual, and one element of its result is then overwritten.
"""

import ctypes
import functools
import gc
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workbench.auditing.subjects.numbers import (
    MARGIN,
    WORDS,
    Chosen,
    RandomNumbers,
    Replaced,
)
from workbench.cuda.eager import without_compiling
from workbench.samplers.loading import calling_line


class _Law(NamedTuple):
    """What a generator returns: `shift` + `scale` × a uniform from [0, 1), or × an exponential."""

    shift: Any = 0.0
    scale: Any = 1.0
    is_exponential: bool = False


# Each of these takes a generator's own arguments.


def _unit(*_: Any, **__: Any) -> _Law:
    return _Law()


def _between(low: Any = 0.0, high: Any = 1.0, *_: Any, **named: Any) -> _Law:
    low, high = named.get("from", named.get("a", low)), named.get("to", named.get("b", high))
    return _Law(low, np.subtract(high, low))


def _unit_exponential(*_: Any, **__: Any) -> _Law:
    return _Law(is_exponential=True)


def _with_scale(scale: Any = 1.0, *_: Any, **__: Any) -> _Law:
    return _Law(0.0, scale, True)


def _with_rate(lambd: float = 1.0, **_: Any) -> _Law:
    return _with_scale(1 / float(lambd))


_Reader = Callable[..., _Law]
_NUMPY: dict[str, _Reader] = {
    "random": _unit,
    "uniform": _between,
    "exponential": _with_scale,
    "standard_exponential": _unit_exponential,
}
_METHODS: dict[type, dict[str, _Reader]] = {
    np.random.Generator: _NUMPY,
    np.random.RandomState: _NUMPY | {"rand": _unit, "random_sample": _unit},
    random.Random: {"random": _unit, "uniform": _between, "expovariate": _with_rate},
}
_TORCH: dict[Any, tuple[str, _Reader]] = {
    torch.rand: ("torch.rand", _unit),
    torch.rand_like: ("torch.rand_like", _unit),
    torch.Tensor.uniform_: ("uniform_", _between),
    torch.Tensor.exponential_: ("exponential_", _with_rate),
}


class Generators(TorchFunctionMode):
    """Makes the generators report to `numbers`. With `for_card`, tensors pose as a GPU's."""

    def __init__(self, numbers: RandomNumbers, for_card: bool) -> None:
        super().__init__()
        self.numbers, self._for_card = numbers, for_card
        self._thread: int | None = None
        """The thread whose numbers count. None between calls, and inside a generator."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Wraps the methods of NumPy's and Python's generators, wherever those were made."""
        with ExitStack() as undo:
            # Compiled code shows no generator, and would be compiled again for this mode.
            undo.enter_context(without_compiling())
            bound = list(_bound_methods())
            for kind, readers in _METHODS.items():
                for name, read in readers.items():
                    owner = next(base for base in kind.__mro__ if name in vars(base))
                    real = vars(owner)[name]
                    undo.callback(_set_method, owner, name, real)
                    _set_method(owner, name, self._wrap(real, f"{kind.__name__}.{name}", read))
            for namespace, name, method in bound:
                undo.callback(namespace.__setitem__, name, method)
                namespace[name] = getattr(method.__self__, method.__name__)
            yield

    @contextmanager
    def choosing(self, chosen: Chosen | None) -> Iterator[None]:
        """Counts the numbers of one call, from 0."""
        numbers, self._thread = self.numbers, threading.get_ident()
        numbers.counting, numbers.drawn, numbers.chosen, numbers.replaced = True, 0, chosen, None
        try:
            with self:
                yield
        finally:
            numbers.counting, numbers.chosen, self._thread = False, None, None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or func not in _TORCH or not result.is_floating_point():
            return result
        if chosen := self.numbers.take(result.numel()):
            name, read = _TORCH[func]
            law, on_card = read(*args[1:], **(kwargs or {})), self._for_card or result.is_cuda
            bits = _bits(torch.finfo(result.dtype).eps)
            # A GPU's exponentials stop at 2⁻²⁴. The CPU's go on, and round to 0 in float16.
            unit = _unit_value(law, chosen.word, bits, 2**-24 if on_card else MARGIN)
            value = torch.tensor(law.shift + law.scale * unit, dtype=result.dtype)
            top = torch.tensor(law.shift + law.scale, dtype=result.dtype)
            if not law.is_exponential and value == top:  # torch never returns the upper end.
                value = value.nextafter(value.new_tensor(law.shift))
            result.detach()[np.unravel_index(chosen.number, result.shape)] = value
            self._note(name, value.item(), bits)
        return result

    def _wrap(self, real: Callable[..., Any], name: str, read: _Reader) -> Callable[..., Any]:
        @functools.wraps(real)
        def method(generator: Any, *args: Any, **kwargs: Any) -> Any:
            if (thread := self._thread) != threading.get_ident():
                return real(generator, *args, **kwargs)
            self._thread = None  # One method may call another.
            try:
                result = real(generator, *args, **kwargs)
            finally:
                self._thread = thread
            chosen = self.numbers.take(np.size(result))
            if not chosen:
                return result
            shown = _public_name(generator, name)
            return self._replace(result, chosen, shown, read(*args, **kwargs))

        return method

    def _replace(self, result: Any, chosen: Chosen, name: str, law: _Law) -> Any:
        values = np.asarray(result)
        shift, scale = (np.broadcast_to(x, values.shape).flat[chosen.number] for x in law[:2])
        bits = _bits(float(np.finfo(values.dtype).eps))
        # NumPy makes a float32 exponential from 23 bits, so it is 0 once in 8 million.
        unit = _unit_value(law, chosen.word, bits, 0 if bits < 32 else MARGIN)
        values.flat[chosen.number] = shift + scale * unit
        self._note(name, float(values.flat[chosen.number]), bits)
        return result if isinstance(result, np.ndarray) else type(result)(values)

    def _note(self, name: str, value: float, bits: int) -> None:
        self.numbers.replaced = Replaced(name, value, calling_line(), max(bits, 32))


def _bits(epsilon: float) -> int:
    return 1 - round(math.log2(epsilon))


def _unit_value(law: _Law, word: int, bits: int, least_exponential: float) -> float:
    """Turns the word into a uniform of that many bits, or into an exponential of mean 1."""
    if law.is_exponential:
        return max(-math.log1p(-(word >> 8) / 2**24), least_exponential)
    return float(min(math.floor(word / WORDS * 2**bits) / 2**bits, 1 - MARGIN))


def _public_name(generator: Any, name: str) -> str:
    """Names a method of a global generator as the function that it is known as."""
    for module, shown in ((np.random, "np.random"), (random, "random")):
        if generator is module.random.__self__:
            return f"{shown}.{name.partition('.')[2]}"
    return name


def _bound_methods() -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yields the generators' methods that modules hold already bound, as `np.random.rand` is."""
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is type(sys) else {}
        for name, value in list(namespace.items()):
            if type(value) in (MethodType, BuiltinMethodType) and any(
                issubclass(type(value.__self__), kind) and value.__name__ in readers
                for kind, readers in _METHODS.items()
            ):
                yield namespace, name, value


def _set_method(owner: type, name: str, method: Any) -> None:
    """Does what `setattr` refuses for a class that is written in C.

    Only the class reaches every generator: the user's may be held anywhere, or made in the call.
    """
    (namespace,) = gc.get_referents(vars(owner))
    namespace[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
