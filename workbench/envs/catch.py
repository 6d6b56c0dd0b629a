"""bsuite's Catch as a kernel."""

import functools
import numbers
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.cuda.signature import C_TYPES, ITEMS, KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.envs.vector import STEP_FLAGS, DiscreteEnv

ROWS, COLUMNS = BOARD = (10, 5)

_SOURCE = KERNEL_FOLDER / "catch.cu"
_STATE = (Scalar("num_envs", torch.int64), Array("state", torch.int32, (3, ITEMS), writes=True))
_board = functools.partial(Array, dtype=torch.float32, shape=(ITEMS, *BOARD), writes=True)

RESET = Kernel(_SOURCE, "catch_reset", (Draws(4), *_STATE, _board("obs")), (("ACTION", "int"),))


def step_kernel(action_type: torch.dtype) -> Kernel:
    inputs = (Array("actions", action_type), Draws(4), *_STATE, Scalar("noise", torch.float32))
    return Kernel(
        _SOURCE,
        "catch_step",
        (*inputs, _board("obs"), _board("final_obs"), *STEP_FLAGS),
        defines=(("ACTION", C_TYPES[action_type]),),
        guard="catch_check",
        work_per_item=2 * ROWS * COLUMNS,
    )


class Catch(DiscreteEnv):
    """The actions are left, stay and right. With probability `noise`, a uniform one is taken
    instead. `state` is the ball's row, the ball's column and the paddle's column.
    """

    action_count = 3
    purpose = 30
    bytes_per_env = 1000
    state_type = (3, torch.int32)
    reset_kernel = RESET
    _step_kernel = staticmethod(step_kernel)

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        noise: float = 0.0,
        copy: bool = True,
    ) -> None:
        if not (isinstance(noise, numbers.Real) and 0 <= noise <= 1):
            raise InputError(f"noise must be a number from 0 to 1, not {noise!r}.")
        boards, actions = spaces.Box(0, 1, BOARD, np.float32), spaces.Discrete(self.action_count)
        super().__init__(num_envs, seed, device, boards, actions, copy)
        self.noise: float = float(noise)

    def state_showing(self, observations: torch.Tensor) -> torch.Tensor:
        return _states(observations)

    def _constants(self) -> dict[str, Any]:
        return {"noise": self.noise}


def optimal_actions(boards: torch.Tensor) -> torch.Tensor:
    _, ball, paddle = _states(boards).unbind(1)
    return 1 + (ball - paddle).sign()


def are_boards(observations: np.ndarray) -> bool:
    """Whether each, flat or not, shows one falling ball and one paddle."""
    if observations.shape[1:] not in (BOARD, (ROWS * COLUMNS,)):
        return False
    cells = observations.reshape(len(observations), -1)
    sky, floor = cells[:, :-COLUMNS], cells[:, -COLUMNS:]
    return bool(np.isin(cells, (0, 1)).all() and ((sky.sum(1) == 1) & (floor.sum(1) == 1)).all())


def _states(boards: torch.Tensor) -> torch.Tensor:
    cells = boards.flatten(1).float()
    ball, paddle = cells[:, :-COLUMNS].argmax(1), cells[:, -COLUMNS:].argmax(1)
    return torch.stack([ball // COLUMNS, ball % COLUMNS, paddle], 1)
