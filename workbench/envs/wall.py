"""The wall-model surrogate as a kernel. Each environment is one node, with a reward of its own."""

import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.backend import Fault
from workbench.cuda.launch import require_count
from workbench.cuda.signature import ITEMS, KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.envs.vector import STEP_FLAGS, SingleAgentEnv

LOW, HIGH = 0.9, 1.1
KAPPA, INTERCEPT = 0.41, 5.2

_SOURCE = KERNEL_FOLDER / "wall.cu"
_STATE = (
    Scalar("num_envs", torch.int64),
    Array("state", torch.float32, (3, ITEMS), writes=True),
    Array("steps", torch.int32, writes=True),
)
_OBS = Array("obs", torch.float32, (ITEMS, 3), writes=True)

RESET = Kernel(_SOURCE, "wall_reset", (Draws(4), *_STATE, _OBS), work_per_item=16)
STEP = Kernel(
    _SOURCE,
    "wall_step",
    (
        Array("actions", torch.float32, (ITEMS, 1)),
        Draws(8),
        *_STATE,
        Scalar("max_steps", torch.int32),
        _OBS,
        Array("final_obs", torch.float32, (ITEMS, 3), writes=True),
        *STEP_FLAGS,
    ),
    guard="wall_check",
    work_per_item=32,
)


def stress_ratio(obs: torch.Tensor) -> torch.Tensor:
    """The hidden z [...] behind observations [..., 3], by Newton's method on q = z^(−½)."""
    velocity, gradient, height = obs.double().unbind(-1)
    steady = velocity - 4 * gradient  # The fluctuation cancels.
    q = torch.ones_like(steady)
    for _ in range(8):
        law = (height + q.log() - 4) / KAPPA + INTERCEPT
        q = q - (q * law - steady) / (law + 1 / KAPPA)
    return q.pow(-2).float()


def optimal_actions(obs: torch.Tensor) -> torch.Tensor:
    return stress_ratio(obs).reciprocal().clamp(LOW, HIGH).unsqueeze(-1)


class Wall(SingleAgentEnv):
    """Actions [nodes, 1] are clipped, and a non-finite one is an error. `state` is z, L and x."""

    purpose = 20
    bytes_per_env = 200
    state_type = (3, torch.float32)
    reset_kernel = RESET

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        max_episode_steps: int = 32,
        copy: bool = True,
    ) -> None:
        self.max_episode_steps = require_count("max_episode_steps", max_episode_steps)
        seen = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        actions = spaces.Box(LOW, HIGH, (1,), np.float32)
        super().__init__(num_envs, seed, device, seen, actions, copy)

    def _step_kernel(self, action_type: torch.dtype) -> Kernel:
        return STEP

    def _typed(self, actions: torch.Tensor) -> torch.Tensor:
        if not actions.is_floating_point():
            raise InputTypeError(f"actions is {actions.dtype}; expected floats.")
        return actions.detach().float()

    def _action_error(self, fault: Fault, when: str = "") -> InputError:
        return InputError(f"Environment {fault.item} got an action that is NaN or infinite{when}.")
