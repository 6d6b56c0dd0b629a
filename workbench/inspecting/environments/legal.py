"""The actions that an environment's mask allows, and `env.mask` where it allows none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Where
from workbench.envs.masks import mask_row, masks_in
from workbench.envs.roles import head_sizes
from workbench.inspecting.environments.trace import Flags

_KEY = "action_mask"


class Legal:
    """A mask is in `info` or the observation, or comes from `action_masks()` as for MaskablePPO."""

    def __init__(self, env: Any, space: Any, copies: int | None) -> None:
        """`copies` is None for a single environment."""
        self._space, self._copies = space, copies
        try:
            self._ask = getattr(env, "get_wrapper_attr", env.__getattribute__)("action_masks")
        except AttributeError:
            self._ask = None
        self._masks: dict[Any, Flags] = {}
        """[copies, choices], for the whole action under None, or else for each of its keys."""
        self.seen = self._has_ones = False

    def read(self, obs: Any, info: Any, ended: Flags) -> None:
        if isinstance(info, list | tuple):  # Stable-Baselines3's, one for each copy
            rows = [each.get(_KEY) if isinstance(each, Mapping) else None for each in info]
            having = [row is not None for row in rows]
            info = {_KEY: rows, f"_{_KEY}": having} if any(having) else {}
        holder = next((h for h in (info, obs) if isinstance(h, Mapping) and _KEY in h), None)
        if holder is None and callable(self._ask) and not ended.all():
            holder = {_KEY: self._ask()}
        self._masks = {}
        if holder is None:
            return
        given = holder[_KEY]
        by_key = isinstance(self._space, spaces.Dict) and isinstance(given, Mapping)
        for key in [key for key in self._space if key in given] if by_key else [None]:
            space, part = (self._space[key], given[key]) if by_key else (self._space, given)
            if (mask := self._rows({**holder, _KEY: part}, space)) is not None:
                self._masks[key], self.seen = mask, True

    def _rows(self, holder: dict[str, Any], space: Any) -> Flags | None:
        """None for what is no mask of ones and zeros over this space's choices."""
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return None
        choices, given = sum(head_sizes(space)), holder[_KEY]
        try:
            if self._is_additive(given):
                return None
            if self._copies is None:
                rows = mask_row(space, given).astype(bool).reshape(1, choices)
            else:
                flat = given.reshape(self._copies, -1) if getattr(given, "ndim", 0) > 2 else given
                rows = masks_in(holder | {_KEY: flat}, space, self._copies, choices)
        except (InputError, TypeError, ValueError, LookupError):
            return None
        return rows

    def _is_additive(self, given: Any) -> bool:
        """Such a mask has 0 for allowed, so floats say nothing until one of them is positive."""
        if "float" not in str(getattr(given, "dtype", "")):
            return False
        self._has_ones |= bool((given > 0).any())
        return not self._has_ones

    def allowed(self, actions: Any) -> Any:
        """With each forbidden action replaced by an allowed one, which it alone decides."""
        if None in self._masks:
            return _allowed(actions, self._space, self._masks[None])
        changed = {k: _allowed(actions[k], self._space[k], m) for k, m in self._masks.items()}
        return actions | changed if changed else actions

    def dead_end(self, ended: Flags, step: int | None) -> Finding | None:
        """An episode's last state may allow nothing."""
        for key, mask in self._masks.items():
            sizes = head_sizes(self._space if key is None else self._space[key])
            empty = ~np.logical_or.reduceat(mask, _firsts(sizes), axis=1) & ~ended[:, None]
            if empty.any():
                copy, head = np.argwhere(empty)[0].tolist()
                when = "After reset()" if step is None else f"At step {step:,}"
                which = f" of {key}" * (key is not None) + f" in head {head}" * (len(sizes) > 1)
                return Finding(
                    "env.mask",
                    "error",
                    f"{when}, the mask of copy {copy} forbids every action{which}, though its "
                    "episode goes on.",
                    "Always allow one action, such as doing nothing, or end the episode there. "
                    "True means allowed.",
                    Where(step=step, index=(copy, head)),
                )
        return None


def _firsts(sizes: Any) -> Any:
    return np.cumsum(sizes) - sizes


def _allowed(actions: Any, space: Any, mask: Flags) -> Any:
    start, firsts = np.ravel(space.start), _firsts(head_sizes(space))
    chosen = np.reshape(actions, (len(mask), -1)) - start
    before: Any = np.cumsum(mask, 1) - mask  # allowed choices to the left of each
    counts = np.add.reduceat(mask, firsts, axis=1, dtype=np.intp)
    copies, heads = np.nonzero(~np.take_along_axis(mask, firsts + chosen, 1) & (counts > 0))
    # Among all the allowed choices of all copies, in order.
    ranks = before[copies, firsts[heads]] + chosen[copies, heads] % counts[copies, heads]
    chosen[copies, heads] = (
        np.nonzero(mask)[1][_firsts(mask.sum(1))[copies] + ranks] - firsts[heads]
    )
    return (chosen + start).astype(space.dtype).reshape(np.shape(actions))[()]
