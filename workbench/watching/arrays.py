"""Looking at NumPy arrays, tensors and numbers alike, without importing either library."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.watching.origins import MAX_INDICES, Kind

# Below this size, Python adds an array's numbers up sooner than NumPy starts to.
_TINY = 48
_MAX_ITEMS = 256


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def is_numpy(value: Any) -> bool:
    """Whether it is one of NumPy's plain arrays or numbers."""
    return type(value).__module__ == "numpy"


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, getattr(numpy, "ndarray", ())) or is_tensor(value)


def on_gpu(value: Any) -> bool:
    """Whether it is a tensor that cannot be read without waiting for its device."""
    return is_tensor(value) and (value.is_cuda or value.is_mps or value.is_xpu)


def kind_of(number: float) -> Kind | None:
    return None if math.isfinite(number) else "nan" if math.isnan(number) else "inf"


def plainly_finite(observation: Any, reward: Any) -> bool:
    """The quickest test, for the usual small NumPy step. No means: look properly."""
    try:
        if observation.size > _TINY:  # a TypeError for a tensor, whose `size` is a method
            return False
        rewards = reward if isinstance(reward, (float, int)) else sum(reward.ravel().tolist())
        flat = observation if observation.ndim == 1 else observation.ravel()
        return math.isfinite(sum(flat.tolist(), rewards))
    except (AttributeError, TypeError):
        return False


def plainly_whole(action: Any) -> bool:
    return type(action) is int or getattr(getattr(action, "dtype", None), "kind", "") == "i"


def nonfinite(value: Any, depth: int = 3) -> Kind | None:
    """The worst that a number, an array or a container of them holds. Waits for a GPU."""
    if isinstance(value, float):
        return kind_of(value)
    dtype = getattr(value, "dtype", None)
    if (letter := getattr(dtype, "kind", None)) in ("i", "u", "b"):
        return None
    if letter == "f":
        if value.size <= _TINY and math.isfinite(sum(value.ravel().tolist())):
            return None
        numpy = sys.modules["numpy"]
        return None if numpy.isfinite(value).all() else "nan" if numpy.isnan(value).any() else "inf"
    if is_tensor(value):
        if not value.is_floating_point() or math.isfinite(value.detach().sum()):
            return None
        return "nan" if value.isnan().any() else "inf" if value.isinf().any() else None
    kinds = {nonfinite(item, depth - 1) for _, item in members(value)} if depth else set()
    return "nan" if "nan" in kinds else "inf" if "inf" in kinds else None


def members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(_MAX_ITEMS))
        yield from zip(names, value, strict=False)
    elif isinstance(value, Mapping):
        yield from (item for item, _ in zip(value.items(), range(_MAX_ITEMS), strict=False))


def leaves(value: Any, name: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The arrays and numbers in a container, each with its path."""
    flat = isinstance(value, tuple | list) and all(isinstance(x, int | float) for x in value)
    if is_array(value) or isinstance(value, float) or hasattr(value, "__float__") or flat:
        yield name, value
    elif depth:
        for key, item in members(value):
            yield from leaves(item, f"{name}[{key!r}]", depth - 1)


def as_numpy(value: Any) -> Any:
    import numpy as np

    if is_tensor(value):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def offending(value: Any, kind: Kind | None = None) -> dict[str, Any]:
    """Which elements are not finite; with `kind` "nan", which are NaN."""
    import numpy as np

    array = as_numpy(value)
    bad = np.isnan(array) if kind == "nan" else ~np.isfinite(array)
    first = np.flatnonzero(bad)[:MAX_INDICES]
    return {
        "shape": list(array.shape),
        "count": int(bad.sum()),
        "indices": [[int(i) for i in np.unravel_index(at, array.shape)] for at in first],
    }


def shape_text(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def with_origin(operand: dict[str, Any]) -> str:
    """Words for an operand, as in `values [64, 1] (from train.py:12)`."""
    words = f"{operand.get('name') or ''} {shape_text(operand['shape'])}".strip()
    if operand.get("file"):
        words += f" (from {operand.get('cell') or Path(operand['file']).name}:{operand['line']})"
    return words


def share_memory(one: Any, other: Any) -> bool:
    """Whether two arrays, or two tensors, start at the same place or are views of one array."""
    if type(one) is not type(other) or not getattr(one, "ndim", 0):
        return False
    if is_numpy(one):
        return one is other or (one.base is not None and one.base is other.base)
    return type(one).__name__ == "Tensor" and one.data_ptr() == other.data_ptr()


def snapshot(value: Any, depth: int = 3) -> Any:
    """A copy of the arrays and tensors in a value, which their owner may yet overwrite."""
    if is_numpy(value):
        return value.copy() if getattr(value, "ndim", 0) else value
    if is_tensor(value):
        return value.detach().clone()
    if depth and type(value) in (tuple, list):
        return type(value)(snapshot(item, depth - 1) for item in value)
    if depth and isinstance(value, Mapping):
        return {key: snapshot(item, depth - 1) for key, item in value.items()}
    return value
