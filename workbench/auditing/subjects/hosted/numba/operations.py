"""What `numba.cuda` gives a kernel, for the CPU: indices, arrays, atomics, barriers and warps.

Each is an intrinsic: given the types of its arguments, it returns its signature and a function
that writes its code with our `Builder`. The signatures are those of Numba's CUDA target.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.npydecl import parse_dtype
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from workbench.auditing.subjects.hosted.numba.builder import WORD, Builder
from workbench.auditing.subjects.hosted.numba.state import (
    AT_BARRIER,
    ATOMIC,
    BALLOT,
    IN_WARP,
    MATCH,
    PRESENT,
    SHARED,
    WARP,
)
from workbench.cuda.machine import SHARED_BYTES

Emit = Callable[..., Any]
"""Takes the builder and the values of the arguments, and returns the result."""

_INT = ir.IntType(32)
_DIM3 = types.NamedUniTuple(types.int32, 3, collections.namedtuple("Dim3", "x y z"))
_UNSIGNED = (types.uint32, types.uint64)
_INTEGERS = (types.int32, types.int64, *_UNSIGNED)
_NUMBERS = (*_INTEGERS, types.float32, types.float64)
_UNSET = 0xFF  # NaN or −1. The usual mark is nearly 0 as a float, which would hide a missing reset.


def typed(signature: Any, emit: Emit) -> tuple[Any, Any]:
    """Returns what an intrinsic must."""
    return signature, lambda _context, builder, _signature, args: emit(builder, *args)


def _fixed(signature: Any, emit: Emit) -> Any:
    """Makes an intrinsic that has one signature, of up to two arguments, as a vote has."""
    definitions = [
        lambda _: typed(signature, emit),
        lambda _, predicate: typed(signature, emit),
        lambda _, mask, predicate: typed(signature, emit),
    ]
    return intrinsic(definitions[len(signature.args)])


# Indices.


def _sizes(builder: Builder, name: str) -> list[Any]:
    return [builder.trunc(builder.get(name, axis), _INT) for axis in range(3)]


def _place(builder: Builder, number: str, within: str) -> list[Any]:
    flat, (x, y, _) = builder.trunc(builder.get(number), _INT), _sizes(builder, within)
    row = builder.udiv(flat, x)
    return [builder.urem(flat, x), builder.urem(row, y), builder.udiv(row, y)]


def _lane(builder: Builder) -> Any:
    return builder.and_(builder.get("thread"), WORD(WARP - 1))


_INDICES: dict[str, Callable[[Builder], list[Any]]] = {
    "threadIdx": lambda builder: _place(builder, "thread", "block"),
    "blockIdx": lambda builder: _place(builder, "block_number", "grid"),
    "blockDim": lambda builder: _sizes(builder, "block"),
    "gridDim": lambda builder: _sizes(builder, "grid"),
}


def _dim3(name: str) -> Any:
    return _fixed(_DIM3(), lambda builder: cgutils.pack_array(builder, _INDICES[name](builder)))


def _over_grid(blocks: str, threads: str | None) -> Any:
    """Makes `grid` or `gridsize`: blocks × blockDim + threads, for each axis."""

    def define(_: Any, ndim: Any) -> Any:
        count = getattr(ndim, "literal_value", None)
        if count not in (1, 2, 3):
            raise TypingError("The number of dimensions must be a constant: 1, 2 or 3.")

        def emit(builder: Builder, _: Any) -> Any:
            def words(name: str) -> list[Any]:
                return [builder.zext(value, WORD) for value in _INDICES[name](builder)[:count]]

            axes = list(map(builder.mul, words(blocks), words("blockDim")))
            axes = list(map(builder.add, axes, words(threads))) if threads else axes
            return axes[0] if count == 1 else cgutils.pack_array(builder, axes)

        result = types.int64 if count == 1 else types.UniTuple(types.int64, count)
        return typed(result(ndim), emit)

    return intrinsic(prefer_literal=True)(define)


# Arrays.


def _array(place: Callable[[Builder, list[int], int], tuple[Any, list[Any]]]) -> Any:
    """`place` is given the shape and an element's size, and returns the memory and its shape."""

    def define(_: Any, shape: Any, dtype: Any) -> Any:
        parts = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
        if not all(isinstance(part, types.IntegerLiteral) for part in parts):
            raise TypingError("The shape of a local or shared array must be a constant.")
        if parse_dtype(dtype) is None:
            return None
        kind = types.Array(parse_dtype(dtype), len(parts), "C")

        def emit(builder: Builder, *_: Any) -> Any:
            context, sizes = builder.context, [part.literal_value for part in parts]
            size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
            memory, lengths = place(builder, sizes, size)
            strides = [WORD(size * math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
            array = context.make_array(kind)(context, builder)
            data = builder.bitcast(memory, array.data.type)
            populate_array(array, data, lengths, strides, WORD(size), meminfo=None)
            return array._getvalue()

        return typed(kind(shape, dtype), emit)

    return intrinsic(prefer_literal=True)(define)


def _local(builder: Builder, shape: list[int], size: int) -> tuple[Any, list[Any]]:
    words = -(-math.prod(shape) * size // 8)
    builder.program.local_bytes += 8 * words
    memory = cgutils.alloca_once(builder, WORD, words)
    with builder.goto_entry_block():
        cgutils.memset(builder, memory, WORD(8 * words), _UNSET)
    return memory, [WORD(length) for length in shape]


def _shared(builder: Builder, shape: list[int], size: int) -> tuple[Any, list[Any]]:
    if shape == [0]:
        offset, lengths = SHARED_BYTES, [builder.udiv(builder.get("dynamic_bytes"), WORD(size))]
    else:
        offset, lengths = builder.program.shared_bytes, [WORD(length) for length in shape]
        builder.program.shared_bytes += -(-math.prod(shape) * size // 8) * 8
    return builder.inttoptr(WORD(SHARED.ctypes.data + offset), cgutils.voidptr_t), lengths


@intrinsic
def _constant(_: Any, ndarray: Any) -> Any:
    return typed(ndarray(ndarray), lambda _, array: array)


# Atomics. Threads take turns, so each is a plain load and store.

_UPDATES: dict[str, tuple[tuple[Any, ...], Callable[..., Any]]] = {
    "add": (_NUMBERS, lambda old, value: old + value),
    "sub": (_NUMBERS, lambda old, value: old - value),
    "max": (_NUMBERS, lambda old, value: value if old < value else old),
    "min": (_NUMBERS, lambda old, value: value if old > value else old),
    "nanmax": (_NUMBERS, lambda old, value: value if old < value or old != old else old),
    "nanmin": (_NUMBERS, lambda old, value: value if old > value or old != old else old),
    "and_": (_INTEGERS, lambda old, value: old & value),
    "or_": (_INTEGERS, lambda old, value: old | value),
    "xor": (_INTEGERS, lambda old, value: old ^ value),
    "inc": (_UNSIGNED, lambda old, value: 0 if old >= value else old + 1),
    "dec": (_UNSIGNED, lambda old, value: value if old == 0 or old > value else old - 1),
    "exch": (_INTEGERS, lambda old, value: value),
    "cas": (_INTEGERS, lambda old, expected, value: value if old == expected else old),
}


def _atomic(name: str, array: Any, index: Any) -> Any:
    """Without an `index`, it works on the first element."""
    allowed, update = _UPDATES[name]
    kinds = list(index) if isinstance(index, types.BaseTuple) else [types.int64]
    if getattr(array, "dtype", None) not in allowed or array.ndim != len(kinds):
        return None
    given = [] if index is None else [index if isinstance(index, types.BaseTuple) else types.int64]
    operands = [array.dtype] * (update.__code__.co_argcount - 1)

    def emit(builder: Builder, target: Any, *values: Any) -> Any:
        key, values = (values[0], values[1:]) if given else (WORD(0), values)
        keys = cgutils.unpack_tuple(builder, key) if isinstance(index, types.BaseTuple) else [key]
        pointer = builder.element(array, target, [*zip(kinds, keys, strict=True)], access=ATOMIC)
        if name in ("cas", "exch"):  # Locks are made of these.
            builder.fence()
        builder.watch(pointer, ATOMIC)
        old, signature = builder.load(pointer), array.dtype(array.dtype, *operands)
        new = builder.context.compile_internal(builder, update, signature, [old, *values])
        builder.store(new, pointer)
        with builder.if_then(builder.icmp_unsigned("==", *map(builder.to_word, (old, new)))):
            builder.set("polled", 1)
        return old

    return typed(array.dtype(array, *given, *operands), emit)


def _update(name: str) -> Any:
    if name == "cas":
        return intrinsic(lambda _, ary, idx, old, val: _atomic(name, ary, idx))
    return intrinsic(lambda _, ary, idx, val: _atomic(name, ary, idx))


# Barriers and warps.


def _barrier(builder: Builder, vote: Any = None) -> tuple[Any, Any]:
    """Returns how many threads voted yes, and how many came."""
    value = WORD(0) if vote is None else builder.zext(cgutils.is_true(builder, vote), WORD)
    return builder.wait(AT_BARRIER, builder.site("barrier"), value=value)


def _block_vote(outcome: Emit) -> Any:
    def emit(builder: Builder, vote: Any) -> Any:
        return builder.trunc(builder.zext(outcome(builder, *_barrier(builder, vote)), WORD), _INT)

    return _fixed(types.int32(types.int32), emit)


def _exchange(builder: Builder, mask: Any, value: Any, source: Any) -> tuple[Any, Any]:
    """Waits for the lanes of the mask. Returns what `source` asks for, and the lanes that came."""
    mask, site = builder.zext(mask, WORD), builder.site("warp-barrier")
    own = builder.and_(builder.lshr(mask, _lane(builder)), WORD(1))
    with builder.if_then(cgutils.is_null(builder, own), likely=False):
        builder.set("index", mask)
        builder.fail("not-in-mask")
    return builder.wait(IN_WARP, site, mask=mask, value=builder.to_word(value), source=source)


def _syncwarp(builder: Builder, mask: Any) -> None:
    _exchange(builder, mask, WORD(0), WORD(PRESENT))


def _active_mask(builder: Builder) -> Any:
    """The empty mask stands for whichever lanes come to this place."""
    lanes, _ = builder.wait(IN_WARP, builder.site("warp"), mask=WORD(0), source=WORD(PRESENT))
    return builder.trunc(lanes, _INT)


def _warp_vote(result: Any, outcome: Emit) -> Any:
    def emit(builder: Builder, mask: Any, vote: Any) -> Any:
        return outcome(builder, *_exchange(builder, mask, vote, WORD(BALLOT)))

    return _fixed(result(types.uint32, types.boolean), emit)


def _as_shuffled(value: Any) -> Any:
    value = types.unliteral(value)
    if not isinstance(value, types.Integer | types.Float | types.Boolean):
        raise TypingError(f"A warp cannot exchange {value}.")
    return value if value in _NUMBERS else types.int32


def _shuffle(value: Any, source_of: Emit) -> Any:
    """`source_of` is given the lane and the operand. A lane outside the warp means one's own."""

    def emit(builder: Builder, mask: Any, value: Any, operand: Any) -> Any:
        lane = _lane(builder)
        source = source_of(builder, lane, builder.and_(operand, WORD(WARP - 1)))
        source = builder.select(builder.icmp_unsigned("<", source, WORD(WARP)), source, lane)
        return builder.from_word(_exchange(builder, mask, value, source)[0], value.type)

    kind = _as_shuffled(value)
    return typed(kind(types.uint32, kind, types.int64), emit)


@intrinsic
def _match_any(_: Any, mask: Any, value: Any) -> Any:
    def emit(builder: Builder, *args: Any) -> Any:
        return builder.trunc(_exchange(builder, args[0], args[1], WORD(MATCH))[0], _INT)

    return typed(types.int32(types.uint32, _as_shuffled(value)), emit)


@intrinsic
def _match_all(_: Any, mask: Any, value: Any) -> Any:
    result = types.Tuple((types.int32, types.boolean))

    def emit(builder: Builder, mask: Any, value: Any) -> Any:
        same = _equal(builder, *_exchange(builder, mask, value, WORD(MATCH)))
        parts = [builder.select(same, mask, _INT(0)), same]
        return builder.context.make_tuple(builder, result, parts)

    return typed(result(types.uint32, _as_shuffled(value)), emit)


def _equal(builder: Builder, a: Any, b: Any) -> Any:
    return builder.icmp_unsigned("==", a, b)


def _any(builder: Builder, votes: Any, _: Any) -> Any:
    return cgutils.is_true(builder, votes)


def _unanimous(builder: Builder, votes: Any, present: Any) -> Any:
    return builder.or_(cgutils.is_null(builder, votes), _equal(builder, votes, present))


def _syncthreads(builder: Builder) -> None:
    _barrier(builder)


def _lanes_below(builder: Builder) -> Any:
    return builder.trunc(builder.sub(builder.shl(WORD(1), _lane(builder)), WORD(1)), _INT)


VALUES = {
    **{name: _dim3(name) for name in _INDICES},
    "laneid": _fixed(types.int32(), lambda builder: builder.trunc(_lane(builder), _INT)),
    "warpsize": _fixed(types.int32(), lambda _: _INT(WARP)),
}
"""For each value in `numba.cuda`, a function without arguments that returns it."""

FUNCTIONS = {
    "grid": _over_grid("blockIdx", "threadIdx"),
    "gridsize": _over_grid("gridDim", None),
    "local.array": _array(_local),
    "shared.array": _array(_shared),
    "const.array_like": _constant,
    **{f"atomic.{name}": _update(name) for name in _UPDATES},
    "atomic.compare_and_swap": intrinsic(lambda _, ary, old, val: _atomic("cas", ary, None)),
    **dict.fromkeys(
        ("threadfence", "threadfence_block", "threadfence_system"),
        _fixed(types.none(), Builder.fence),
    ),
    "nanosleep": _fixed(types.none(types.uint32), lambda builder, _: builder.set("polled", 1)),
    "syncthreads": _fixed(types.none(), _syncthreads),
    "syncthreads_count": _block_vote(lambda _, votes, came: votes),
    "syncthreads_and": _block_vote(_equal),
    "syncthreads_or": _block_vote(_any),
    "syncwarp": intrinsic(lambda _, mask=2**WARP - 1: typed(types.none(types.uint32), _syncwarp)),
    "activemask": _fixed(types.uint32(), _active_mask),
    "lanemask_lt": _fixed(types.uint32(), _lanes_below),
    "all_sync": _warp_vote(types.boolean, _equal),
    "any_sync": _warp_vote(types.boolean, _any),
    "eq_sync": _warp_vote(types.boolean, _unanimous),
    "ballot_sync": _warp_vote(types.int32, lambda builder, votes, _: builder.trunc(votes, _INT)),
    "shfl_sync": intrinsic(lambda _, mask, value, src_lane: _shuffle(value, lambda _, own, n: n)),
    "shfl_up_sync": intrinsic(lambda _, mask, value, delta: _shuffle(value, Builder.sub)),
    "shfl_down_sync": intrinsic(lambda _, mask, value, delta: _shuffle(value, Builder.add)),
    "shfl_xor_sync": intrinsic(lambda _, mask, value, lane_mask: _shuffle(value, Builder.xor)),
    "match_any_sync": _match_any,
    "match_all_sync": _match_all,
}
"""The stand-in for each function, by its name in `numba.cuda`."""
