"""Writes the Python function that checks a launch's tensors and passes their addresses.

A small launch is nearly all Python, and loops over its arguments would double that. So the function
is written out once for each signature, as `dataclasses` writes `__init__`. The sampler's is:

    def call(probs):
        if not (type(probs) is Tensor and probs.dtype is ... and (probs_at := probs.data_ptr())):
            probs_at = require(probs)
        out = allocate()
        if (word := run(count, control, width, probs_at, 1.0, out.data_ptr())) != NO_FAULT:
            return fault(word, count), out
        return None, out
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.backend import NO_FAULT, Fault, Runner
from workbench.cuda.signature import Array, Rows

# What torch.compile's own code allocates with. It takes half the time of torch.empty_like.
_EMPTY_ON_CPU = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


class Slot(NamedTuple):
    """What a tensor must be to serve as a parameter, and the tensor if one is bound."""

    parameter: Array | Rows
    shape: torch.Size
    device: torch.device
    bound: torch.Tensor | None

    def require(self, tensor: Any) -> int:
        """Returns the tensor's address, or raises an error that says how it differs."""
        name, dtype = self.parameter.name, self.parameter.dtype
        if not isinstance(tensor, torch.Tensor):
            raise InputTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}.")
        if tensor.dtype is not dtype:
            raise InputTypeError(f"{name} is {tensor.dtype}; expected {dtype}.")
        if tensor.device != self.device:
            raise InputError(f"{name} is on {tensor.device}; expected {self.device}.")
        if tensor.shape != self.shape:
            raise InputError(f"{name} has shape {list(tensor.shape)}; expected {list(self.shape)}.")
        if not tensor.is_contiguous():
            raise InputError(f"{name} is a strided view; expected a contiguous tensor.")
        if tensor.numel() and not _has_memory(tensor):
            raise InputError(
                f"{name} is a {type(tensor).__name__} without memory of its own, as a fake, "
                "distributed or freed tensor is. A kernel needs an ordinary one."
            )
        return tensor.data_ptr()

    def allocator(self) -> Callable[[], torch.Tensor]:
        """Returns the cheapest way to make such a tensor, again and again."""
        shape, dtype = tuple(self.shape), self.parameter.dtype
        if self.device.type == "cpu" and _EMPTY_ON_CPU:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            return functools.partial(_EMPTY_ON_CPU, shape, strides, dtype)
        without_memory = torch.empty((), dtype=dtype, device=self.device).expand(shape)
        return functools.partial(torch.empty_like, without_memory)


class Plan(NamedTuple):
    """A launch. Its values are those of `Kernel.format`: a number, a Slot, or None if open."""

    run: Runner
    values: Sequence[float | Slot | None]
    control: object
    """Kept alive, since `values` has its address. Only it sees its words, so they never move."""


def write_caller(plans: Sequence[Plan], allocates: bool, declines: bool) -> Callable[..., Any]:
    """Returns a function that takes the open arguments, and runs the launches until one faults.

    It returns that fault or None, and then any outputs that it `allocates`, in one tuple. With
    `declines`, a tensor that is not plainly as declared makes it return None, with nothing run.
    """
    writer = _Writer(allocates, declines)
    calls = [
        (writer.constant(run), [writer.expression(value) for value in values])
        for run, values, _ in plans
    ]
    outputs = "".join(f" {name}," for name in writer.outputs)
    lines = writer.checks + writer.allocations
    for run, values in calls:
        lines.append(f"if (word := {run}({', '.join(values)})) != {NO_FAULT}:")
        lines.append(f"    return fault(word, {values[0]}),{outputs}")
    lines.append(f"return None,{outputs}")
    body = "".join(f"        {line}\n" for line in lines)
    source = f"def bind({', '.join(writer.constants)}):\n"
    source += f"    def call({', '.join(writer.arguments)}):\n{body}    return call"
    call = _compiled(source)(**writer.constants)
    call.plans = plans  # type: ignore[attr-defined]  # It may outlive the owners of their Controls.
    return call


class _Writer:
    """Collects the parts of the function. No name or value from outside enters its text."""

    def __init__(self, allocates: bool, declines: bool) -> None:
        self._allocates, self._declines = allocates, declines
        self._addresses: dict[int, str] = {}
        """By the id of a bound tensor, which is checked once for all launches."""
        self.constants: dict[str, Any] = {}
        self.arguments: list[str] = []
        self.outputs: list[str] = []
        self.checks: list[str] = []
        self.allocations: list[str] = []

    def constant(self, value: Any) -> str:
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def expression(self, value: float | Slot | None) -> str:
        """Returns what to pass to the runner, and notes the lines that must come before."""
        if not isinstance(value, Slot):
            return self._argument() if value is None else self.constant(value)
        if value.bound is not None:
            return self._addresses.get(id(value.bound)) or self._bound(value)
        if self._allocates and getattr(value.parameter, "writes", False):
            return self._output(value)
        return self._input(value)

    def _argument(self) -> str:
        self.arguments.append(name := f"argument{len(self.arguments)}")
        return name

    def _bound(self, slot: Slot) -> str:
        """It is checked anew whenever its memory has moved."""
        tensor, require = self.constant(slot.bound), self.constant(slot.require)
        address = self._addresses[id(slot.bound)] = self.constant(slot.require(slot.bound))
        self.checks.append(f"nonlocal {address}")
        self.checks.append(f"if {tensor}.data_ptr() != {address}: {address} = {require}({tensor})")
        return address

    def _output(self, slot: Slot) -> str:
        self.outputs.append(name := f"output{len(self.outputs)}")
        self.allocations.append(f"{name} = {self.constant(slot.allocator())}()")
        return f"{name}.data_ptr()"

    def _input(self, slot: Slot) -> str:
        name = self._argument()
        is_plain = (
            f"type({name}) is Tensor and {name}.dtype is {self.constant(slot.parameter.dtype)} "
            f"and {name}.shape == {self.constant(slot.shape)} "
            f"and {name}.device == {self.constant(slot.device)} "
            f"and {name}.is_contiguous() and ({name}_at := {name}.data_ptr())"
        )
        require = f"{name}_at = {self.constant(slot.require)}({name})"
        self.checks.append(f"if not ({is_plain}): {'return None' if self._declines else require}")
        return f"{name}_at"


@functools.lru_cache(256)
def _compiled(source: str) -> Callable[..., Callable[..., Any]]:
    namespace: dict[str, Any] = {"Tensor": torch.Tensor, "fault": Fault.of_word}
    # Named after this file, so that nothing takes its frames for the user's.
    exec(compile(source, f"{__file__}:written", "exec"), namespace)
    return namespace["bind"]  # type: ignore[no-any-return]


def _has_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor owns its values. A subclass with its own dispatch keeps them elsewhere."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return False
    end = (int(tensor.storage_offset()) + tensor.numel()) * tensor.element_size()
    return bool(tensor.data_ptr()) and tensor.untyped_storage().nbytes() >= end
