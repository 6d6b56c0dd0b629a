"""Action masks of other people's environments: every way to give one, and what follows from it.

A mask is read into booleans [num_envs, choices], with the choices of one head after another.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from workbench.core.arrays import as_array
from workbench.core.errors import InputError
from workbench.envs.roles import head_sizes, nest, parts_of
from workbench.formats.masks import allowed_by

Flags = NDArray[np.bool_]
MASK_KEY = "action_mask"


class MaskReader:
    """Finds the mask in what one environment, single or vector, returns.

    It looks in `info`, then in the observation, and then asks `action_masks()` as MaskablePPO does.
    A mask is flat, or nested as `action_space.sample(mask)` takes it. A part or an environment that
    has none may do anything.
    """

    def __init__(self, env: Any, space: Any, leading: tuple[int, ...], strict: bool) -> None:
        """`leading` is (num_envs,) for a vector, and empty for a single environment.

        If `strict`, an unreadable mask in `info` raises. The other places may hold something else
        under that name, so what is unreadable there is passed over.
        """
        self._space, self._leading, self._strict = space, leading, strict
        self._is_discrete = bool(head_sizes(space))
        self._method = _mask_method(env)
        inner = getattr(getattr(env, "unwrapped", env), "envs", None) if leading else None
        inner = inner if isinstance(inner, list) and (len(inner),) == leading else []
        self._inner_methods = [_mask_method(each) for each in inner]
        self._floats_are_flags = self._has_read_flags = False
        self.found = False
        """Whether any mask has been read."""
        self.problem = ""
        """Why the last mask that was passed over could not be read."""

    def read(self, obs: Any, info: Any, in_last_state: Flags) -> Flags | None:
        """Returns the mask that goes with `obs`, if there is one."""
        if not self._is_discrete:
            return None
        if isinstance(info, list | tuple):  # Stable-Baselines3 has one for each environment.
            masks = [each.get(MASK_KEY) if isinstance(each, Mapping) else None for each in info]
            info = {MASK_KEY: masks} if any(mask is not None for mask in masks) else {}
        if isinstance(info, Mapping) and MASK_KEY in info:
            return self._read_from(info, f"info[{MASK_KEY!r}]", self._strict)
        if isinstance(obs, Mapping) and MASK_KEY in obs:
            return self._read_from(obs, f"obs[{MASK_KEY!r}]")
        if self._method and not in_last_state.all():
            return self._read_from({MASK_KEY: self._method()}, "action_masks()")
        if any(self._inner_methods):
            methods = zip(self._inner_methods, in_last_state, strict=True)
            masks = [method() if method and not last else None for method, last in methods]
            return self._read_from({MASK_KEY: masks}, "action_masks()")
        return None

    def _read_from(
        self, holder: Mapping[str, Any], name: str, strict: bool = False
    ) -> Flags | None:
        self._name, self._has_read_flags, self._zeros_forbid = name, False, strict
        try:
            rows = self._entry(self._space, holder, MASK_KEY, self._leading)
        except InputError as error:
            if strict:
                raise
            self.problem = str(error)
            return None
        self.found |= self._has_read_flags
        return np.atleast_2d(rows) if self._has_read_flags else None

    def _entry(
        self, space: Any, holder: Mapping[Any, Any], key: Any, leading: tuple[int, ...]
    ) -> Flags:
        """Reads `holder[key]`. Gymnasium's vectors mark in `_key` which environments gave it."""
        rows = self._rows(space, holder.get(key), leading)
        if leading and f"_{key}" in holder:
            rows[~as_array(holder[f"_{key}"]).astype(bool)] = True
        return rows

    def _rows(self, space: Any, mask: Any, leading: tuple[int, ...]) -> Flags:
        choices, parts = sum(head_sizes(space)), parts_of(space) or {}
        if mask is None or not choices:
            return np.ones((*leading, choices), bool)
        is_batched_parts = isinstance(mask, tuple) and not isinstance(space, spaces.Discrete)
        if leading and _is_sequence(mask) and not is_batched_parts:
            rows = np.array([self._rows(space, each, ()) for each in mask])
        elif isinstance(mask, Mapping) and any(key in mask for key in parts):
            rows = np.hstack([self._entry(part, mask, key, leading) for key, part in parts.items()])
        elif isinstance(space, spaces.Tuple) and _is_sequence(mask) and len(mask) == len(space):
            rows = np.hstack([self._rows(*pair, leading) for pair in zip(space, mask, strict=True)])
        else:
            rows = self._flags(mask, leading)
        if rows.shape[:-1] != leading:
            raise InputError(f"{self._name} needs a row for each of {leading[0]:,} environments.")
        if rows.shape[-1] != choices:
            raise InputError(
                f"{self._name} has {rows.shape[-1]} entries, but {space} has {choices} choices."
            )
        return rows

    def _flags(self, mask: Any, leading: tuple[int, ...]) -> Flags:
        """Reads an array, or the arrays of several heads."""
        if _is_sequence(mask) and not all(map(np.isscalar, mask)):
            return np.hstack([self._flags(head, leading) for head in mask])
        array = as_array(mask)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self._name} holds a {type(mask).__name__}, not ones and zeros.")
        if array.shape[: len(leading)] != leading:
            raise InputError(f"{self._name} needs a row for each of {leading[0]:,} environments.")
        flags = allowed_by(array, self._name).reshape(*leading, -1)
        if array.dtype.kind == "f" and not self._zeros_forbid:
            # A mask to add to the logits has 0 for allowed, so zeros alone may mean either. Where
            # such a mask would be refused, they can only mean that nothing is allowed.
            self._floats_are_flags |= bool(flags.any())
            if not self._floats_are_flags:
                return ~flags
        self._has_read_flags = True
        return flags


def _mask_method(env: Any) -> Callable[[], Any] | None:
    try:
        method = getattr(env, "get_wrapper_attr", env.__getattribute__)("action_masks")
    except AttributeError:
        return None
    return method if callable(method) else None


def _is_sequence(mask: Any) -> bool:
    return isinstance(mask, list | tuple) or (
        isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim > 0
    )


def merged_masks(which: Flags, fresh: Flags | None, kept: Flags | None) -> Flags | None:
    """The masks after a reset of some environments. One that has none may do anything."""
    if fresh is None and kept is None:
        return None
    return np.where(which[:, None], *(True if masks is None else masks for masks in (fresh, kept)))


def empty_heads(space: Any, masks: Flags) -> Flags:
    """Marks, as [num_envs, heads], the heads in which nothing is allowed."""
    return ~np.logical_or.reduceat(masks, _starts(head_sizes(space)), axis=1)


def allowed_actions(space: Any, actions: Any, masks: Flags) -> Any:
    """Replaces each forbidden action by an allowed one, without drawing a random number."""
    sizes = head_sizes(space)
    if not sizes:
        return actions
    if parts := parts_of(space):
        ends = np.cumsum([sum(head_sizes(part)) for part in parts.values()])
        shares = zip(parts.items(), np.split(masks, ends[:-1], axis=1), strict=True)
        return nest(space, [allowed_actions(part, actions[key], m) for (key, part), m in shares])
    lowest, starts = np.ravel(getattr(space, "start", 0)), _starts(sizes)
    chosen = np.reshape(actions, (len(masks), -1)) - lowest
    before: Any = np.cumsum(masks, 1) - masks  # allowed choices to the left of each
    counts = np.add.reduceat(masks, starts, axis=1, dtype=np.intp)
    envs, heads = np.nonzero(~np.take_along_axis(masks, starts + chosen, 1) & (counts > 0))
    ranks = before[envs, starts[heads]] + chosen[envs, heads] % counts[envs, heads]
    every_allowed = np.nonzero(masks)[1]  # of all environments, in order
    chosen[envs, heads] = every_allowed[_starts(masks.sum(1))[envs] + ranks] - starts[heads]
    return (chosen + lowest).astype(space.dtype).reshape(np.shape(actions))[()]


def _starts(sizes: Any) -> Any:
    return np.cumsum(sizes) - sizes
