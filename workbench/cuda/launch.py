"""Launching a kernel: every tensor is checked against the signature, then passed by pointer."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.backend import NO_FAULT, Backend
from workbench.cuda.seeds import Seed, require_seed, sent_to_worker, this_process
from workbench.cuda.signature import ITEMS, Array, Kernel, Parameter, Rows, Scalar

MAX_ITEMS = 2**31 - 1
_WORD = 2**64
_TENSOR = torch.Tensor
# What torch.compile's own code allocates with. It takes half the time of torch.empty_like.
_EMPTY_ON_CPU = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_Slot = tuple[int, torch.dtype | None, torch.Size | None]
"""An argument's place among a launch's values, and for a tensor its dtype and shape."""


class Fault(NamedTuple):
    """The first item that a kernel refused, what it said of it, and that launch's item count."""

    item: int
    evidence: int
    items: int


Outcome = tuple[Fault | None, list[torch.Tensor]]
"""A launch's first fault, if it is known at once, and the arrays that were made for it."""


def _fault(word: int, items: int) -> Fault:
    return Fault(word >> 32, word & 0xFFFFFFFF, items)


def require_count(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputTypeError(f"{name} must be a whole number, not {value!r}.") from None
    if not 1 <= number <= MAX_ITEMS:
        raise InputError(f"{name} must be from 1 to {MAX_ITEMS:,}, not {number:,}.")
    return number


def brought(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_meta:
        raise InputError(f"{name} is on meta, so it has no values.")
    return tensor.to(device)


class Control:
    """A seed, a launch counter and a fault flag in device memory: `wb::Control`.

    Owners with different purposes draw independent numbers from one seed. Without a seed, one is
    taken from the system.
    """

    def __init__(self, backend: Backend, seed: int | None, purpose: int) -> None:
        self._backend = backend
        with torch.inference_mode(False):
            mailbox = backend.new_mailbox()
            address = 0 if mailbox is None else mailbox.data_ptr()
            self.words = torch.tensor([0, 0, purpose, NO_FAULT, address], device=backend.device)
        self._mailbox = None if mailbox is None else mailbox.numpy()
        self.seed = Seed(self.words, seed)

    def state_dict(self) -> dict[str, int]:
        seed, counter = self.words[:2].tolist()
        state = {"seed": seed % _WORD, "counter": counter % _WORD}
        return state | {"unseeded": True} if self.seed.unseeded else state

    def load_state_dict(self, state: dict[str, int]) -> None:
        if not {"seed", "counter"} <= state.keys():
            raise InputError(f"A saved state has 'seed' and 'counter', not {list(state)}.")
        unsigned = [require_seed(state["seed"]), state["counter"]]
        self.words[:2] = torch.tensor(unsigned, dtype=torch.uint64, device="cpu").view(torch.int64)
        self.seed.unseeded = bool(state.get("unseeded"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made anew, because `words` holds the address of this one's mailbox."""
        return Control, (self._backend, 0, int(self.words[2])), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.state_dict(), "process": this_process()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
        if self.seed.unseeded and sent_to_worker(state["process"]):
            self.seed.use(None)

    def late_fault(self, wait: bool = False) -> Fault | None:
        """A fault that a GPU launch has reported since it returned. Reading it clears it."""
        if self._mailbox is None or not (wait or self._mailbox[0] != NO_FAULT):
            return None
        self._backend.synchronize()
        word, items = self._mailbox.tolist()
        self._mailbox[0] = NO_FAULT
        return None if word == NO_FAULT else _fault(word, items)


class Launch:
    """A kernel bound to a launch shape and to the arguments that stay the same.

    Call it with the other arguments, in their declared order. It returns the first fault of
    this launch, if that is known at once; on a GPU, ask the Control later.

    A bound tensor's memory may move between calls, as in `share_memory_()`, and is then followed.
    """

    def __init__(
        self,
        kernel: Kernel,
        backend: Backend,
        shape: Sequence[int],
        control: Control | None = None,
        /,
        **fixed: Any,
    ) -> None:
        self._count = math.prod(shape)
        if self._count > MAX_ITEMS:
            raise InputError(f"{self._count:,} items in one launch; the limit is {MAX_ITEMS:,}.")
        if kernel.needs_control and control is None:
            raise TypeError(f"{kernel.function} needs a Control")
        self._kernel, self._device = kernel, backend.device
        self._control = control  # Nobody else sees its words, so their address never changes.
        self._values: list[Any] = [self._count, control.words.data_ptr() if control else 0]
        self._open: list[_Slot] = []
        self._inputs: list[_Slot] = []
        self._outputs: list[tuple[int, Callable[[], torch.Tensor]]] = []
        self._bound: list[tuple[int, torch.Size | None]] = []
        self._tensors: list[torch.Tensor] = []
        for slot, parameter in enumerate(kernel.parameters, start=2):
            is_scalar = isinstance(parameter, Scalar)
            expected = None if isinstance(parameter, Scalar) else _shape(parameter, shape, fixed)
            value = fixed.get(parameter.name)
            if value is None:
                self._open.append((slot, None if is_scalar else parameter.dtype, expected))
                if expected is not None and getattr(parameter, "writes", False):
                    self._outputs.append((slot, _allocator(expected, parameter.dtype, self._device)))
                else:
                    self._inputs.append(self._open[-1])
            elif not is_scalar:
                self._bound.append((slot, expected))
                self._tensors.append(value)
            self._values.append(value)
        self._take_addresses()
        self._run = backend.runner(kernel, self._count)

    def __call__(self, *arguments: Any) -> Fault | None:
        word = self._run(*self._checked(arguments, self._open))
        return None if word == NO_FAULT else _fault(word, self._count)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Launch holds addresses, so it cannot be copied. Keep it in a LaunchCache."
        )

    @staticmethod
    def in_turn(launches: Sequence["Launch"]) -> None:
        """Runs launches whose arguments are all bound to the same tensors, checked once."""
        if launches[0]._has_moved():
            for launch in launches:
                launch._take_addresses()
        for launch in launches:
            launch._run(*launch._values)

    def with_new_outputs(self, *inputs: Any) -> Outcome:
        """Makes the arrays that the kernel writes from its signature, so they need no check."""
        return self._run_into_new(self._checked(inputs, self._inputs))

    def attempt(self, tensor: Any) -> Outcome | None:
        """Is `with_new_outputs` for a launch whose only open input is one tensor.

        Unless that is plainly as declared, it does nothing and returns None. So an owner can try
        this first, and spend time on converting or refusing its argument only if it must.
        """
        ((slot, dtype, shape),) = self._inputs
        if not (address := _plain_address(tensor, dtype, shape, self._device)):
            return None
        if self._tensors and self._has_moved():
            self._take_addresses()
        values = self._values.copy()
        values[slot] = address
        return self._run_into_new(values)

    def _run_into_new(self, values: list[Any]) -> Outcome:
        outputs = []
        for slot, allocate in self._outputs:
            outputs.append(output := allocate())
            values[slot] = output.data_ptr()
        word = self._run(*values)
        return None if word == NO_FAULT else _fault(word, self._count), outputs

    def _has_moved(self) -> bool:
        return list(map(_TENSOR.data_ptr, self._tensors)) != self._addresses

    def _take_addresses(self) -> None:
        for tensor, (slot, shape) in zip(self._tensors, self._bound, strict=True):
            self._require(self._kernel.parameters[slot - 2], tensor, shape)
            self._values[slot] = tensor.data_ptr()
        self._addresses = [self._values[slot] for slot, _ in self._bound]

    def _checked(self, arguments: tuple[Any, ...], slots: list[_Slot]) -> list[Any]:
        if self._tensors and self._has_moved():
            self._take_addresses()
        if len(arguments) != len(slots):  # zip's own check costs as much as a tensor's.
            raise TypeError(f"{self._kernel.function} takes {len(slots)} more arguments.")
        values = self._values.copy()
        for argument, (slot, dtype, shape) in zip(arguments, slots):  # noqa: B905
            if dtype is None:
                values[slot] = argument
            elif address := _plain_address(argument, dtype, shape, self._device):
                values[slot] = address
            else:
                self._require(self._kernel.parameters[slot - 2], argument, shape)
                values[slot] = argument.data_ptr()
        return values

    def _require(self, parameter: Parameter, tensor: Any, shape: torch.Size | None) -> None:
        name = parameter.name
        if not isinstance(tensor, torch.Tensor):
            raise InputTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}.")
        if tensor.dtype is not parameter.dtype:
            raise InputTypeError(f"{name} is {tensor.dtype}; expected {parameter.dtype}.")
        if tensor.device != self._device:
            raise InputError(f"{name} is on {tensor.device}; expected {self._device}.")
        if tensor.shape != shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}; expected {list(shape or ())}."
            )
        if not tensor.is_contiguous():
            raise InputError(f"{name} is a strided view; expected a contiguous tensor.")
        if tensor.numel() and not _has_memory(tensor):
            raise InputError(
                f"{name} is a {type(tensor).__name__} without memory of its own, as a fake, "
                "distributed or freed tensor is. A kernel needs an ordinary one."
            )


class LaunchCache(dict[Any, Any]):
    """Launches that are kept for reuse. A copy of it is empty, so its owner binds its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LaunchCache, ()


def _plain_address(
    tensor: Any, dtype: torch.dtype | None, shape: torch.Size | None, device: torch.device
) -> int:
    """Returns the address of an ordinary, contiguous tensor that is as declared, or else 0."""
    if (
        type(tensor) is _TENSOR
        and tensor.dtype is dtype
        and tensor.shape == shape
        and tensor.device == device
        and tensor.is_contiguous()
    ):
        return tensor.data_ptr()
    return 0


def _allocator(
    shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Returns the cheapest way to make such a contiguous tensor, again and again."""
    if device.type == "cpu" and _EMPTY_ON_CPU:
        strides = [math.prod(max(1, n) for n in shape[axis + 1 :]) for axis in range(len(shape))]
        return functools.partial(_EMPTY_ON_CPU, tuple(shape), tuple(strides), dtype)
    pattern = torch.empty((), dtype=dtype, device=device).expand(shape)  # It takes no memory.
    return functools.partial(torch.empty_like, pattern)


def _has_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor owns its values. A subclass with its own dispatch keeps them elsewhere."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return False
    end = (int(tensor.storage_offset()) + tensor.numel()) * tensor.element_size()
    return bool(tensor.data_ptr()) and tensor.untyped_storage().nbytes() >= end


def _shape(parameter: Array | Rows, items: Sequence[int], fixed: dict[str, Any]) -> torch.Size:
    sizes: list[int] = []
    for axis in parameter.shape:
        sizes += items if axis == ITEMS else [fixed[axis] if isinstance(axis, str) else axis]
    return torch.Size(sizes)
