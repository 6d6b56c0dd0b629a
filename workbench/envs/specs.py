"""Other libraries' descriptions of observations and actions, as Gymnasium's spaces."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.arrays import as_array


def as_gymnasium(space: Any) -> Any:
    """Converts a space of the older Gym. Anything else is returned as it is."""
    if not type(space).__module__.startswith("gym."):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict({key: as_gymnasium(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(as_gymnasium, space.spaces))
    return space


def space_of_spec(spec: Any, batch_axes: int, is_action: bool = False) -> Any:
    """One environment's share of a TorchRL spec, or None if that describes no tensor of one size.

    A one-hot action is chosen by its number, which `for_spec` turns back.
    """
    shape = tuple(spec.shape[batch_axes:])
    if _is(spec, "NonTensor") or spec.dtype is None or -1 in shape:
        return None
    dtype: Any = as_array(torch.zeros(0, dtype=spec.dtype)).dtype
    if _is(spec, "OneHot", "Binary") and not is_action:
        return spaces.Box(0, 1, shape, dtype)
    if _is(spec, "Binary"):
        return spaces.MultiBinary(shape)
    if _is(spec, "OneHot", "Categorical"):
        sizes = _choices(spec)[(0,) * batch_axes]
        if not is_action:
            return spaces.Box(np.zeros_like(sizes), np.array(sizes - 1), shape, dtype)
        return spaces.Discrete(sizes.item()) if sizes.size == 1 else spaces.MultiDiscrete(sizes)
    if _is(spec, "Bounded"):
        bounds = (as_array(bound.expand(spec.shape)) for bound in (spec.space.low, spec.space.high))
        low, high = (bound.reshape(-1, *shape) for bound in bounds)
        return spaces.Box(np.array(low.min(0)), np.array(high.max(0)), shape, dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else None
    least, most = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return spaces.Box(least, most, shape, dtype)


def for_spec(action: Any, spec: Any) -> torch.Tensor:
    """A sample of `space_of_spec`, for all environments, as the tensor that the spec describes."""
    tensor = torch.as_tensor(action, device=spec.device)
    if _is(spec, "OneHot"):
        sizes = list(spec.nvec) if _is(spec, "MultiOneHot") else [spec.shape[-1]]
        heads = zip(tensor.reshape(-1, len(sizes)).long().T, sizes, strict=True)
        tensor = torch.cat([torch.nn.functional.one_hot(*head) for head in heads], -1)
    return tensor.reshape(spec.shape).to(spec.dtype)


def _choices(spec: Any) -> Any:
    """How many values each discrete component has, with the batch's axes."""
    if _is(spec, "MultiOneHot"):
        return np.broadcast_to(spec.nvec, (*spec.shape[:-1], len(spec.nvec)))
    if _is(spec, "OneHot"):
        return np.full(spec.shape[:-1], spec.shape[-1])
    sizes = as_array(spec.nvec) if _is(spec, "MultiCategorical") else spec.space.n
    return np.broadcast_to(sizes, spec.shape)


def _is(spec: Any, *names: str) -> bool:
    return any(parent.__name__ in names for parent in type(spec).__mro__)
