"""The base classes of our own environments, which have Gymnasium's vector API on torch tensors."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from workbench.core.errors import InputError, InputTypeError
from workbench.cuda.backend import Fault
from workbench.cuda.copying import Independent
from workbench.cuda.devices import choose_device
from workbench.cuda.eager import eager, mark_overwritten
from workbench.cuda.launch import Control, Launch, LaunchCache, Outcome, brought, require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.signature import Array, Kernel

STEP_FLAGS = (
    Array("reward", torch.float32, writes=True),
    *(Array(name, torch.bool, writes=True) for name in ("terminated", "truncated", "ended")),
)
"""A step kernel's last arguments, after `obs` and `final_obs`."""

# Before Gymnasium 1.1 the modes have no names, and before 1.0 a vector takes no types.
_MODES = getattr(gymnasium.vector, "AutoresetMode", None)
if TYPE_CHECKING:
    _Vector = VectorEnv[Any, Any, Any]
else:
    _Vector = VectorEnv


class SameStepEnv(Independent, _Vector):
    """A vector environment that resets in the step that ends an episode."""

    metadata = {"autoreset_mode": _MODES.SAME_STEP if _MODES else "SameStep", "render_modes": []}  # noqa: RUF012
    closed = False  # Gymnasium 0.29 sets it only in a constructor that also batches the spaces.
    viewer = None
    is_vector_env = True

    # Gymnasium takes seconds to batch a space for millions of environments, so these are lazy.
    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)


class SingleAgentEnv(SameStepEnv):
    """A vector environment made of a reset and a step kernel, with one agent in each environment.

    `info["final_obs"]` holds the observation that each action led to, and `info["_final_obs"]`
    says which environments ended.

    With `copy=False` every step returns the same tensors, overwritten.
    """

    purpose: ClassVar[int]
    bytes_per_env: ClassVar[int]
    """The memory for its state, two steps' results, and its share of the batched spaces."""
    state_type: ClassVar[tuple[int, torch.dtype]]
    reset_kernel: Kernel
    max_episode_steps: int | None = None

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: str | torch.device,
        observations: spaces.Box,
        actions: spaces.Space[Any],
        copy: bool,
    ) -> None:
        self.num_envs = count = require_count("num_envs", num_envs)
        self._backend, self.why_not_gpu = choose_device(device)
        self.device = self._backend.device
        require_memory(
            self._backend, count * self.bytes_per_env, f"{count:,} environments", "num_envs"
        )
        self.single_observation_space = observations
        self.single_action_space = actions
        self._copy = copy
        self._control = Control(self._backend, seed, self.purpose)
        with torch.inference_mode(False):
            zeros = functools.partial(torch.zeros, device=self.device)
            self._state = zeros(self.state_type[0], count, dtype=self.state_type[1])
            self._results = [
                *(zeros(count, *observations.shape, dtype=torch.float32) for _ in range(2)),
                *(zeros(count, dtype=array.dtype) for array in STEP_FLAGS),
            ]
            limited = self.max_episode_steps is not None
            self._steps = zeros(count, dtype=torch.int32) if limited else None
        self._was_reset = False
        self._step_launches = LaunchCache()

    @property
    def state(self) -> torch.Tensor:
        """A live view [num_envs, components]. Assign to it to step from a state of your choice."""
        return self._state.T

    @state.setter
    def state(self, state: Any) -> None:
        state, wanted = torch.as_tensor(state), list(self.state.shape)
        if list(state.shape) != wanted:
            raise InputError(f"state has shape {list(state.shape)}; expected {wanted}.")
        self.state.copy_(state.detach())

    @eager
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        self._use_options(options or {})
        if seed is not None:
            self._control.load_state_dict({"seed": seed, "counter": 0})
        self._was_reset = True
        self._step_launches.clear()
        obs = torch.empty_like(self._results[0]) if self._copy else self._results[0]
        self._bind(self.reset_kernel)(obs)
        mark_overwritten([obs])
        return obs, {}

    @eager
    def step(
        self, actions: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any]]:
        """An invalid action raises an error that names the environment, and nothing moves.

        A GPU is not waited for: there it acts as a valid one, and a later step or `check()` raises.
        """
        if late := self._control.late_fault():
            raise self._action_error(late, " in an earlier step")
        launch = self._step_launches.get(actions.dtype) if type(actions) is torch.Tensor else None
        outcome = launch.attempt(actions) if launch and self._copy else None
        outcome = outcome or self._step_any(actions)
        fault, obs, final_obs, reward, terminated, truncated, ended = outcome
        if fault:
            raise self._action_error(fault)
        info = {"final_obs": final_obs, "_final_obs": ended, "final_info": {}, "_final_info": ended}
        return obs, reward, terminated, truncated, info

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any invalid action not yet reported."""
        if late := self._control.late_fault(wait=True):
            raise self._action_error(late, " in an earlier step")

    def state_dict(self) -> dict[str, Any]:
        saved = {"state": self.state.cpu().clone(), "random": self._control.state_dict()}
        if self._steps is not None:
            saved["steps"] = self._steps.cpu().clone()
        return saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self._was_reset = state["state"], True
        self._step_launches.clear()
        self._control.load_state_dict(state["random"])
        if self._steps is not None:
            self._steps.copy_(state["steps"])

    def _use_options(self, options: dict[str, Any]) -> None:
        if options:
            raise InputError(f"reset() has no option {min(options)!r}; it takes none.")

    def _constants(self) -> dict[str, Any]:
        """The kernels' own arguments that stay the same from one reset to the next."""
        return {}

    def _bind(self, kernel: Kernel) -> Launch:
        if not self._was_reset:
            raise InputError("Call reset() before step().")
        fixed = {"num_envs": self.num_envs, "state": self._state}
        fixed |= {"steps": self._steps, "max_steps": self.max_episode_steps, **self._constants()}
        return Launch(kernel, self._backend, [self.num_envs], self._control, **fixed)

    def _step_kernel(self, action_type: torch.dtype) -> Kernel:
        raise NotImplementedError

    def _typed(self, actions: torch.Tensor) -> torch.Tensor:
        """Converts the actions to a type that the step kernel takes, or raises."""
        raise NotImplementedError

    def _action_error(self, fault: Fault, when: str = "") -> InputError:
        raise NotImplementedError

    def _step_any(self, actions: Any) -> Outcome:
        """The general way: with actions that may need converting, and without `copy`."""
        if not (isinstance(actions, torch.Tensor) and actions.dtype in self._step_launches):
            actions = self._prepare(actions)
        if actions.device != self.device:
            actions = brought("actions", actions, self.device)
        launch: Launch = self._step_launches[actions.dtype]
        if self._copy:
            return launch.with_new_outputs(actions.contiguous())
        fault = launch(actions.contiguous(), *self._results)
        mark_overwritten(self._results)
        return fault, *self._results

    def _prepare(self, actions: Any) -> torch.Tensor:
        try:
            tensor = actions if torch.is_tensor(actions) else torch.from_numpy(np.array(actions))
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"actions must be a tensor or an array: {error}") from error
        tensor = self._typed(tensor)
        if tensor.dtype not in self._step_launches:
            self._step_launches[tensor.dtype] = self._bind(self._step_kernel(tensor.dtype))
        return tensor


class DiscreteEnv(SingleAgentEnv):
    """A built-in environment whose actions are whole numbers, as CartPole's and Catch's are."""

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
            f"Environment {fault.item} got action {action}{beyond}{when}; "
            f"the actions are {self._listed_actions('and')}."
        )

    def _listed_actions(self, word: str) -> str:
        *others, last = map(str, range(self.action_count))
        return f"{', '.join(others)} {word} {last}"
