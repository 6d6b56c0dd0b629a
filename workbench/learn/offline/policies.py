"""Calling a user's policy, however it is written, for each action's probability."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # Its subpackages load at their first use.
import torch
from torch import nn

from workbench.core.errors import InputError, InputTypeError
from workbench.formats.stored import Array
from workbench.learn.checkpoint import load_policy
from workbench.samplers.loading import describe_with_line, load_function

MORE_ACTIONS = "If the logs never take the last actions, save `action_count` with them."
_BLOCK_VALUES = 1 << 21


class Logits:
    """Marks a network whose outputs are logits, so that masks apply before the softmax."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network


class Policy:
    """Wraps a function from a batch of observations to probabilities, or else to actions.

    Each observation is given to it in `shape`, since files and environments may differ in that.
    """

    def __init__(
        self, policy: Any, action_count: int, shape: tuple[int, ...] | None = None
    ) -> None:
        if isinstance(policy, str | os.PathLike):
            name = os.fspath(policy)
            is_code = name.endswith(".py") or (":" in name and not Path(name).exists())
            policy = load_function(name) if is_code else Logits(load_policy(name))
        self._gives_logits = isinstance(policy, Logits)
        self._function: Callable[[Any], Any] = policy.network if self._gives_logits else policy
        if not callable(self._function):
            raise InputTypeError(f"The policy must be a function, not a {type(policy).__name__}.")
        self.action_count, self._shape = action_count, shape
        self.draws = False
        """Set once it has returned different actions for the same observations."""
        weights = self._function.parameters() if isinstance(self._function, nn.Module) else ()
        self._weight = next(iter(weights), None)
        self._takes_tensors: bool | None = None

    def __call__(self, observations: Array, masks: Array | None = None) -> Array:
        """Returns probabilities [rows, actions], which are 0 for illegal actions."""
        if self._shape is not None:
            observations = observations.reshape(-1, *self._shape)
        size = max(1, _BLOCK_VALUES // max(observations[:1].size, self.action_count, 256))
        blocks = [slice(start, start + size) for start in range(0, len(observations), size)]
        parts = [self._block(observations[b], None if masks is None else masks[b]) for b in blocks]
        return np.concatenate([np.empty((0, self.action_count)), *parts])

    def _block(self, observations: Array, masks: Array | None) -> Array:
        output, shape = self._output(observations), (len(observations), self.action_count)
        if output.shape in (shape[:1], (shape[0], 1)) and output.shape != shape:
            self.draws |= not np.array_equal(output, self._output(observations), equal_nan=True)
            if not (valid := np.isin(output, np.arange(shape[1]))).all():
                raise InputError(
                    f"The policy chose action {output[~valid][0]:g}; "
                    f"the actions are 0 to {shape[1] - 1}."
                )
            rows = (output.reshape(-1, 1) == np.arange(shape[1])).astype(np.float64)
        elif output.shape != shape:
            hint = f" {MORE_ACTIONS}" if output.shape[:-1] == shape[:1] else ""
            raise InputError(
                f"For observations {list(observations.shape)} the policy returned "
                f"{list(output.shape)}; expected probabilities {list(shape)}, "
                f"or actions [{shape[0]}].{hint}"
            )
        elif self._gives_logits:
            rows = softmax(output, masks)
        else:
            rows = _distributions(output)
        rows = rows if masks is None else rows * masks
        totals = rows.sum(1, keepdims=True)
        if masks is not None and (stuck := (totals[:, 0] == 0) & masks.any(1)).any():
            legal = np.flatnonzero(masks[stuck.argmax()])[:20].tolist()
            raise InputError(f"The policy chose only illegal actions where {legal} were legal.")
        return np.asarray(rows / np.where(totals == 0, 1, totals))

    @torch.no_grad()
    def _output(self, observations: Array) -> Array:
        errors = []
        for tensors in (True, False) if self._takes_tensors is None else (self._takes_tensors,):
            try:
                output = self._function(
                    self._tensor(observations) if tensors else observations.copy()
                )
            except Exception as error:
                errors.append(error)
            else:
                self._takes_tensors = tensors
                break
        else:
            raise InputError(
                f"For a batch of observations {list(observations.shape)}, the policy raised "
                f"{describe_with_line(errors[0])}."
            ) from errors[0]
        output = output[0] if isinstance(output, tuple) else output  # As SB3's predict returns.
        output = getattr(output, "probs", output)
        try:
            return np.asarray(output.double().cpu() if torch.is_tensor(output) else output, float)
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"The policy returned a {type(output).__name__}.") from error

    def _tensor(self, observations: Array) -> torch.Tensor:
        tensor = torch.tensor(observations)
        if self._weight is None:
            return tensor.float() if tensor.is_floating_point() else tensor
        dtype = self._weight.dtype if tensor.is_floating_point() else None
        return tensor.to(self._weight.device, dtype)


def softmax(logits: Array, masks: Array | None) -> Array:
    logits = logits if masks is None else np.where(masks, logits, -1e300)
    with np.errstate(invalid="ignore"):  # A trainer reports weights that have diverged.
        return np.asarray(scipy.special.softmax(logits, 1))


def _distributions(rows: Array) -> Array:
    valid = (rows >= 0).all(1) & (np.abs(rows.sum(1) - 1) < 0.02)
    if not valid.all():
        shown = ", ".join(f"{value:.3g}" for value in rows[valid.argmin()][:8])
        fix = "Apply softmax to logits, or argmax to Q-values."
        if np.isnan(rows[valid.argmin()]).any():
            fix = "`workbench watch` finds the origin of a NaN."
        raise InputError(
            f"The policy returned [{shown}], which are not probabilities that sum to 1. {fix}"
        )
    return rows
