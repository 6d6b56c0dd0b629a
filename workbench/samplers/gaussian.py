"""`workbench.GaussianSampler`: continuous actions and their log-probabilities."""

import functools
import math
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, InputTypeError, RowError
from workbench.cuda.backend import Fault
from workbench.cuda.copying import Independent
from workbench.cuda.devices import choose_device
from workbench.cuda.eager import eager
from workbench.cuda.launch import Control, Launch, LaunchCache
from workbench.cuda.signature import KERNEL_FOLDER, Array, Draws, Kernel, Scalar

PURPOSE = 2
SQUASHES = (None, "tanh", "softsign")


@functools.cache
def gaussian_kernel(squash: str | None, drifts: bool) -> Kernel:
    written = [*(["drift"] if drifts else []), "actions", "log_probs"]
    return Kernel(
        KERNEL_FOLDER / "gaussian.cu",
        "sample_gaussian",
        (
            Draws(2),
            *(Array(name, torch.float32) for name in ("mean", "log_std")),
            *(Scalar(name, torch.float32) for name in ("low", "high", "keep", "log_root_dt")),
            *(Array(name, torch.float32, writes=True) for name in written),
        ),
        defines=(("SQUASH", SQUASHES.index(squash)), ("DRIFTS", int(drifts))),
        faults=True,
        work_per_item=16,
    )


class _Default(float):
    """A bound that the caller did not give."""


_LOW, _HIGH = _Default(-1), _Default(1)


class GaussianSampler(Independent):
    """Draws u = mean + noise, optionally squashed into [low, high] by "tanh" or "softsign".

    The noise is exp(log_std) ξ. With `theta` it is an Ornstein–Uhlenbeck process instead:
    x ← x − theta dt x + exp(log_std) √dt ξ, from 0, and again from 0 when the shape changes.
    """

    def __init__(
        self,
        seed: int | None = None,
        device: str | torch.device = "auto",
        *,
        squash: str | None = None,
        low: float = _LOW,
        high: float = _HIGH,
        theta: float | None = None,
        dt: float = 1.0,
    ) -> None:
        if squash not in SQUASHES:
            raise InputError(f"squash must be None, 'tanh' or 'softsign', not {squash!r}.")
        if squash is None and not (low is _LOW and high is _HIGH):
            raise InputError(
                "low and high bound only a squashed action. Pass squash='tanh' or 'softsign', or "
                "leave them out."
            )
        low, high = _read_bounds(low, high)
        if theta is None and dt != 1:
            raise InputError("dt is the time step of Ornstein–Uhlenbeck noise. Pass theta too.")
        if theta is not None and not (1e-9 <= dt <= 1e9 and 0 <= theta * dt <= 1):
            raise InputError(f"theta × dt must be from 0 to 1, with dt > 0; not {theta} × {dt}.")
        self._backend, self.why_not_gpu = choose_device(device)
        self.device = self._backend.device
        self._control = Control(self._backend, seed, PURPOSE)
        keep, log_root_dt = (0.0, 0.0) if theta is None else (1 - theta * dt, math.log(dt) / 2)
        self._constants = {"low": low, "high": high, "keep": keep, "log_root_dt": log_root_dt}
        self._squash, self._drifts = squash, theta is not None
        self._shape = torch.Size()
        """Of the latest call."""
        self._drift: torch.Tensor | None = None
        self._launches = LaunchCache()

    @eager
    def sample(
        self, mean: torch.Tensor, log_std: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns float32 actions [..., D], and their log-densities [...] summed over D.

        `log_std` broadcasts. The density includes the squash and the scaling to [low, high]; with
        Ornstein–Uhlenbeck noise it is given the previous noise. No gradient flows through either.
        """
        for name, value in (("mean", mean), ("log_std", log_std)):
            if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                raise InputTypeError(f"{name} must be a tensor of floats.")
        if late := self._control.late_fault():
            raise self._error(late)
        try:
            log_std = log_std.expand(mean.shape)
        except RuntimeError:
            shapes = f"{list(log_std.shape)}, which does not broadcast to {list(mean.shape)}"
            raise InputError(f"log_std has shape {shapes}.") from None
        launch = self._launches.get(mean.shape) or self._bind(mean.shape)
        inputs = [x.detach().float().contiguous() for x in (mean, log_std)]
        fault, actions, log_probs = launch.with_new_outputs(*inputs)
        if fault:
            raise self._error(fault)
        return actions, log_probs.sum(-1)

    def reset(self) -> None:
        """Sets Ornstein–Uhlenbeck noise back to 0."""
        if self._drift is not None:
            self._drift.zero_()

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any invalid input not yet reported."""
        if late := self._control.late_fault(wait=True):
            raise self._error(late)

    def state_dict(self) -> dict[str, Any]:
        """The seed, the counter and any Ornstein–Uhlenbeck noise, all as plain numbers."""
        noise = {} if self._drift is None else {"noise": self._drift.tolist()}
        return self._control.state_dict() | noise

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "noise" in state and not self._drifts:
            raise InputError("The saved state has Ornstein–Uhlenbeck noise. Pass theta here too.")
        self._control.load_state_dict(state)
        if "noise" in state:
            noise = torch.as_tensor(state["noise"], dtype=torch.float32, device=self.device)
            self._drift_for(noise.shape).copy_(noise)
        else:
            self.reset()

    def _drift_for(self, shape: torch.Size) -> torch.Tensor:
        if self._drift is None or self._drift.shape != shape:
            self._launches.clear()
            with torch.inference_mode(False):
                self._drift = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return self._drift

    def _bind(self, shape: torch.Size) -> Launch:
        kernel = gaussian_kernel(self._squash, self._drifts)
        drift = self._drift_for(shape) if self._drifts else None
        launch = Launch(kernel, self._backend, shape, self._control, drift=drift, **self._constants)
        self._shape, self._launches = shape, LaunchCache({shape: launch})
        return launch

    def _error(self, fault: Fault) -> RowError:
        shape = self._shape
        place = np.unravel_index(fault.item, shape if shape.numel() == fault.items else fault.items)
        name, limit = ("mean", "1e30") if fault.evidence == 1 else ("log_std", "60")
        return RowError(f"{name}{[int(i) for i in place]} is NaN, or beyond ±{limit}.")


def _read_bounds(low: Any, high: Any) -> tuple[float, float]:
    try:
        low, high = float(low), float(high)
    except (TypeError, ValueError, RuntimeError):
        raise InputTypeError("low and high must each be one number, for all components.") from None
    if not (-1e30 <= low < high <= 1e30 and np.float32(low) < np.float32(high)):
        raise InputError(
            f"low must be below high in float32, and both finite; they are {low} and {high}."
        )
    return low, high
