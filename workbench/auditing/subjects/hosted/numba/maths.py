"""Arithmetic in which a GPU differs from Numba on the CPU, or which only `numba.cuda` has."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.auditing.subjects.hosted.numba.builder import Builder
from workbench.auditing.subjects.hosted.numba.operations import Emit, typed

_IN_C = {
    1: "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor "
    "lgamma log log10 log1p log2 nearbyint rint round sin sinh sqrt tan tanh tgamma trunc",
    2: "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder",
    3: "fma",
}
"""The functions that libdevice shares with C's library, by their number of arguments."""
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: x**-0.5,
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: math.sin(math.pi * x),
    "cospi": lambda x: math.cos(math.pi * x),
    "normcdf": lambda x: math.erfc(-x / math.sqrt(2.0)) / 2,
    "saturate": lambda x: min(x, 1.0) if x > 0 else 0.0,
}


def _of_floats(count: int, emit: Emit, kind: Any = None) -> Any:
    """Makes a function of floats. Without a `kind`, it is in float32 only if all arguments are."""

    def define(*given: Any) -> Any:
        if not all(isinstance(each, types.Integer | types.Float) for each in given):
            return None
        chosen = kind or (types.float32 if set(given) == {types.float32} else types.float64)
        return typed(chosen(*[chosen] * count), emit)

    definitions = {
        1: lambda _, x: define(x),
        2: lambda _, x, y: define(x, y),
        3: lambda _, x, y, z: define(x, y, z),
    }
    return intrinsic(definitions[count])


def _c(name: str) -> Emit:
    def emit(builder: Builder, *args: Any) -> Any:
        kind = args[0].type
        return builder.call_c(name + "f" * (kind == ir.FloatType()), kind, *args)

    return emit


def _python(function: Callable[..., Any]) -> Emit:
    def emit(builder: Builder, x: Any) -> Any:
        kind = types.float32 if x.type == ir.FloatType() else types.float64
        return builder.context.compile_internal(builder, function, kind(kind), [x])

    return emit


def _of_bits(emit: Emit) -> Any:
    def define(_: Any, x: Any) -> Any:
        kind = types.unliteral(x)
        return typed(kind(kind), emit) if isinstance(kind, types.Integer) else None

    return intrinsic(define)


def _first_set(builder: Builder, x: Any) -> Any:
    place = builder.add(builder.cttz(x, cgutils.false_bit), x.type(1))
    return builder.select(cgutils.is_null(builder, x), x, place)


@intrinsic
def _select(_: Any, test: Any, a: Any, b: Any) -> Any:
    kind = types.unliteral(a)
    return typed(kind(types.boolean, kind, kind), Builder.select)


@intrinsic
def _modf(_: Any, x: Any) -> Any:
    def emit(builder: Builder, x: Any) -> Any:
        parts = [_c("fmod")(builder, x, x.type(1)), _c("trunc")(builder, x)]
        return cgutils.pack_array(builder, parts)

    kind = x if x == types.float32 else types.float64
    return typed(types.UniTuple(kind, 2)(kind), emit)


_EMITTERS = {
    **{name: (count, _c(name)) for count, names in _IN_C.items() for name in names.split()},
    **{name: (1, _python(function)) for name, function in _IN_PYTHON.items()},
    "fdivide": (2, Builder.fdiv),
}

MATH = {
    "modf": _modf,
    **{
        name: _of_floats(*_EMITTERS[name])
        for name in ("floor", "ceil", "trunc", "fmod", "remainder", "exp2", "log2", "nextafter")
    },
}
"""By their names in `math`. On a GPU, `floor`, `ceil` and `trunc` return floats."""

FUNCTIONS = {
    "fma": _of_floats(*_EMITTERS["fma"]),
    "cbrt": _of_floats(*_EMITTERS["cbrt"]),
    "popc": _of_bits(Builder.ctpop),
    "brev": _of_bits(Builder.bitreverse),
    "clz": _of_bits(lambda builder, x: builder.ctlz(x, cgutils.false_bit)),
    "ffs": _of_bits(_first_set),
    "selp": _select,
    **{
        f"libdevice.{form.format(name)}": _of_floats(count, emit, kind)
        for name, (count, emit) in _EMITTERS.items()
        for form, kind in [
            ("{}", types.float64),
            ("{}f", types.float32),
            ("fast_{}f", types.float32),
        ]
    },
}
"""By their names in `numba.cuda`. Some of libdevice's do not exist there, and are never used."""
