"""An observation's arrays, and how they compare with the declared space."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.findings import Finding, Severity, Where
from workbench.formats.stored import Array
from workbench.inspecting.rollouts.arrays import as_array

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class MalformedError(Exception):
    """What the environment returned cannot be read as its API and spaces describe it."""

    def __init__(self, message: str) -> None:
        fix = "Make what reset() and step() return agree with Gymnasium's API and the spaces."
        self.finding = Finding("env.space", "error", message, fix)


def fields(value: Any, space: Any, name: str = "obs") -> Iterator[tuple[str, Any, Any]]:
    """Name, value and space of each array. Without a space, the value's own form is followed."""
    if isinstance(space, spaces.Dict) or (space is None and isinstance(value, Mapping)):
        if not hasattr(value, "keys") or (space is not None and set(value.keys()) != set(space)):
            has = (
                f"has the keys {list(value.keys())}"
                if hasattr(value, "keys")
                else "is no dictionary"
            )
            raise MalformedError(f"{name} {has}, but its space has the keys {list(space or ())}.")
        for key in space or value:
            yield from fields(value[key], space and space[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise MalformedError(f"{name} is not a tuple of {len(space)}, as its space is.")
        for number, part in enumerate(space):
            yield from fields(value[number], part, f"{name}[{number}]")
    elif space is None or isinstance(space, _ARRAY_SPACES):
        yield name, value, space


def numbers(name: str, value: Any) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise MalformedError(f"{name} is a {type(value).__name__}, not an array of numbers.")
    return array


def space_problem(
    name: str, value: Any, array: Array, space: Any, leading: tuple[int, ...]
) -> Finding | None:
    if space is None:
        return None

    def problem(words: str, fix: str, index: Any = None, severity: Severity = "error") -> Finding:
        return Finding(
            "env.space", severity, f"{name} {words}.", fix, Where(index=index), {"field": name}
        )

    if array.shape != (expected := leading + space.shape):
        fix = "Return that shape, or declare the one that is returned."
        return problem(f"has shape {list(array.shape)}, but its space says {list(expected)}", fix)
    is_box = isinstance(space, spaces.Box)
    if is_box and hasattr(value, "dtype"):
        fits = np.can_cast(array.dtype, space.dtype)
    else:
        fits = array.dtype.kind != "f" or space.dtype.kind == "f"
    if not fits:
        fix = f"Convert it to {space.dtype}, or declare the space with dtype={array.dtype}."
        return problem(f"is {array.dtype}, but its space says {space.dtype}", fix)
    if is_box:
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low = space.start
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    # An infinity has a finding of its own; a last digit out of bounds is rounding.
    outside = ((array < low) | (array > high)) & np.isfinite(array)
    if (
        outside.any()
        and (outside := outside & ~np.isclose(array, np.clip(array, low, high), 1e-6, 0)).any()
    ):
        index = tuple(np.argwhere(outside)[0].tolist())
        ends = [np.broadcast_to(bound, array.shape)[index] for bound in (low, high)]
        bounds = f"outside its space's {ends[0]:g} to {ends[1]:g}"
        words = f"is {array[index]:.6g} at {list(index)}, {bounds}"
        return problem(words, "Clip the observation, or widen the bounds.", index)
    return None
