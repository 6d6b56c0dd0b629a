"""Environments with one fault each. Without a fault, each is its own healthy twin."""

import itertools

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

MODES = {"same": AutoresetMode.SAME_STEP, "next": AutoresetMode.NEXT_STEP}


class Cart(gym.Env):
    """A single environment, on NumPy."""

    def __init__(self, fault=None):
        self.fault = fault
        bound = 0.3 if fault == "bounds" else 50
        self.observation_space = spaces.Box(-bound, bound, (4 if fault == "shape" else 3,))
        self.action_space = spaces.Box(-1, 1, (1,))
        self.state, self.wind, self.clock = np.zeros(3, np.float32), 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=7 if self.fault == "reseeds" and seed is None else seed)
        rng = np.random if self.fault == "global generator" else self.np_random
        start = rng.uniform(-0.1, 0.1, 3)
        if self.fault == "one number":
            start[1] = 2 * start[0]
        if self.fault == "velocity kept":
            start[1] = self.state[1]
        self.state[:] = start + (0 * self.state if self.fault == "NaN kept" else 0)
        self.wind = self.wind if self.fault == "hidden state kept" else 0.0
        self.clock *= self.fault == "clock kept"
        return self.observe(), {}

    def observe(self):
        if self.fault == "aliased":
            return self.state
        return self.state.astype(np.float64 if self.fault == "dtype" else np.float32)

    def step(self, action):
        self.wind = 0.9 * self.wind + 0.01 * action[0]
        self.state[1] = 0.95 * self.state[1] + 0.2 * action[0] + self.wind
        self.state[0] += 0.2 * self.state[1]
        self.state[2] += 0.01 * self.np_random.normal()
        self.clock += 1
        reward = 1 - abs(float(self.state[0]))
        if self.fault == "NaN" and self.clock == 9:
            self.state[2] = np.nan
        if self.fault == "infinite reward" and self.clock == 5:
            reward = -np.inf
        if self.fault == "raises" and self.clock == 12:
            raise IndexError("off the track")
        terminated, truncated = bool(abs(self.state[0]) > 1), self.clock >= 40
        if self.fault == "resets itself" and (terminated or truncated):
            self.reset()
        return self.observe(), reward, terminated, truncated, {}


class Swarm(gym.vector.VectorEnv):
    """A vector environment on torch, written as a kernel would be."""

    def __init__(self, fault=None, real="same", declared=None, num_envs=12, drag=0.9):
        self.fault, self.real, self.num_envs, self.drag = fault, real, num_envs, drag
        self.metadata = {"autoreset_mode": MODES[declared or real]}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator, self.state = torch.Generator(), torch.zeros(num_envs, 3)
        self.buffers = itertools.cycle([torch.zeros(num_envs, 3) for _ in range(2)])

    def draw(self, restart):
        n = self.num_envs
        draws = torch.rand(n + 2, 3, generator=self.generator) * 0.2 - 0.1
        if self.fault == "fixed start" or (self.fault == "shared noise"):
            return torch.zeros(n, 3)
        if self.fault == "overlap":
            return draws[:, 0].unfold(0, 3, 1).clone()
        if self.fault == "shared component":
            draws[:, 2] = draws[0, 2].item()
        if self.fault == "same restart" and restart:
            return torch.rand(n, 3, generator=torch.Generator().manual_seed(0)) * 0.2 - 0.1
        if self.fault == "one restart" and restart:
            draws[:] = draws[0].clone()
        index = torch.arange(n)
        return draws[{"one stream": 0 * index, "period": index % 4}.get(self.fault, index)]

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.clock = self.draw(False), torch.zeros(self.num_envs)
        self.due = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.state.clone(), {}

    def restart(self, which, truncated):
        fresh = self.draw(True)
        if self.fault == "velocity kept":
            fresh[:, 1] = self.state[:, 1]
        if self.fault == "NaN kept":
            fresh = fresh + 0 * self.state
        self.state = torch.where(which[:, None], fresh, self.state)
        self.clock[truncated if self.fault == "clock kept" else which] = 0

    def step(self, actions):
        noise = torch.randn(self.num_envs, generator=self.generator)
        x, v, z = self.state.T
        v = self.drag * v + 0.3 * actions[:, 0]
        z = z + 0.02 * (noise[0] if self.fault == "shared noise" else noise)
        self.state, self.clock = torch.stack([x + 0.2 * v, v, z], 1), self.clock + 1
        reward, info = 1 + v.abs(), {}
        terminated, truncated = self.state[:, 0].abs() > 1, self.clock >= 30
        if self.real == "next":
            self.restart(self.due, self.due)
            reward, terminated, truncated = (a * ~self.due for a in (reward, terminated, truncated))
            self.due = terminated | truncated
        elif self.real == "same":
            info["final_obs"] = self.state.clone()
            self.restart(terminated | truncated, truncated)
            if self.fault == "final is start":
                info["final_obs"] = self.state.clone()
        obs = (
            next(self.buffers).copy_(self.state) if self.fault == "aliased" else self.state.clone()
        )
        return obs, reward, terminated, truncated, {} if self.fault == "no final" else info


SINGLE_FAULTS = {
    "bounds": "env.space",
    "shape": "env.space",
    "dtype": "env.space",
    "aliased": "env.aliased",
    "reseeds": "env.duplicate",
    "one number": "env.duplicate",
    "global generator": "env.reset",
    "velocity kept": "env.reset",
    "hidden state kept": "env.reset",
    "clock kept": "env.reset",
    "NaN kept": "env.reset",
    "resets itself": "env.autoreset",
    "NaN": "value.nan",
    "infinite reward": "value.inf",
    "raises": "kernel.crash",
}
VECTOR_FAULTS = {
    "one stream": "env.duplicate",
    "period": "env.duplicate",
    "overlap": "env.duplicate",
    "shared component": "env.duplicate",
    "shared noise": "env.duplicate",
    "same restart": "env.duplicate",
    "one restart": "env.duplicate",
    "aliased": "env.aliased",
    "no final": "env.autoreset",
    "final is start": "env.autoreset",
    "velocity kept": "env.reset",
    "clock kept": "env.reset",
    "NaN kept": "env.reset",
}
