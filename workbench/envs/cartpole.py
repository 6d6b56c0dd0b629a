"""CartPole-v1 as a kernel."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError
from workbench.cuda.launch import require_count
from workbench.cuda.signature import C_TYPES, ITEMS, KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.envs.vector import STEP_FLAGS, DiscreteEnv

_SOURCE = KERNEL_FOLDER / "cartpole.cu"
_START = {"low": -0.05, "high": 0.05}
_STATE = (
    Scalar("num_envs", torch.int64),
    Array("state", torch.float32, (4, ITEMS), writes=True),
    Array("steps", torch.int32, writes=True),
)
_RANGE = (Scalar("low", torch.float32), Scalar("high", torch.float32))
_OBS = Array("obs", torch.float32, (ITEMS, 4), writes=True)

RESET = Kernel(_SOURCE, "cartpole_reset", (Draws(4), *_STATE, *_RANGE, _OBS), (("ACTION", "int"),))


def step_kernel(action_type: torch.dtype) -> Kernel:
    return Kernel(
        _SOURCE,
        "cartpole_step",
        (
            Array("actions", action_type),
            *_STATE,
            Scalar("max_steps", torch.int32),
            _OBS,
            Array("final_obs", torch.float32, (ITEMS, 4), writes=True),
            *STEP_FLAGS,
        ),
        defines=(("ACTION", C_TYPES[action_type]), ("WB_TILE_ITEMS", 512)),
        guard="cartpole_check",
        sequel=RESET,
        shortcut="cartpole_tiles.cuh",
        work_per_item=16,
    )


class CartPole(DiscreteEnv):
    """`reset` takes the options `low` and `high`, the range of every start state from then on."""

    action_count = 2
    purpose = 1
    bytes_per_env = 160
    state_type = (4, torch.float32)
    reset_kernel = RESET
    _step_kernel = staticmethod(step_kernel)

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        max_episode_steps: int = 500,
        copy: bool = True,
    ) -> None:
        self.max_episode_steps = require_count("max_episode_steps", max_episode_steps)
        bound = np.array([4.8, np.inf, math.radians(24), np.inf], dtype=np.float32)
        seen, actions = spaces.Box(-bound, bound, dtype=np.float32), spaces.Discrete(2)
        super().__init__(num_envs, seed, device, seen, actions, copy)
        self._start: dict[str, float] | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._start, self._was_reset = state["start"], state["start"] is not None

    def _use_options(self, options: dict[str, Any]) -> None:
        if unknown := options.keys() - _START.keys():
            raise InputError(f"reset() has no option {min(unknown)!r}; it takes 'low' and 'high'.")
        start = {name: float(value) for name, value in (_START | options).items()}
        if not -1e6 <= start["low"] <= start["high"] <= 1e6:
            raise InputError(f"reset() needs -1e6 <= low <= high <= 1e6, not {start}.")
        self._start = start

    def _constants(self) -> dict[str, Any]:
        return {**(self._start or {})}
