"""Gymnasium environments as a user might write them."""

import gymnasium
import numpy as np
from gymnasium import spaces

import workbench


class Reach(gymnasium.Env):
    """A point steers to the origin, with unequal bounds. It ends there, or after 8 steps."""

    observation_space = spaces.Dict({"at": spaces.Box(-50, 50, (2,)), "odd": spaces.Discrete(2)})
    action_space = spaces.Box(np.array([[-1.0, -2.0]]), np.array([[3.0, 2.0]]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.steps = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return {"at": self.at, "odd": 0}, {}

    def step(self, action):
        assert action in self.action_space
        self.at += 0.5 * action[0] + self.np_random.normal(0, 0.01, 2)
        self.steps += 1
        distance = np.linalg.norm(self.at)
        return (
            {"at": self.at, "odd": self.steps % 2},
            -distance,
            distance < 0.2,
            self.steps == 8,
            {},
        )


class Crashes(Reach):
    def step(self, action):
        return 1 / 0


class NanReward(Reach):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.nan, *rest


class Swarm(workbench.KernelEnv):
    source = "swarm.cu"

    def __init__(self, num_envs, device):
        box = spaces.Box(-1, 1, (1,))
        super().__init__(
            num_envs,
            device=device,
            observation_space=box,
            action_space=box,
            state={"at": (float, 5)},
            agents=5,
            max_episode_steps=4,
        )


def unbounded():
    env = Reach()
    env.action_space = spaces.Box(-np.inf, np.inf, (2,))
    return env


def vector():
    """Its environments spend a step on each reset, and not all the same one."""
    return gymnasium.vector.SyncVectorEnv([Reach] * 4)
