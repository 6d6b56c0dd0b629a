"""A vector of random walks, stepped by a Numba kernel on torch tensors."""

import gymnasium as gym
import numpy as np
import torch
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

BLOCK = 32


@cuda.jit
def start(states, places):
    i = cuda.grid(1)
    if i < len(places):
        places[i] = xoroshiro128p_uniform_float32(states, i) - 0.5


@cuda.jit
def walk(states, places, actions, rewards, ended):
    i = cuda.grid(1)
    if i >= len(ended):
        return
    if ended[i]:
        places[i] = xoroshiro128p_uniform_float32(states, i) - 0.5
        rewards[i], ended[i] = 0, False
    else:
        places[i] += 0.25 * (2 * actions[i] - 1)
        rewards[i], ended[i] = places[i], abs(places[i]) > 1


class Walk(gym.vector.VectorEnv):
    single_observation_space = gym.spaces.Box(-2, 2, (1,), np.float32)
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs, self.blocks = num_envs, -(-num_envs // BLOCK)
        self.states = create_xoroshiro128p_states(num_envs, seed=0)
        self.places = torch.empty(num_envs, device="cuda")
        self.ended = torch.zeros(num_envs, dtype=torch.bool, device="cuda")

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.states = create_xoroshiro128p_states(self.num_envs, seed=seed)
        start[self.blocks, BLOCK](self.states, self.places)
        self.ended.zero_()
        return self.places[:, None].clone(), {}

    def step(self, actions):
        assert actions.is_cuda
        rewards = torch.empty_like(self.places)
        walk[self.blocks, BLOCK](self.states, self.places, actions, rewards, self.ended)
        never = torch.zeros_like(self.ended)
        return self.places[:, None].clone(), rewards, self.ended.clone(), never, {}
