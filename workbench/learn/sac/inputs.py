"""Checks what the caller hands to `workbench.SAC`, and turns it into float32 tensors."""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from workbench.core.checks import Check
from workbench.core.common_checks import INF, MISMATCH, NAN
from workbench.core.errors import InputError, InputTypeError
from workbench.core.findings import Finding
from workbench.formats.stored import in_memory
from workbench.inspecting.arrays.check import MISREAD_CODES, check_array
from workbench.inspecting.datasets import ALIASED

CHECKED = (MISMATCH.code, *MISREAD_CODES)
NAN_FIX = "Clipping passes a NaN on, so mend it at its origin, which `workbench watch` finds."
_FEWEST_CHECKED = 6  # Fewer values say too little about their bytes.
_ALIASED_STEPS = 4
_BOUNDS_SLACK = 1e-3  # of the range: room for a host's rounding
_OWN_MODULES = (__name__, "workbench.learn.sac.agent", "workbench.cuda.eager")


class InputWarning(UserWarning):
    """Warns of an input that looks wrong, but cannot be proven so."""


class FaultError(InputError):
    """Refuses an input, and carries the finding that a training run reports for it."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding.message} {self.finding.fix}".strip()


def fault(check: Check, message: str, fix: str = "", **evidence: Any) -> FaultError:
    return FaultError(check.error(message, fix, evidence=evidence))


class InputChecker:
    """Checks the arguments of one of the agent's methods, and converts them.

    Shapes and finiteness are checked at every call, and bytes only at calls 1, 2, 4, 8…
    """

    def __init__(self, device: torch.device, warned: dict[str, Finding]) -> None:
        self._device, self._warned = device, warned
        self._calls: Counter[str] = Counter()

    def rows(self, name: str, value: Any, width: int, agents: int | None = None) -> Tensor:
        """Returns [agents, width]. A single agent may leave its axis out."""
        given = _numbers(name, value)
        if not given.is_floating_point():
            raise InputTypeError(f"{name} is {_type(given)}; expected float32 or float64.")
        alone = given.shape == (width,) or (width == 1 and not given.dim())
        rows = given.reshape(1, width) if alone else given
        fits = rows.dim() == 2 and rows.shape[1] == width and len(rows) > 0
        if not fits or agents not in (None, len(rows)):
            raise _wrong_rows(name, list(given.shape), width, agents)
        self._check_bytes(name, rows)
        return self._finite(name, rows)

    def rewards(self, value: Any, agents: int | None) -> Tensor:
        given = _numbers("rewards", value)
        rewards = _per_agent("rewards", given, agents or max(1, given.numel()))
        if rewards.is_floating_point():
            self._check_bytes("rewards", rewards)
        return self._finite("rewards", rewards)

    def flags(self, name: str, value: Any, agents: int) -> Tensor:
        """Returns [agents] of 0 and 1. One flag may stand for all agents."""
        given = _numbers(name, value)
        given = _per_agent(name, given if given.dim() else given.expand(agents), agents)
        if (
            given.dtype is not torch.bool
            and (odd := ((given != 0) & (given != 1)).nonzero()).numel()
        ):
            first = int(odd[0])
            raise InputError(f"{name}[{first}] is {given[first].item()}; expected true or false.")
        return given.to(self._device, torch.float32)

    def _finite(self, name: str, given: Tensor) -> Tensor:
        tensor = given.to(self._device, torch.float32)
        if not (tensor * 0).sum():  # NaN, unless all are finite
            return tensor
        for finding in check_array(name, in_memory(_on_host(given))).findings:
            if finding.code == NAN.code:
                raise FaultError(replace(finding, fix=NAN_FIX))
            if finding.severity == "error":
                raise FaultError(finding)
        index = tensor.isfinite().logical_not().nonzero()[0].tolist()
        message = f"{name}{index} is {given[tuple(index)].item():g}, which is infinite in float32."
        raise fault(INF, message, "Scale it, or look for a simulation that has diverged.")

    def _check_bytes(self, name: str, rows: Tensor) -> None:
        """Looks for misread memory, which is mostly finite and of the right shape."""
        self._calls[name] += 1
        if self._calls[name].bit_count() > 1 or rows.numel() < _FEWEST_CHECKED:
            return
        for finding in check_array(name, in_memory(_on_host(rows))).findings:
            if finding.code in MISREAD_CODES:
                if finding.severity == "error":
                    raise FaultError(finding)
                _warn_once(self._warned, finding)


class AliasingCheck:
    """Warns if `next_states` always equals `states`, as when an array is stepped in place."""

    def __init__(self, warned: dict[str, Finding]) -> None:
        self._warned, self._jumps, self._settled = warned, 0, False
        self._last: Tensor | None = None

    def update(self, states: Tensor, next_states: Tensor, ended: Tensor) -> None:
        if self._settled:
            return
        if self._last is not None and not torch.equal(self._last, states):
            self._jumps += 1
        self._last = None if ended.any() else next_states.clone()
        if not torch.equal(states, next_states):
            self._settled, self._last = True, None
        elif self._jumps == _ALIASED_STEPS:
            self._settled, self._last = True, None
            _warn_once(self._warned, _ALIASED)


_ALIASED = ALIASED.warning(
    "next_states equals states at every step, though the states change between steps.",
    "Copy the states before stepping: the simulation may overwrite them in place.",
)


def _warn_once(warned: dict[str, Finding], finding: Finding) -> None:
    if finding.code not in warned:
        warned[finding.code] = finding
        warnings.warn(f"{finding.message} {finding.fix}", InputWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` that takes a warning from our caller to the first line outside the agent."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__") in _OWN_MODULES:
        level += 1
    return level


def read_bounds(low: Any, high: Any, size: int) -> tuple[Tensor, Tensor]:
    try:
        lows, highs = (
            torch.as_tensor(bound, dtype=torch.float64).detach().cpu().expand(size).clone()
            for bound in (low, high)
        )
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"low and high must each be one number, or {size:,} of them.") from None
    usable = (lows.float() < highs.float()) & (lows.abs() < 1e30) & (highs.abs() < 1e30)
    if not usable.all():
        first = int((~usable).nonzero()[0])
        if -1e30 < lows[first] < highs[first] < 1e30:
            raise InputError(
                f"The bounds of component {first}, {lows[first]:.15g} and {highs[first]:.15g}, are "
                "equal in float32. Let the action be the offset from their middle."
            )
        raise InputError(
            f"low must be below high, and both finite; for component {first} they are "
            f"{lows[first]:g} and {highs[first]:g}."
        )
    return lows, highs


def require_within(actions: Tensor, low: Tensor, high: Tensor) -> None:
    outside = (actions - actions.clamp(low, high)).abs() > _BOUNDS_SLACK * (high - low)
    if outside.any():
        agent, component = outside.nonzero()[0].tolist()
        raise InputError(
            f"actions[{agent}, {component}] is {actions[agent, component]:g}; expected "
            f"{low[component]:g} to {high[component]:g}. {int(outside.sum()):,} of "
            f"{outside.numel():,} are outside. Pass the actions as explore() gave them."
        )


def require_distribution(outputs: Any, shape: tuple[int, ...]) -> None:
    """Requires a pair of mean and ln σ. One tensor with two rows would silently unpack too."""
    parts = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if len(parts) == 2 and all(isinstance(x, Tensor) and x.shape == shape for x in parts):
        return
    got = [f"{list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}" for x in parts]
    message = (
        f"The policy returned {'only ' * (len(parts) == 1)}{' and '.join(got) or 'nothing'}; "
        f"expected the mean and ln σ, each of shape {list(shape)}."
    )
    fix = "Its ln σ output seems to be missing. " * (len(parts) == 1)
    fix += "End its forward with `return mean, log_std.expand_as(mean)`."
    raise fault(MISMATCH, message, fix, expected=list(shape))


def _numbers(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout is not torch.strided:
            raise InputTypeError(f"{name} must be a dense tensor of real numbers.")
        if value.is_meta or isinstance(value, FakeTensor):
            raise InputError(f"{name} is a meta or fake tensor, which has no values.")
        return value.detach()
    if isinstance(value, tuple) and value and isinstance(value[-1], dict):
        raise InputTypeError(f"{name} is a tuple, as reset() and step() return. Unpack it first.")
    try:
        array = np.asarray(value)
        # A copy, since torch takes no reversed, read-only or big-endian array.
        plain = array.astype(array.dtype.newbyteorder("="), order="C")
        if plain.dtype.kind in "biuf":
            return torch.from_numpy(plain)
        why = f"it holds {array.dtype}" if array.ndim else f"it is a {type(value).__name__}"
    except (TypeError, ValueError, RuntimeError) as error:
        why = str(error).split(". ")[0]
    raise InputTypeError(f"{name} must be an array or a tensor of real numbers, but {why}.")


def _on_host(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()


def _type(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _per_agent(name: str, given: Tensor, agents: int) -> Tensor:
    if given.shape == (agents,) or (agents == 1 and not given.dim()):
        return given.reshape(agents)
    shape = list(given.shape)
    message = f"{name} has shape {shape}; expected [{agents}], one for each agent."
    fix = ""
    if given.numel() == agents:
        fix = f"Flatten it: a column beside a row would broadcast to [{agents}, {agents}]."
    raise fault(MISMATCH, message, fix, shapes=[shape, [agents]])


def _wrong_rows(name: str, shape: list[int], width: int, agents: int | None) -> FaultError:
    message = f"{name} has shape {shape}; expected [{agents or 'agents'}, {width}]."
    transposed = len(shape) == 2 and shape[0] == width and agents in (None, shape[1])
    fix = ""
    if transposed:
        message += " This looks transposed."
        fix = (
            f"A Fortran array ({width}, {shape[1]}) already is [{shape[1]}, {width}] in memory, so "
            "pass its pointer as it is. From NumPy or torch, pass .T; a reshape would scramble it."
        )
    elif len(shape) == 3 and width in shape[1:]:
        turn = ".swapaxes(1, 2)" * (shape[2] != width)
        fix = f"Make each agent a row: {name}{turn}.reshape(-1, {width})."
    elif len(shape) == 1 and shape[0] and shape[0] % width == 0:
        fix = f"Give each agent a row: {name}.reshape(-1, {width})."
    elif len(shape) == 2 and shape[1] == width and agents:
        fix = f"Every step has the same {agents:,} agents."
        fix += " For another number, make a new SAC and call load_weights." * (name == "states")
    return fault(MISMATCH, message, fix, shapes=[shape], transpose_fits=transposed)
