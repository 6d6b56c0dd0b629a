"""Numba's generator, xoroshiro128+, with the same numbers as on a GPU."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.numba.builder import WORD, Builder
from workbench.auditing.subjects.hosted.numba.operations import Emit, typed
from workbench.auditing.subjects.hosted.numba.state import READ, WRITE

States = NDArray[np.uint64]
"""A pair of words in each row."""

_ROTATE_FIRST, _SHIFT, _ROTATE_SECOND = 55, 14, 36
_GOLDEN = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64
_SUBSEQUENCE_BITS = 64
_ALL = 2**64 - 1

# On the host.


def seeded_states(count: int, seed: int, first_subsequence: int) -> States:
    """Returns states that lie 2⁶⁴ steps apart.

    A step is linear in the bits of the state, so any number of steps is one table of look-ups.
    """
    word = seed + _GOLDEN & _ALL
    for shift, factor in _MIXING:
        word = (word ^ word >> shift) * factor & _ALL
    states = np.full((1, 2), word, np.uint64)
    for bit in range(64):
        if first_subsequence >> bit & 1:
            states = _advance(states, _SUBSEQUENCE_BITS + bit)
    for bit in range((count - 1).bit_length()):
        later = _advance(states[: count - len(states)], _SUBSEQUENCE_BITS + bit)
        states = np.concatenate([states, later])
    return states[:count]


def _advance(states: States, exponent: int) -> States:
    """Returns the states after 2 ** exponent steps."""
    rows = states.view(np.uint8).T + np.arange(0, 16 * 256, 256)[:, None]
    advanced: States = np.bitwise_xor.reduce(_table(exponent).take(rows, axis=0))
    return advanced


@functools.cache
def _table(exponent: int) -> States:
    """Returns what those steps make of each value of each of a state's 16 bytes."""
    bits = np.packbits(np.eye(128, dtype=bool), axis=1, bitorder="little").view(np.uint64)
    if exponent:
        images = _advance(_advance(bits, exponent - 1), exponent - 1)
    else:
        images = np.array([_step(*state) for state in bits.tolist()], np.uint64)
    table = np.zeros((16, 1, 2), np.uint64)
    for bit in range(8):
        table = np.concatenate([table, table ^ images[bit::8, None]], axis=1)
    return table.reshape(-1, 2)


def _step(first: int, second: int) -> tuple[int, int]:
    def rotated(word: int, by: int) -> int:
        return word << by | word >> 64 - by

    mixed = first ^ second
    first = rotated(first, _ROTATE_FIRST) ^ mixed ^ mixed << _SHIFT
    return first & _ALL, rotated(mixed, _ROTATE_SECOND) & _ALL


def returned(function: str, bits: int) -> float | int:
    """Returns what a function of the generator makes of these 64 bits."""
    if function.endswith("next"):
        return bits
    uniform = (bits >> 11) * 2.0**-53
    return float(np.float32(uniform)) if function.endswith("32") else uniform


# In a kernel.


def _on_state(states: Any, result: Any, emit: Emit, *others: Any) -> Any:
    """Types a function of `states[index]`. `emit` is given pointers to that state's two words."""
    fields = getattr(getattr(states, "dtype", None), "fields", {})
    if not {"s0", "s1"} <= set(fields) or states.ndim != 1:
        return None

    def on_element(builder: Builder, array: Any, index: Any, *args: Any) -> Any:
        record = builder.element(states, array, [(types.int64, index)], generator=True)
        offsets = map(states.dtype.offset, ("s0", "s1"))
        words = [cgutils.get_record_member(builder, record, offset, WORD) for offset in offsets]
        return emit(builder, words, *args)

    return typed(result(states, types.int64, *others), on_element)


def _next(builder: Builder, state: list[Any]) -> Any:
    def rotated(word: Any, by: int) -> Any:
        return builder.call_c("llvm.fshl.i64", WORD, word, word, WORD(by))

    for access in (READ, WRITE):
        builder.watch(state[0], access, generator=True)
    first, second = map(builder.load, state)
    mixed = builder.xor(first, second)
    spread = builder.xor(mixed, builder.shl(mixed, WORD(_SHIFT)))
    builder.store(builder.xor(rotated(first, _ROTATE_FIRST), spread), state[0])
    builder.store(rotated(mixed, _ROTATE_SECOND), state[1])
    return builder.add(first, second)


def _uniform(builder: Builder, bits: Any, kind: Any) -> Any:
    """53 bits make a double below 1. Rounded to float32, it can be exactly 1."""
    double = ir.DoubleType()
    uniform = builder.fmul(builder.sitofp(builder.lshr(bits, WORD(11)), double), double(2.0**-53))
    return builder.context.cast(builder, uniform, types.float64, kind)


def _draw(name: str, kind: Any) -> Any:
    """Makes a function whose numbers are counted, so that one of them can be chosen."""

    def emit(builder: Builder, state: list[Any]) -> Any:
        bits, number = _next(builder, state), builder.get("drawn")
        builder.set("drawn", builder.add(number, WORD(1)))
        is_chosen = builder.icmp_signed("==", number, builder.get("chosen"))
        with builder.if_then(is_chosen, likely=False):
            builder.set("chosen_site", builder.site("draw", name=name))
        bits = builder.select(is_chosen, builder.get("chosen_bits"), bits)
        return bits if kind == types.uint64 else _uniform(builder, bits, kind)

    return intrinsic(lambda _, states, index: _on_state(states, kind, emit))


def _normal(kind: Any) -> Any:
    """Box and Muller's method. As in Numba, its uniforms are float32 for both types.

    They cannot be chosen: the infinity at 0, once in 2⁵³ draws, is not the user's fault.
    """

    def emit(builder: Builder, state: list[Any]) -> Any:
        def c(name: str, x: Any) -> Any:
            return builder.call_c(f"llvm.{name}.{x.type.intrinsic_name}", x.type, x)

        def widened(x: Any) -> Any:
            return builder.context.cast(builder, x, types.float32, kind)

        u, v = (_uniform(builder, _next(builder, state), types.float32) for _ in range(2))
        real = builder.context.get_value_type(kind)
        radius = c("sqrt", builder.fmul(real(-2.0), widened(c("log", u))))
        return builder.fmul(radius, c("cos", builder.fmul(real(2 * math.pi), widened(v))))

    return intrinsic(lambda _, states, index: _on_state(states, kind, emit))


@intrinsic
def _seed(_: Any, states: Any, index: Any, seed: Any) -> Any:
    def emit(builder: Builder, state: list[Any], seed: Any) -> None:
        word = builder.add(seed, WORD(_GOLDEN))
        for shift, factor in _MIXING:
            word = builder.mul(builder.xor(word, builder.lshr(word, WORD(shift))), WORD(factor))
        builder.watch(state[0], WRITE, word, generator=True)
        builder.set("seeding_site", builder.site("seeding"))
        for pointer in state:
            builder.store(word, pointer)

    return _on_state(states, types.none, emit, types.uint64)


_DRAWS = {"next": types.uint64, "uniform_float32": types.float32, "uniform_float64": types.float64}
FUNCTIONS = {
    **{
        f"random.xoroshiro128p_{name}": _draw(f"xoroshiro128p_{name}", kind)
        for name, kind in _DRAWS.items()
    },
    "random.xoroshiro128p_normal_float32": _normal(types.float32),
    "random.xoroshiro128p_normal_float64": _normal(types.float64),
    "random.init_xoroshiro128p_state": _seed,
}
"""By their names in `numba.cuda`. The generator's other functions are compiled from its source."""
