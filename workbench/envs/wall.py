"""The wall-model surrogate as a kernel. Each copy is one node, with a reward of its own."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.cuda.devices import choose_device
from workbench.cuda.launch import Control, Fault, Launch, require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.signature import ITEMS, KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.envs.vector import SameStepEnv
from workbench.errors import InputError, InputTypeError

PURPOSE = 20
BYTES_PER_NODE = 160
LOW, HIGH = 0.9, 1.1
KAPPA, INTERCEPT = 0.41, 5.2

_SOURCE = KERNEL_FOLDER / "wall.cu"
_STATE = (
    Scalar("nodes", torch.int64),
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
        Array("reward", torch.float32, writes=True),
        *(Array(name, torch.bool, writes=True) for name in ("terminated", "truncated", "ended")),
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


class Wall(SameStepEnv):
    """Nodes that reach the time limit reset in the same step. `info["final_obs"]` holds the
    observation that each action led to, and `info["_final_obs"]` says which nodes ended.
    """

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        max_episode_steps: int = 32,
    ) -> None:
        self.num_envs = nodes = require_count("num_envs", num_envs)
        self.max_episode_steps = require_count("max_episode_steps", max_episode_steps)
        target, self.why_not_gpu = choose_device(device)
        self.device = target.device
        require_memory(target, nodes * BYTES_PER_NODE, f"{nodes:,} nodes", "num_envs")
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.single_action_space = spaces.Box(LOW, HIGH, (1,), np.float32)
        self._control = Control(target, seed, PURPOSE)
        with torch.inference_mode(False):
            self._state = torch.ones(3, nodes, dtype=torch.float32, device=self.device)
            self._steps = torch.zeros(nodes, dtype=torch.int32, device=self.device)
        fixed = {"nodes": nodes, "state": self._state, "steps": self._steps}
        self._reset = Launch(RESET, target, [nodes], self._control, **fixed)
        self._step = Launch(
            STEP, target, [nodes], self._control, max_steps=self.max_episode_steps, **fixed
        )
        self._started = False

    @property
    def state(self) -> torch.Tensor:
        """A live view [nodes, 3] of z, L and x."""
        return self._state.T

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        if options:
            raise InputError(f"reset() has no option {min(options)!r}; it takes none.")
        if seed is not None:
            self._control.load_state_dict({"seed": seed, "counter": 0})
        obs = self._state.new_empty(self.num_envs, 3)
        self._reset(obs)
        self._started = True
        return obs, {}

    def step(
        self, actions: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any]]:
        """Actions [nodes, 1] are clipped. A non-finite one raises an error, and nothing moves.

        A GPU is not waited for: there it acts as 1, and a later step or `check()` raises.
        """
        if not self._started:
            raise InputError("Call reset() before step().")
        if late := self._control.late_fault():
            raise _action_error(late, " in an earlier step")
        new, nodes = self._state.new_empty, self.num_envs
        obs, final_obs, reward = new(nodes, 3), new(nodes, 3), new(nodes)
        terminated, truncated, ended = (new(nodes, dtype=torch.bool) for _ in range(3))
        results = obs, final_obs, reward, terminated, truncated, ended
        if fault := self._step(self._prepare(actions), *results):
            raise _action_error(fault)
        info = {"final_obs": final_obs, "_final_obs": ended, "final_info": {}, "_final_info": ended}
        return obs, reward, terminated, truncated, info

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any invalid action not yet reported."""
        if late := self._control.late_fault(wait=True):
            raise _action_error(late, " in an earlier step")

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.state.cpu().clone(),
            "steps": self._steps.cpu().clone(),
            "random": self._control.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state.copy_(saved["state"])
        self._steps.copy_(saved["steps"])
        self._control.load_state_dict(saved["random"])
        self._started = True

    def _prepare(self, actions: Any) -> torch.Tensor:
        try:
            tensor = actions if torch.is_tensor(actions) else torch.from_numpy(np.array(actions))
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"actions must be a tensor or an array: {error}") from error
        if not tensor.is_floating_point():
            raise InputTypeError(f"actions is {tensor.dtype}; expected floats.")
        return tensor.detach().to(self.device, torch.float32).contiguous()


def _action_error(fault: Fault, when: str = "") -> InputError:
    return InputError(f"Copy {fault.item} got an action that is NaN or infinite{when}.")
