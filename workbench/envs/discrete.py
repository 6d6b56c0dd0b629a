"""What CartPole and Catch share: actions that are whole numbers."""

from typing import ClassVar

import torch

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.launch import Fault
from workbench.envs.single_agent import SingleAgentEnv


class DiscreteEnv(SingleAgentEnv):
    action_count: ClassVar[int]

    def state_showing(self, observations: torch.Tensor) -> torch.Tensor:
        return observations

    def _typed(self, actions: torch.Tensor) -> torch.Tensor:
        if actions.is_floating_point() or actions.is_complex():
            wanted = self._listed_actions("or")
            raise InputTypeError(f"actions is {actions.dtype}; expected integers, {wanted}.")
        return actions if actions.dtype is torch.int32 else actions.long()

    def _action_error(self, fault: Fault, when: str = "") -> InputError:
        action = (fault.evidence + 2**31) % 2**32 - 2**31
        beyond = " or beyond" if abs(action) == 2**31 - 1 else ""
        return InputError(
            f"Copy {fault.item} got action {action}{beyond}{when}; "
            f"the actions are {self._listed_actions('and')}."
        )

    def _listed_actions(self, word: str) -> str:
        *others, last = map(str, range(self.action_count))
        return f"{', '.join(others)} {word} {last}"
