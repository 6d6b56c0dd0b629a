"""Checking the actions of one role, and putting them where the kernel reads them."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.launch import Control, Fault, Launch, LaunchCache, brought
from workbench.cuda.signature import C_TYPES, KERNEL_FOLDER, Array, Kernel
from workbench.cuda.target import Target
from workbench.envs.roles import Role, head_sizes

_EARLIER = "an invalid action in an earlier step"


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
    )


class ActionIntake:
    def __init__(self, target: Target, role: Role, taken: torch.Tensor) -> None:
        self._target, self._role, self._taken = target, role, taken
        self._name = f"actions[{role.name!r}]" if role.name else "actions"
        self._shape, self._device = taken.shape, taken.device
        self._discrete = not isinstance(role.action_space, spaces.Box)
        self._control = Control(target, 0, purpose=0)
        self._launches = LaunchCache()

    def take(self, actions: Any) -> None:
        if late := self._control.late_fault():
            raise self._error(late, _EARLIER)
        if not (
            isinstance(actions, torch.Tensor)
            and actions.dtype in self._launches
            and actions.shape == self._shape
            and actions.device == self._device
        ):
            actions = self._prepare(actions)
        if not self._discrete:
            self._taken.copy_(actions.detach())
        elif fault := self._launches[actions.dtype](actions.contiguous()):
            heads = len(head_sizes(self._role.action_space))
            value = int(actions.flatten()[fault.item * heads + fault.evidence - 1])
            raise self._error(fault, f"action {value}")

    def check(self) -> None:
        if late := self._control.late_fault(wait=True):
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
                self._target,
                [tensor.numel() // len(sizes)],
                self._control,
                sizes=torch.tensor(sizes, dtype=torch.int32, device=self._target.device),
                taken=self._taken,
            )
        return tensor

    def _error(self, fault: Fault, what: str) -> InputError:
        role, sizes, head = self._role, head_sizes(self._role.action_space), fault.evidence - 1
        copy, agent = divmod(fault.item, role.agents or 1)
        who = f"Copy {copy}" + f", {role.name or 'agent'} {agent}," * (role.agents is not None)
        where = f" in head {head}" * (len(sizes) > 1)
        return InputError(f"{who} got {what}{where}; the actions are 0 to {sizes[head] - 1}.")
