"""`workbench.Sampler`: categorical draws on the GPU or the CPU."""

import functools
import math
import struct
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, InputTypeError, RowError
from workbench.cuda.backend import Fault
from workbench.cuda.copying import Independent
from workbench.cuda.devices import choose_device
from workbench.cuda.eager import eager, mark_overwritten
from workbench.cuda.launch import Control, Launch, LaunchCache
from workbench.cuda.memory import require_memory
from workbench.cuda.signature import C_TYPES, KERNEL_FOLDER, Array, Draws, Kernel, Rows, Scalar
from workbench.formats.masks import SMALLEST_PENALTY, require_flags
from workbench.samplers.settings import MAX_ACTIONS

PURPOSE = 0

# Up to here a row's width is compiled in and weights have 32 bits; beyond, 64.
# The rounding differs, so moving this would change seeded results.
_MAX_COMPILED_WIDTH = 64
_LEAST_SEARCHED_WIDTH = 16  # For shorter rows, categorical_tiles.cuh is the faster shortcut.
_NO_ACTION = 1  # categorical::NO_ACTION
_KEPT_LAUNCHES = 64
_HOST = torch.device("cpu")
_LARGE_CALL = 2**24  # elements; smaller calls are not worth asking the system about memory


@functools.cache
def categorical_kernel(
    width: int,
    dtype: torch.dtype = torch.float32,
    logits: bool = False,
    masked: bool = False,
    tempered: bool = False,
    argmax: bool = False,
) -> Kernel:
    compiled = width if width <= _MAX_COMPILED_WIDTH else 0
    shortcut = None
    if dtype is torch.float32 and not argmax:
        if width >= _LEAST_SEARCHED_WIDTH and not (logits or masked or tempered):
            shortcut = "categorical_sums.cuh"
        elif compiled:
            shortcut = "categorical_tiles.cuh"
    return Kernel(
        KERNEL_FOLDER / "categorical.cu",
        "sample_categorical",
        (
            *([] if argmax else [Draws(1)]),
            Scalar("width", torch.int32),
            Rows("logits" if logits else "probs", dtype, compiled or "width"),
            *([Rows("mask", torch.bool, compiled or "width")] if masked else []),
            Scalar("inverse_temperature", torch.float32),
            Array("out", torch.int32, writes=True),
        ),
        defines=(
            ("REAL", C_TYPES[dtype]),
            ("WIDTH", compiled),
            ("LOGITS", int(logits)),
            ("TEMPERED", int(tempered and not logits and not argmax)),
            ("MASKED", int(masked)),
            ("ARGMAX", int(argmax)),
            ("WB_TILE_ITEMS", 256 if shortcut and compiled else 128),
        ),
        faults=True,
        shortcut=shortcut,
        work_per_item=compiled or 4 * _MAX_COMPILED_WIDTH,
        warp_per_item=not compiled,
    )


class Sampler(Independent):
    """Draws one action per row, each row from its own Philox stream.

    Results depend only on the seed, the number of earlier draws and the row's position, not on
    the device or the number of threads. Without a seed, one is taken from the system.
    """

    def __init__(self, seed: int | None = None, device: str | torch.device = "auto") -> None:
        self._backend, self.why_not_gpu = choose_device(device)
        self._requested = device
        self.device = self._backend.device
        self._control = Control(self._backend, seed, PURPOSE)
        self._launches = LaunchCache()
        self._as_before = LaunchCache()
        """If the last call had no options: by its values' name, the quick way to repeat it."""
        self._mask_on_gpu = False
        """Whether an integer mask has been judged on the GPU, whose faults say less."""
        self._last_call: tuple[str, torch.Size] = ("probs", torch.Size())

    @eager
    def sample(
        self,
        probs: Any = None,
        *,
        logits: Any = None,
        mask: Any = None,
        temperature: float = 1.0,
        argmax: bool = False,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Draws int32 actions [...] from rows of floats [..., K].

        Give `probs`, which need not sum to 1, or `logits`. `mask` is true where an action is
        allowed, and broadcasts. `temperature` divides the log-probabilities. `argmax` takes the
        first of the likeliest actions and draws nothing.

        An invalid row raises an error that names it. A GPU is not waited for, so there the row
        gets action 0, and a later call or `check()` raises the error.
        """
        if (probs is None) == (logits is None):
            raise InputTypeError("Give either probs or logits, not both or neither.")
        name, values = ("probs", probs) if logits is None else ("logits", logits)
        if late := self._control.late_fault():
            raise self._error(late, earlier=True)
        if mask is None and out is None and temperature == 1.0 and not argmax:
            as_before = self._as_before.get(name)
            if as_before and (outcome := as_before(values)):
                fault, actions = outcome
                if fault:
                    raise self._error(fault)
                return actions  # type: ignore[no-any-return]
        return self._sample_any(name, values, mask, temperature, argmax, out)

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any invalid row not yet reported."""
        if late := self._control.late_fault(wait=True):
            raise self._error(late, earlier=True)

    def state_dict(self) -> dict[str, int]:
        """The seed and the counter: all that the next draws depend on."""
        return self._control.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._control.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the device, so that "auto" chooses again where the pickle is loaded."""
        return vars(self) | {"_backend": None, "_control": self._control.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_control" in state:  # A pickle of version 0.1 holds only the seed and the counter.
            super().__setstate__(state)
            Sampler.__init__(self, 0, self._requested)
        self._control.__setstate__(state.get("_control", state))

    def _sample_any(
        self,
        name: str,
        values: Any,
        mask: Any,
        temperature: Any,
        argmax: bool,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        """The general way: with any options, and with values that may need converting."""
        if not isinstance(values, torch.Tensor):
            values = _as_tensor(name, values, self.device)
        home, shape, tempered = values.device, values.shape, temperature != 1.0
        key = (name, shape, values.dtype, mask is not None, tempered, argmax)
        launch = self._launches.get(key) or self._prepare(*key)
        if away := home != self.device:
            values = self._bring(name, values)
        if values.dtype is not torch.float32 or not values.is_contiguous():
            values = self._packed(name, values)
        inputs: list[Any] = [values] if mask is None else [values, self._full_mask(mask, shape)]
        if tempered:
            inputs.append(_inverse_temperature(temperature))
        direct = out is not None and _check_out(out, shape[:-1], home) and not away

        self._last_call = (name, shape)
        self._as_before.clear()
        if len(inputs) == 1 and not argmax:
            self._as_before[name] = launch.attempt
        actions: torch.Tensor
        if direct and out is not None:
            fault, actions = launch(*inputs, out), out
        else:
            fault, actions = launch.with_new_outputs(*inputs)
        if fault:
            raise self._error(fault)
        if direct:
            mark_overwritten([actions])
        elif out is not None:
            return out.copy_(actions)
        return actions.to(home) if away else actions

    def _prepare(
        self,
        name: str,
        shape: torch.Size,
        dtype: torch.dtype,
        masked: bool,
        tempered: bool,
        argmax: bool,
    ) -> Launch:
        if not dtype.is_floating_point:
            raise InputTypeError(f"{name} must hold floats, not {dtype}.")
        if not shape or not 1 <= shape[-1] <= MAX_ACTIONS:
            raise InputError(
                f"{name} has shape {list(shape)}; its last axis must list "
                f"from 1 to {MAX_ACTIONS:,} actions."
            )
        *leading, width = shape
        kernel = categorical_kernel(
            width, _kernel_type(dtype), name == "logits", masked, bool(tempered), bool(argmax)
        )
        fixed = {"width": width, "inverse_temperature": None if tempered else 1.0}
        launch = Launch(kernel, self._backend, leading, self._control, **fixed)
        if len(self._launches) >= _KEPT_LAUNCHES:
            self._launches.clear()
        self._launches[name, shape, dtype, masked, tempered, argmax] = launch
        return launch

    def _packed(self, name: str, values: torch.Tensor) -> torch.Tensor:
        dtype = _kernel_type(values.dtype)
        if values.layout is not torch.strided:
            raise InputTypeError(f"{name} is {values.layout}; pass {name}.to_dense().")
        if values.dtype is dtype and values.is_contiguous():
            return values
        if values.numel() >= _LARGE_CALL:
            size = values.numel() * dtype.itemsize
            require_memory(self._backend, size, f"A packed copy of {list(values.shape)}", name)
        return values.detach().to(dtype).contiguous()

    def _bring(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        # With "auto" the caller cannot know the device, so its code must work on either.
        if str(self._requested) != "auto" or tensor.is_meta:
            raise InputError(f"{name} is on {tensor.device}, but the sampler is on {self.device}.")
        return tensor.detach().to(self.device)

    def _full_mask(self, mask: Any, shape: torch.Size) -> torch.Tensor:
        allowed = mask if isinstance(mask, torch.Tensor) else _as_tensor("mask", mask, _HOST)
        if allowed.dtype is not torch.bool:
            allowed = self._as_flags(allowed)
        if allowed.device != self.device:
            is_tensor = isinstance(mask, torch.Tensor)
            allowed = self._bring("mask", allowed) if is_tensor else allowed.to(self.device)
        try:
            return allowed.expand(shape).contiguous()
        except RuntimeError:
            raise InputError(
                f"mask has shape {list(allowed.shape)}, which does not broadcast to {list(shape)}."
            ) from None

    def _as_flags(self, mask: torch.Tensor) -> torch.Tensor:
        """Refuses an additive mask, whose 0 for allowed would be read the wrong way round."""
        if mask.is_floating_point() or mask.is_complex():
            raise InputTypeError(
                f"mask is {mask.dtype}; expected bool or integers, true where an action "
                "is allowed. For ones and zeros, pass mask.bool()."
            )
        if mask.dtype is torch.uint8 or not mask.numel():
            return mask.bool()
        lowest, highest = mask.long().aminmax()
        if _on_host(mask):
            require_flags(int(lowest), int(highest), "mask")
            return mask.bool()
        # A GPU is not waited for: there such a mask allows nothing, which the kernel reports.
        self._mask_on_gpu = True
        return mask.bool() & ((lowest >= 0) & (highest < SMALLEST_PENALTY))

    def _error(self, fault: Fault, earlier: bool = False) -> RowError:
        name, shape = self._last_call
        row = f"row {fault.item}"
        if len(shape) > 2 and math.prod(shape[:-1]) == fault.items:
            row += f" (index {[int(i) for i in np.unravel_index(fault.item, shape[:-1])]})"
        (value,) = struct.unpack("f", struct.pack("I", fault.evidence))
        if fault.evidence == _NO_ACTION:
            problem = "allows no action: it is all zero probabilities, -inf logits or masked"
            if self._mask_on_gpu:
                problem += ", or the mask is one to add to the logits: then pass `mask == 0`"
        elif math.isnan(value):
            problem = "holds NaN"
        elif value == math.inf:
            problem = "holds an infinite value"
        else:
            problem = f"holds a negative probability ({value:.6g}). For logits, use logits="
        return RowError(f"{'In an earlier call' if earlier else f'In {name}'}, {row} {problem}.")


def _kernel_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type that the kernel reads. Shorter floats convert to float32 exactly."""
    return dtype if dtype is torch.float64 else torch.float32


def _on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _as_tensor(name: str, values: Any, device: torch.device) -> torch.Tensor:
    try:
        # A copy, because torch takes no negative strides, read-only memory or foreign byte order.
        array = np.array(values, order="C")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        whole = array.dtype.kind in "iu" and name != "mask"
        return torch.from_numpy(array.astype(np.float64) if whole else array).to(device)
    except (TypeError, ValueError) as error:
        raise InputTypeError(f"{name} must be a tensor or an array of numbers: {error}") from error


def _inverse_temperature(temperature: Any) -> float:
    try:
        if 1e-30 <= temperature <= 1e30:
            return 1.0 / float(temperature)
    except (TypeError, RuntimeError):
        pass
    raise InputError(
        f"temperature must be one number from 1e-30 to 1e30, not {temperature!r}. "
        "For the likeliest action, pass argmax=True."
    )


def _check_out(out: Any, shape: torch.Size, device: torch.device) -> bool:
    """Whether the kernel can write straight into `out`."""
    if not isinstance(out, torch.Tensor) or out.dtype not in (torch.int32, torch.int64):
        found = out.dtype if isinstance(out, torch.Tensor) else type(out).__name__
        raise InputTypeError(f"out must be a torch.int32 or torch.int64 tensor, not {found}.")
    if out.shape != shape:
        raise InputError(f"out has shape {list(out.shape)}; expected {list(shape)}.")
    if out.device != device:
        raise InputError(f"out is on {out.device}; expected {device}.")
    if out.is_contiguous():
        return out.dtype is torch.int32
    if any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
        raise InputError("out is an expanded view, whose elements share memory.")
    return False
