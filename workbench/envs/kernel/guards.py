"""What catches mistakes while a `KernelEnv` runs: invalid actions, stray writes, and crashes."""

import ctypes
import functools
import math
import os
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.common_checks import CRASH
from workbench.core.errors import InputError, InputTypeError
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend, Fault
from workbench.cuda.launch import Control, Launch, LaunchCache, brought
from workbench.cuda.signature import C_TYPES, KERNEL_FOLDER, Array, Kernel
from workbench.envs.kernel.program import Layout
from workbench.envs.roles import Role, head_sizes

_EARLIER = "an invalid action in an earlier step"
_FENCE_BYTES, _PAINT = 1024, 0xA5
_FATAL = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_SECONDS_TO_TELL = 10

_tell: Callable[[Finding], object] | None = None
_source: Path | None = None


@functools.cache
def take_kernel(dtype: torch.dtype, heads: int, shape: tuple[int, ...]) -> Kernel:
    return Kernel(
        KERNEL_FOLDER / "actions.cu",
        "take_actions",
        (
            Array("given", dtype, shape),
            Array("sizes", torch.int32, (heads,)),
            Array("taken", torch.int32, shape, writes=True),
        ),
        defines=(("ACTION", C_TYPES[dtype]), ("HEADS", heads)),
        faults=True,
        work_per_item=heads,
    )


class ActionChecker:
    """Checks the actions of one role, and puts them where the kernel reads them."""

    def __init__(self, backend: Backend, role: Role, taken: torch.Tensor) -> None:
        self._backend, self._role, self._taken = backend, role, taken
        self._name = f"actions[{role.name!r}]" if role.name else "actions"
        self._shape, self._device = taken.shape, taken.device
        self._discrete = not isinstance(role.action_space, spaces.Box)
        self._control = Control(backend, 0, purpose=0)
        self._launches = LaunchCache()

    def take(self, actions: Any) -> Launch | None:
        """Returns the launch that took them, which would take any like them. Floats need none."""
        if not (
            isinstance(actions, torch.Tensor)
            and actions.dtype in self._launches
            and actions.shape == self._shape
            and actions.device == self._device
        ):
            actions = self._prepare(actions)
        if not self._discrete:
            self._taken.copy_(actions.detach())
            return None
        launch: Launch = self._launches[actions.dtype]
        if fault := launch(actions.contiguous()):
            heads = len(head_sizes(self._role.action_space))
            value = int(actions.flatten()[fault.item * heads + fault.evidence - 1])
            raise self._error(fault, f"action {value}")
        return launch

    def check(self, wait: bool = True) -> None:
        """Raises the error of an invalid action that a GPU has reported since it was taken."""
        if late := self._control.late_fault(wait):
            raise self._error(late, _EARLIER)

    def _prepare(self, actions: Any) -> torch.Tensor:
        try:
            tensor = actions if torch.is_tensor(actions) else torch.from_numpy(np.array(actions))
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"{self._name} must be a tensor or an array: {error}") from error
        if tensor.shape != self._taken.shape:
            raise InputError(
                f"{self._name} has shape {list(tensor.shape)}; expected {list(self._taken.shape)}."
            )
        tensor = brought(self._name, tensor, self._device)
        if not self._discrete:
            return tensor
        if tensor.is_floating_point() or tensor.is_complex():
            raise InputTypeError(f"{self._name} is {tensor.dtype}; expected integers.")
        tensor = tensor if tensor.dtype is torch.int32 else tensor.long()
        if tensor.dtype not in self._launches:
            sizes = head_sizes(self._role.action_space)
            self._launches[tensor.dtype] = Launch(
                take_kernel(tensor.dtype, len(sizes), tuple(tensor.shape)),
                self._backend,
                [tensor.numel() // len(sizes)],
                self._control,
                sizes=torch.tensor(sizes, dtype=torch.int32, device=self._backend.device),
                taken=self._taken,
            )
        return tensor

    def _error(self, fault: Fault, what: str) -> InputError:
        role, sizes, head = self._role, head_sizes(self._role.action_space), fault.evidence - 1
        env, agent = divmod(fault.item, role.agents or 1)
        who = f"Environment {env}" + f", {role.name or 'agent'} {agent}," * (
            role.agents is not None
        )
        where = f" in head {head}" * (len(sizes) > 1)
        return InputError(f"{who} got {what}{where}; the actions are 0 to {sizes[head] - 1}.")


class FencedArrays:
    """An environment's arrays, between painted bytes that show a write past either end.

    Each array's fences lie in its own storage, so they go along when that is copied or moved.
    """

    def __init__(self, layouts: Mapping[str, Layout], num_envs: int, device: torch.device) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        for name, (dtype, shape, _) in layouts.items():
            size = num_envs * math.prod(shape) * dtype.itemsize
            room = torch.full([size + 2 * _FENCE_BYTES], _PAINT, dtype=torch.uint8, device=device)
            inside = room[_FENCE_BYTES:-_FENCE_BYTES]
            self.arrays[name] = inside.zero_().view(dtype).view(num_envs, *shape).detach()

    def check(self, source: Path) -> None:
        fences = {name: _fences(array) for name, array in self.arrays.items() if _is_fenced(array)}
        broken = (torch.cat([*fences.values()]) != _PAINT).any(1).nonzero().flatten().tolist()
        if broken:
            name = list(fences)[broken[0] // 2]
            array = self.arrays[name]
            raise InputError(
                f"{source} writes {'past the end' if broken[0] % 2 else 'before the start'} of "
                f"`{name.removeprefix('wb_final_')}`, of {array[0].numel():,} for each "
                "environment. A pointer already points at its own environment's part: index it "
                "from 0, or declare it larger."
            )


def _is_fenced(array: torch.Tensor) -> bool:
    """It no longer is once it has been given other memory, as by `array.data = other`."""
    before = array.storage_offset() * array.element_size()
    return before == _FENCE_BYTES == array.untyped_storage().nbytes() - array.nbytes - before


def _fences(array: torch.Tensor) -> torch.Tensor:
    """The bytes before it and those after it, as two rows."""
    width = _FENCE_BYTES // array.element_size()
    return array.detach().as_strided([2, width], [width + array.numel(), 1], 0).view(torch.uint8)


def on_kernel_crash(tell: Callable[[Finding], object]) -> None:
    """Asks for a finding if the user's kernel brings the process down, on a CPU.

    Only a command may ask, since the process ends with status 1 once `tell` has returned.
    """
    global _tell
    _tell = tell


def guard_against_crashes(source: Path) -> None:
    """Call it before the functions of `source` first run in this process."""
    global _source
    if _tell is None or source.parent == KERNEL_FOLDER or sys.platform == "win32":
        return
    _source, library = source, ctypes.CDLL(None)
    for name in _FATAL:
        # Python's own handlers run only after the faulting code has returned, which it never does.
        library.signal(int(getattr(signal, name)), _HANDLER)


def _crashed(number: int) -> None:
    signal.alarm(_SECONDS_TO_TELL)  # Memory may be damaged, or a lock held: this may not end.
    try:
        cause = (
            "an integer division by 0" if number == signal.SIGFPE else "an index outside an array"
        )
        finding = CRASH.error(
            f"The process crashed ({signal.strsignal(number)}), most likely through {cause} in "
            f"the kernel {_source}.",
            "A pointer already points at its own environment's part: index it from 0, within its "
            "declared size. `workbench check-env` runs the environment alone, and looks closer.",
            evidence={"kernel": str(_source), "signal": number},
        )
        if _tell:
            _tell(finding)
        sys.stdout.flush()
    finally:
        os._exit(1)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_crashed)
