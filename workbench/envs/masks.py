"""Reading `info["action_mask"]`, flat or nested, into a row for each copy: head after head."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.envs.foreign import on_host
from workbench.formats.masks import allowed_by

_NAME = "info['action_mask']"


def masks_in(info: Mapping[str, Any], space: Any, copies: int, choices: int) -> np.ndarray:
    """[copies, choices], from a vector's info. A copy that gives no mask may do anything."""
    given = info.get("action_mask")
    having = on_host(info.get("_action_mask", [given is not None] * copies))
    masks = np.ones((copies, choices), bool)
    if getattr(given, "shape", None) == masks.shape and having.all():
        return allowed_by(on_host(given), _NAME)
    for copy in np.flatnonzero(having):
        row = mask_row(space, _of_copy(given, int(copy)))
        if row.size != choices:
            raise InputError(f"{_NAME} has {row.size} entries, but {space} has {choices} choices.")
        masks[copy] = row
    return masks


def leaves(space: Any) -> list[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [leaf for part in parts for leaf in leaves(part)]
    return [space]


def mask_row(space: Any, mask: Any) -> np.ndarray:
    """One copy's mask: flat, or nested as `space.sample(mask)` takes it."""
    if isinstance(mask, Mapping):
        return np.hstack([mask_row(space[key], mask[key]) for key in space])
    if isinstance(mask, tuple | list):
        parts = space if isinstance(space, spaces.Tuple) and len(space) == len(mask) else None
        return np.hstack([mask_row(parts and parts[k], part) for k, part in enumerate(mask)])
    return allowed_by(on_host(mask), _NAME).ravel()


def _of_copy(batched: Any, copy: int) -> Any:
    if isinstance(batched, Mapping):
        return {key: _of_copy(part, copy) for key, part in batched.items()}
    if isinstance(batched, tuple):
        return tuple(_of_copy(part, copy) for part in batched)
    return batched[copy]
