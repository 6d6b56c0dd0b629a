"""What a SAC run drives: a kernel such as the wall model, or copies of a Gymnasium environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from workbench.core.errors import InputError, SettingError
from workbench.cuda.target import Target
from workbench.envs.adapter import KernelAdapter
from workbench.envs.foreign import CheckedEnv, users_code
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.opening import Factory, factory_for, named_factory
from workbench.envs.wall import Wall
from workbench.learn.sac.settings import SacSettings
from workbench.learn.seeds import derived_seed

MAX_GYMNASIUM_COPIES = 1024


class Outcome(NamedTuple):
    """`next_states` is where the actions led, before any reset."""

    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class Simulation(ABC):
    """Copies that start their next episode by themselves. All tensors are on the run's device."""

    agents: int
    state_size: int
    low: Any
    high: Any
    states: Tensor

    @abstractmethod
    def restart(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, actions: Tensor) -> Outcome: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Frees what is not just memory."""

    def _use_spaces(self, observations: Any, actions: Any) -> None:
        if not (isinstance(actions, spaces.Box) and actions.dtype.kind == "f"):
            raise SettingError("env", f"SAC needs a Box of float actions, and these are {actions}.")
        if not actions.is_bounded():
            raise SettingError("env", f"SAC squashes actions between finite bounds, not {actions}.")
        if not (isinstance(observations, spaces.Space) and observations.is_np_flattenable):
            raise SettingError("env", f"its observations, {observations}, do not make one vector.")
        self.state_size = spaces.flatdim(observations)
        self.low, self.high = actions.low.ravel().tolist(), actions.high.ravel().tolist()


def simulations_of(name: str, target: Target) -> Callable[[int], Simulation]:
    """Makes simulations with a given number of copies. The user's file is loaded only once."""
    maker = named_factory(name)

    def simulation(copies: int) -> Simulation:
        factory = factory_for(maker, copies, target.name)
        first = factory()
        if isinstance(first, KernelEnv | Wall):
            return KernelSimulation(first, target)
        if hasattr(first, "num_envs"):
            raise SettingError(
                "env",
                f"{name} is a vector of environments, but no KernelEnv with Box actions. Name a "
                "single one, or drive workbench.SAC from your own loop.",
            )
        return GymnasiumSimulation(first, factory, copies, target)

    return simulation


class KernelSimulation(Simulation):
    """Each agent of each copy is a row."""

    def __init__(self, env: Any, target: Target) -> None:
        self._adapter, self._device = KernelAdapter(env), target.device
        self._role, *others = self._adapter.roles
        if others:
            raise SettingError("env", "SAC trains one policy, and this has several roles.")
        self._use_spaces(self._role.observation_space, self._role.action_space)
        self.agents = self._adapter.num_envs * (self._role.agents or 1)

    def restart(self, seed: int) -> None:
        self.states = self._rows(self._adapter.reset(seed).obs)

    def step(self, actions: Tensor) -> Outcome:
        outcome = self._adapter.step({self._role.name: actions})
        self.states = self._rows(outcome.observation.obs)
        terminated, truncated = (
            flag.repeat_interleave(self._role.agents or 1).to(self._device)
            for flag in (outcome.terminated, outcome.truncated)
        )
        led_to = self.states  # After a termination, it is never looked at.
        if outcome.final_obs:
            led_to = torch.where(truncated[:, None], self._rows(outcome.final_obs), led_to)
        return Outcome(led_to, self._rows(outcome.rewards), terminated, truncated)

    def state_dict(self) -> dict[str, Any]:
        self._adapter.check()
        return {"env": self._adapter.state_dict(), "states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adapter.load_state_dict(state["env"])
        self.states = state["states"].to(self._device)

    def _rows(self, by_role: dict[str, Tensor]) -> Tensor:
        return by_role[self._role.name].flatten(0, 1).to(self._device)


class GymnasiumSimulation(Simulation):
    """Such an environment cannot be saved without pickling. So each episode has a seed of its
    own, and loading plays the current episodes' actions again.
    """

    def __init__(self, first: Any, factory: Factory, copies: int, target: Target) -> None:
        self._observations: Any = getattr(first, "observation_space", None)
        self._actions: Any = getattr(first, "action_space", None)
        self._use_spaces(self._observations, self._actions)
        if copies > MAX_GYMNASIUM_COPIES:
            raise SettingError(
                "num_envs",
                f"a Gymnasium environment has at most {MAX_GYMNASIUM_COPIES:,} copies. "
                f"The preset {SacSettings.preset} suits one.",
            )
        envs = [first, *(factory() for _ in range(copies - 1))]
        if len(set(map(id, envs))) < copies:
            raise SettingError("env", "its factory must make a new environment at each call.")
        self._envs = [CheckedEnv(env) for env in envs]
        self.agents, self._device = copies, target.device

    def restart(self, seed: int) -> None:
        self._seed, self._episodes = seed, [0] * len(self._envs)
        self._played: list[list[Any]] = [[] for _ in self._envs]
        with users_code("reset()"):
            self.states = self._tensor([self._reset(copy) for copy in range(len(self._envs))])

    def step(self, actions: Tensor) -> Outcome:
        outcomes, states = [], []
        with users_code("step()"):
            for copy, action in enumerate(actions.cpu().numpy()):
                outcomes.append(self._advance(copy, action))
                state, _, terminated, truncated = outcomes[-1]
                if terminated or truncated:
                    self._episodes[copy] += 1
                    state = self._reset(copy)
                states.append(state)
        self.states = self._tensor(states)
        next_states, rewards, terminations, truncations = zip(*outcomes, strict=True)
        flags = (self._tensor(flag, bool) for flag in (terminations, truncations))
        return Outcome(self._tensor(next_states), self._tensor(rewards), *flags)

    def state_dict(self) -> dict[str, Any]:
        played = [torch.from_numpy(np.array(actions, np.float32)) for actions in self._played]
        return {"seed": self._seed, "episodes": list(self._episodes), "played": played}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._episodes, states = state["seed"], list(state["episodes"]), []
        with users_code("The replay"):
            for copy, actions in enumerate(state["played"]):
                states.append(self._reset(copy))
                for action in actions.numpy():
                    states[-1], _, terminated, truncated = self._advance(copy, action)
                    if terminated or truncated:  # Its seed does not decide all that happens.
                        states[-1] = self._reset(copy)
                        break
        self.states = self._tensor(states)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, copy: int) -> Any:
        seed = derived_seed(self._seed, copy, self._episodes[copy]) % 2**31
        self._played[copy] = []
        return self._flat(self._envs[copy].reset(seed=seed)[0])

    def _advance(self, copy: int, action: Any) -> tuple[Any, float, bool, bool]:
        space = self._actions
        self._played[copy].append(action)
        given = action.reshape(space.shape).astype(space.dtype).clip(space.low, space.high)
        obs, reward, terminated, truncated, _ = self._envs[copy].step(given)
        return self._flat(obs), reward, bool(terminated), bool(truncated)

    def _flat(self, obs: Any) -> Any:
        flat = np.array(spaces.flatten(self._observations, obs))
        if flat.shape != (self.state_size,):
            raise InputError(
                f"The environment gave an observation of {flat.size:,} values, and its space "
                f"declares {self.state_size:,}. `workbench check-env` says more."
            )
        return flat

    def _tensor(self, values: Any, dtype: Any = np.float32) -> Tensor:
        with np.errstate(over="ignore"):  # The agent names what is infinite.
            return torch.from_numpy(np.array(values, dtype)).to(self._device)
