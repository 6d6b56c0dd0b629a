"""CartPole-v1 as a kernel."""

import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch.autograd.graph import increment_version

from workbench.cuda.devices import choose_device
from workbench.cuda.launch import Control, Fault, Launch, require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.signature import C_TYPES, ITEMS, KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.errors import InputError, InputTypeError

PURPOSE = 1
BYTES_PER_COPY = 160  # state, two steps' results, and the batched spaces

_SOURCE = KERNEL_FOLDER / "cartpole.cu"
_START = {"low": -0.05, "high": 0.05}
_STATE = (
    Scalar("copies", torch.int64),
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
            Draws(4),
            *_STATE,
            Scalar("max_steps", torch.int32),
            *_RANGE,
            _OBS,
            Array("final_obs", torch.float32, (ITEMS, 4), writes=True),
            Array("reward", torch.float32, writes=True),
            *(
                Array(name, torch.bool, writes=True)
                for name in ("terminated", "truncated", "ended")
            ),
        ),
        defines=(("ACTION", C_TYPES[action_type]),),
        guard="cartpole_check",
        work_per_item=16,
    )


class CartPole(VectorEnv[torch.Tensor, Any, Any]):
    """Copies that end an episode reset in the same step. `info["final_obs"]` holds the
    observation that each action led to, and `info["_final_obs"]` says which copies ended.

    With `copy=False` every step returns the same tensors, overwritten.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}  # noqa: RUF012
    action_count = 2

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        max_episode_steps: int = 500,
        copy: bool = True,
    ) -> None:
        self.num_envs = require_count("num_envs", num_envs)
        self.max_episode_steps = require_count("max_episode_steps", max_episode_steps)
        self._target, self.why_not_gpu = choose_device(device)
        self.device = self._target.device
        require_memory(
            self._target, self.num_envs * BYTES_PER_COPY, f"{self.num_envs:,} copies", "num_envs"
        )
        bound = np.array([4.8, np.inf, math.radians(24), np.inf], dtype=np.float32)
        self.single_observation_space = spaces.Box(-bound, bound, dtype=np.float32)
        self.single_action_space = spaces.Discrete(self.action_count)
        self._copy = copy
        self._control = Control(self._target, seed, PURPOSE)
        with torch.inference_mode(False):
            zeros = functools.partial(torch.zeros, device=self.device)
            self._state = zeros(4, self.num_envs, dtype=torch.float32)
            self._steps = zeros(self.num_envs, dtype=torch.int32)
            self._results = (
                *(zeros(self.num_envs, 4, dtype=torch.float32) for _ in range(2)),
                zeros(self.num_envs, dtype=torch.float32),
                *(zeros(self.num_envs, dtype=torch.bool) for _ in range(3)),
            )
        self._start: dict[str, float] | None = None
        self._step_launches: dict[torch.dtype, Launch] = {}

    # Gymnasium takes seconds to batch a space for millions of copies, so these wait for a reader.
    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def state(self) -> torch.Tensor:
        """A live view [copies, 4]. Assign to it to step from a state of your choice."""
        return self._state.T

    @state.setter
    def state(self, state: Any) -> None:
        state = torch.as_tensor(state)
        if state.shape != self.state.shape:
            raise InputError(f"state has shape {list(state.shape)}; expected [{self.num_envs}, 4].")
        self.state.copy_(state.detach())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """`options` may hold `low` and `high`, the range of every start state from now on."""
        start = _start_range(options or {})
        if seed is not None:
            self._control.load_state_dict({"seed": seed, "counter": 0})
        self._use_start(start)
        obs = torch.empty_like(self._results[0]) if self._copy else self._results[0]
        self._bind(RESET)(obs)
        increment_version(obs)
        return obs, {}

    def step(
        self, actions: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any]]:
        """An action other than 0 or 1 raises an error that names the copy, and nothing moves.

        A GPU is not waited for: there it acts as 0, and a later step or `check()` raises.
        """
        if late := self._control.late_fault():
            raise _action_error(late, " in an earlier step")
        if not (isinstance(actions, torch.Tensor) and actions.dtype in self._step_launches):
            actions = self._prepare(actions)
        results = [*map(torch.empty_like, self._results)] if self._copy else self._results
        launch = self._step_launches[actions.dtype]
        if fault := launch(actions.to(self.device).contiguous(), *results):
            raise _action_error(fault)
        if not self._copy:
            increment_version(results)  # so that autograd sees they were overwritten
        obs, final_obs, reward, terminated, truncated, ended = results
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
            "start": self._start,
            "random": self._control.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = saved["state"]
        self._steps.copy_(saved["steps"])
        self._use_start(saved["start"])
        self._control.load_state_dict(saved["random"])

    def _use_start(self, start: dict[str, float] | None) -> None:
        self._start = start
        self._step_launches.clear()

    def _bind(self, kernel: Kernel) -> Launch:
        if self._start is None:
            raise InputError("Call reset() before step().")
        return Launch(
            kernel,
            self._target,
            [self.num_envs],
            self._control,
            copies=self.num_envs,
            state=self._state,
            steps=self._steps,
            max_steps=self.max_episode_steps,
            **self._start,
        )

    def _prepare(self, actions: Any) -> torch.Tensor:
        try:
            tensor = actions if torch.is_tensor(actions) else torch.from_numpy(np.array(actions))
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"actions must be a tensor or an array: {error}") from error
        if tensor.is_floating_point() or tensor.is_complex():
            raise InputTypeError(f"actions is {tensor.dtype}; expected integers, 0 or 1.")
        tensor = tensor if tensor.dtype is torch.int32 else tensor.long()
        if tensor.dtype not in self._step_launches:
            self._step_launches[tensor.dtype] = self._bind(step_kernel(tensor.dtype))
        return tensor


def _start_range(options: dict[str, Any]) -> dict[str, float]:
    if unknown := options.keys() - _START.keys():
        raise InputError(f"reset() has no option {min(unknown)!r}; it takes 'low' and 'high'.")
    start = {name: float(value) for name, value in (_START | options).items()}
    if not -1e6 <= start["low"] <= start["high"] <= 1e6:
        raise InputError(f"reset() needs -1e6 <= low <= high <= 1e6, not {start}.")
    return start


def _action_error(fault: Fault, when: str = "") -> InputError:
    action = (fault.evidence + 2**31) % 2**32 - 2**31
    beyond = " or beyond" if abs(action) == 2**31 - 1 else ""
    return InputError(
        f"Copy {fault.item} got action {action}{beyond}{when}; the actions are 0 and 1."
    )
