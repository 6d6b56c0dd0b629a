"""Launching a kernel: every tensor is checked against the signature, then passed by pointer."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.backend import NO_FAULT, Backend, Fault
from workbench.cuda.caller import Plan, Slot, write_caller
from workbench.cuda.seeds import Seed, require_seed, sent_to_worker, this_process
from workbench.cuda.signature import ITEMS, Array, Kernel, Rows, Scalar

MAX_ITEMS = 2**31 - 1
_WORD = 2**64

Outcome = tuple[Any, ...]
"""A launch's first fault or None, and then the arrays that were made for it."""
Attempt = Callable[..., Outcome | None]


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
            words = [0, 0, purpose, NO_FAULT, address, 0]
            self.words = torch.tensor(words, device=backend.device)
        self._mailbox = None if mailbox is None else mailbox.numpy().data  # quickest to read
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
        return None if word == NO_FAULT else Fault.of_word(word, items)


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
        count = math.prod(shape)
        if count > MAX_ITEMS:
            raise InputError(f"{count:,} items in one launch; the limit is {MAX_ITEMS:,}.")
        if kernel.needs_control and control is None:
            raise TypeError(f"{kernel.function} needs a Control")
        values: list[Any] = [count, control.words.data_ptr() if control else 0]
        for parameter in kernel.parameters:
            value = fixed.get(parameter.name)
            if not isinstance(parameter, Scalar):
                value = Slot(parameter, _shape(parameter, shape, fixed), backend.device, value)
                if value.bound is not None:
                    value.require(value.bound)
            values.append(value)
        self._plan = Plan(backend.runner(kernel, count), values, control)

    def __call__(self, *arguments: Any) -> Fault | None:
        return self._call(*arguments)[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Launch holds addresses, so it cannot be copied. Keep it in a LaunchCache."
        )

    @functools.cached_property
    def _call(self) -> Callable[..., tuple[Fault | None]]:
        return write_caller([self._plan], allocates=False, declines=False)

    @functools.cached_property
    def with_new_outputs(self) -> Callable[..., Outcome]:
        """Takes only the inputs, and makes the open arrays that the kernel writes."""
        return write_caller([self._plan], allocates=True, declines=False)

    @functools.cached_property
    def attempt(self) -> Attempt:
        """Is `with_new_outputs`, but returns None unless each tensor is plainly as declared.

        So an owner can try this first, and converts or refuses its arguments only if it must.
        """
        return Launch.in_turn([self])

    @staticmethod
    def in_turn(launches: Sequence["Launch"]) -> Attempt:
        """Joins launches into one `attempt`, which stops at a fault."""
        return write_caller([launch._plan for launch in launches], allocates=True, declines=True)


class LaunchCache(dict[Any, Any]):
    """Launches that are kept for reuse. A copy of it is empty, so its owner binds its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LaunchCache, ()


def _shape(parameter: Array | Rows, items: Sequence[int], fixed: dict[str, Any]) -> torch.Size:
    sizes: list[int] = []
    for axis in parameter.shape:
        sizes += items if axis == ITEMS else [fixed[axis] if isinstance(axis, str) else axis]
    return torch.Size(sizes)
