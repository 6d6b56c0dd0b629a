"""The operations of TTIR that only compute, in NumPy.

A value's last axis runs over the programs. Any axis may have size 1, and leading ones may be
missing, where the value is the same all along; NumPy's broadcasting does the rest. Integers are
signed, as each operation says how it reads them, and bfloat16 is held in float32.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from workbench.auditing.subjects.hosted.triton.ir import Operation, Type, UnsupportedError

Value = NDArray[Any]

_TYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
_TYPES |= {"f16": "f2", "bf16": "f4", "f32": "f4", "f64": "f8"}


def dtype_of(element: str) -> np.dtype[Any]:
    if element not in _TYPES:
        raise UnsupportedError(f"the type {element}")
    return np.dtype(_TYPES[element])


def stored_dtype(element: str) -> np.dtype[Any]:
    return np.dtype("i2") if element == "bf16" else dtype_of(element)


def to_stored(value: Value, element: str) -> Value:
    return (value.view("i4") >> 16).astype("i2") if element == "bf16" else value


def from_stored(value: Value, element: str) -> Value:
    return (value.astype("i4") << 16).view("f4") if element == "bf16" else value


def rounded(value: Value, element: str) -> Value:
    """Converts to a type, to the nearest even number if it is a narrower float."""
    value = value.astype(dtype_of(element), copy=False)
    if element != "bf16":
        return value
    bits = value.view("i4")
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return np.asarray(np.where(np.isnan(value), np.float32("nan"), nearest.view("f4")))


def whole(value: Value, kind: Type) -> Value:
    """Returns a view with every axis of the type at its full size."""
    return np.broadcast_to(value, (*kind.shape, value.shape[-1]))


def unsigned(value: Value) -> Value:
    return value.view(f"u{value.itemsize}")


def compute(operation: Operation, operands: list[Value]) -> Any:
    """Returns the operation's result, or a list of them."""
    if plain := _ELEMENTWISE.get(operation.name):
        result, kind = plain(*operands), operation.types[-1]
        return rounded(result, "bf16") if kind[1:] == ("bf16", False) else result
    if typed := _TYPED.get(operation.name):
        return typed(operation, *operands)
    is_assembly = operation.name == "tt.elementwise_inline_asm"
    raise UnsupportedError("inline PTX" if is_assembly else f"Triton's {operation.name}")


def _on_unsigned(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: function(*map(unsigned, values)).view(values[0].dtype)


def _in_doubles(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda *values: function(*(v.astype("f8") for v in values)).astype(values[0].dtype)


def _special(name: str) -> Callable[..., Value]:
    return _in_doubles(lambda *values: getattr(scipy.special, name)(*values))


def _high_product(a: Value, b: Value) -> Value:
    if a.itemsize == 4:
        return np.multiply(a, b, dtype="u8", order="C").view("u4")[..., 1::2]
    return np.asarray((a.astype(object) * b.astype(object) >> 64).astype("u8"))


def _count_bits(value: Value) -> Value:
    octets = np.ascontiguousarray(value)[..., None].view("u1")
    return np.asarray(np.unpackbits(octets, axis=-1).sum(-1, dtype="i4"))


def _saturated(value: Value, dtype: str) -> Value:
    """A card converts a float that is too large to the nearest integer, and NaN to 0."""
    limits, value = np.iinfo(dtype), np.nan_to_num(value.astype("f8"))
    inside = value.clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    return np.where(value >= limits.max, np.array(limits.max, dtype), inside).view(f"i{dtype[1]}")


def _add(a: Value, b: Value) -> Any:
    return a ^ b if a.dtype == bool else a + b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "arith.addi": _add,
    "arith.subi": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remsi": np.fmod,
    "arith.remui": _on_unsigned(np.fmod),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "tt.mulhiui": _on_unsigned(_high_product),
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.minnumf": np.fmin,
    "arith.maxnumf": np.fmax,
    "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum,
    "arith.select": np.where,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.erf": _special("erf"),
    "math.fma": _in_doubles(lambda a, b, c: a * b + c),
    "math.rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    **{f"math.{n}": getattr(np, n) for n in ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos")},
    "math.floor": np.floor,
    "math.ceil": np.ceil,
}

_SAME_IN_NUMPY = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor"
_SAME_IN_NUMPY += (
    " ceil trunc rint fabs abs fmod hypot copysign nextafter ldexp isnan isinf signbit"
)
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{n}": getattr(np, f"arc{n}") for n in ("sin", "cos", "tan", "tan2", "sinh", "cosh")},
    **{name: _special(name) for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10")},
    **dict.fromkeys(("pow", "powi"), _in_doubles(np.power)),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _in_doubles(lambda x: np.trunc(x + np.copysign(0.5, x)))),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), _ELEMENTWISE["math.rsqrt"]),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), _ELEMENTWISE["math.fma"]),
    **dict.fromkeys(("umulhi", "umul64hi"), _ELEMENTWISE["tt.mulhiui"]),
    **dict.fromkeys(("popc", "popcll"), _count_bits),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: _count_bits(x ^ (x - 1)) * (x != 0)),
    **dict.fromkeys(("float_as_int", "float_as_uint"), lambda x: x.view("i4")),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: x.view("f4")),
    "float2int_rn": lambda x: _saturated(np.rint(x), "i4"),
    "float2int_rd": lambda x: _saturated(np.floor(x), "i4"),
    "float2int_ru": lambda x: _saturated(np.ceil(x), "i4"),
    "float2int_rz": lambda x: _saturated(x, "i4"),
    "int2float_rn": np.positive,
    "uint2float_rn": unsigned,
    "llabs": np.abs,
    "atanh": np.arctanh,
    "sinpi": _in_doubles(lambda x: np.sin(np.pi * x)),
    "cospi": _in_doubles(lambda x: np.cos(np.pi * x)),
    "saturate": lambda x: np.nan_to_num(x).clip(0, 1),
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "lgamma": _special("gammaln"),
    "tgamma": _special("gamma"),
}


def _libdevice(operation: Operation, *operands: Value) -> Value:
    """A name may start with `fast_`, and end in a letter for the type."""
    name = operation.string.removeprefix("__nv_")
    exact = name.removeprefix("fast_")
    function = _LIBDEVICE.get(exact) or _LIBDEVICE.get(re.sub("[fd]$", "", exact))
    if not function:
        raise UnsupportedError(f"libdevice's {name}")
    return rounded(function(*operands), operation.types[-1].element)


@functools.lru_cache(4096)
def _constant(literal: str, element: str) -> Value:
    literal = literal.removeprefix("dense<").removesuffix(">")
    if literal in ("true", "false"):
        return np.array([literal == "true"])
    if element.startswith("i") or literal.startswith("0x"):
        stored = stored_dtype(element)
        bits = np.array([int(literal, 0) % 256**stored.itemsize], f"u{stored.itemsize}")
        return from_stored(bits.view(stored), element)
    return rounded(np.array([float(literal)]), element)


_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}


def _compare_integers(operation: Operation, a: Value, b: Value) -> Any:
    compare = _COMPARISONS[operation.keyword[-2:]]
    return compare(unsigned(a), unsigned(b)) if operation.keyword[0] == "u" else compare(a, b)


def _compare_floats(operation: Operation, a: Value, b: Value) -> Any:
    """Triton has only the comparisons that treat NaN as NumPy does."""
    if operation.keyword not in ("oeq", "olt", "ole", "ogt", "oge", "une"):
        raise UnsupportedError(f"the comparison {operation.keyword}")
    return _COMPARISONS[operation.keyword[1:]](a, b)


def _convert(operation: Operation, value: Value) -> Value:
    return rounded(value, operation.types[-1].element)


def _narrow_float(operation: Operation, value: Value) -> Value:
    nearest = _convert(operation, value)
    if "rounding = rtz" not in operation.text:
        return nearest
    element = operation.types[-1].element
    stored = to_stored(nearest, element)
    smaller = stored.view(f"i{stored.itemsize}") - (np.abs(nearest) > np.abs(value))
    return from_stored(smaller.view(stored.dtype), element)


def _bitcast(operation: Operation, value: Value) -> Value:
    before, after = operation.types[0], operation.types[-1]
    if after.is_pointer:
        return value
    stored = to_stored(value, before.element).view(stored_dtype(after.element))
    return from_stored(stored, after.element)


def _to_integer(sign: str) -> Callable[[Operation, Value], Value]:
    return lambda op, x: _saturated(x, f"{sign}{dtype_of(op.types[-1].element).itemsize}")


def _clamp(operation: Operation, x: Value, low: Value, high: Value) -> Any:
    if "propagateNan = all" in operation.text:
        return np.minimum(np.maximum(x, low), high)
    return np.fmin(np.fmax(x, low), high)


def _make_range(operation: Operation) -> Value:
    (start,), (end,) = operation.numbers["start"], operation.numbers["end"]
    return np.arange(start, end, dtype="i4")[:, None]


def _reshape(operation: Operation, value: Value) -> Value:
    shape = operation.types[-1].shape if len(operation.types) > 1 else ()
    return whole(value, operation.types[0]).reshape(*shape, value.shape[-1])


def _expand(operation: Operation, value: Value) -> Value:
    missing = len(operation.types[0].shape) + 1 - value.ndim
    return np.expand_dims(value[(None,) * missing], operation.numbers["axis"][0])


def _alike(operation: Operation, *values: Value) -> Any:
    return np.broadcast_arrays(*(whole(value, operation.types[0]) for value in values))


def _gather(operation: Operation, source: Value, indices: Value) -> Value:
    axis, (source_type, index_type, *_) = operation.numbers["axis"][0], operation.types
    inside = whole(indices, index_type).clip(0, source_type.shape[axis] - 1)
    return np.take_along_axis(whole(source, source_type), inside, axis)


def _histogram(operation: Operation, value: Value, mask: Any = True) -> Value:
    value, bins = whole(np.where(mask, value, -1), operation.types[0]), operation.types[-1].shape[0]
    programs = value.shape[-1]
    cells = (value.astype("i8") * programs + np.arange(programs))[(value >= 0) & (value < bins)]
    return np.bincount(cells, minlength=bins * programs).reshape(bins, programs).astype("i4")


def _dot(operation: Operation, a: Value, b: Value, start: Value) -> Value:
    factors = [whole(a, operation.types[0]), whole(b, operation.types[1])]
    if operation.types[0].element == "f32" and re.search(r"= tf32\b", operation.text):
        factors = [(x.view("i4") & -0x2000).view("f4") for x in factors]  # ten bits of mantissa
    a, b = (np.moveaxis(x, -1, 0).astype("f8") for x in factors)
    return _convert(operation, np.moveaxis(a @ b, 0, -1) + start)


_TYPED: dict[str, Callable[..., Any]] = {
    "arith.constant": lambda op: _constant(op.keyword, op.types[0].element if op.types else "i1"),
    "ub.poison": lambda op: _constant("0", "i64" if op.types[0].is_pointer else op.types[0][1]),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.sitofp"), _convert),
    "arith.extsi": lambda op, x: -_convert(op, x) if x.dtype == bool else _convert(op, x),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), lambda op, x: _convert(op, unsigned(x))),
    "arith.trunci": lambda op, x: _convert(op, x & 1 if op.types[-1].element == "i1" else x),
    "arith.fptosi": _to_integer("i"),
    "arith.fptoui": _to_integer("u"),
    "tt.fp_to_fp": _narrow_float,
    **dict.fromkeys(("arith.bitcast", "tt.bitcast"), _bitcast),
    **dict.fromkeys(("tt.splat", "tt.broadcast"), lambda _, x: x),
    **dict.fromkeys(("tt.reshape", "tt.unsplat"), _reshape),
    "tt.make_range": _make_range,
    "tt.expand_dims": _expand,
    "tt.trans": lambda op, x: whole(x, op.types[0]).transpose(*op.numbers["order"], -1),
    "tt.join": lambda op, a, b: np.stack(_alike(op, a, b), -2),
    "tt.cat": lambda op, a, b: np.concatenate(_alike(op, a, b)),
    "tt.split": lambda op, x: list(np.moveaxis(whole(x, op.types[0]), -2, 0)),
    "tt.clampf": _clamp,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.dot": _dot,
    "tt.extern_elementwise": _libdevice,
}
