"""One-step online actor-critic in a grid world, with one-hot observations and action masks."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SIDE = 4
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
PRIZES = {(3, 3): 1.0, (1, 2): -1.0}


class Grid(gym.Env):
    """A walk ends at the goal or in the pit. Moves off the board are masked."""

    observation_space = gym.spaces.Box(0, 1, (SIDE * SIDE,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def observe(self):
        onto = self.cell + MOVES
        legal = ((onto >= 0) & (onto < SIDE)).all(axis=1)
        return np.eye(SIDE * SIDE, dtype=np.float32)[self.cell @ (SIDE, 1)], {"legal": legal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = np.array([self.np_random.integers(SIDE), self.np_random.integers(2)])
        return self.observe()

    def step(self, action):
        self.cell = np.clip(self.cell + MOVES[action], 0, SIDE - 1)
        place = tuple(self.cell.tolist())
        observation, info = self.observe()
        return observation, PRIZES.get(place, -0.05), place in PRIZES, False, info


class Learner:
    def __init__(self, gamma=0.9):
        self.gamma = gamma
        self.theta = nn.Linear(SIDE * SIDE, 4)
        self.w = nn.Sequential(nn.Linear(SIDE * SIDE, 12), nn.Tanh(), nn.Linear(12, 1))
        self.theta_opt = torch.optim.SGD(self.theta.parameters(), lr=0.3)
        self.w_opt = torch.optim.SGD(self.w.parameters(), lr=0.05)
        self.rng = np.random.default_rng(7)

    def preferences(self, s, legal):
        return self.theta(torch.tensor(s)).masked_fill(~torch.tensor(legal), -1e9)

    def act(self, s, legal):
        p = self.preferences(s, legal).detach().double().softmax(-1).numpy()
        return self.rng.choice(4, p=p)

    def learn(self, s, legal, a, r, s2, over):
        with torch.no_grad():
            v2 = self.w(torch.tensor(s2))
        u = r + (0.0 if over else self.gamma) * v2
        delta = u - self.w(torch.tensor(s))
        self.w_opt.zero_grad()
        (0.5 * delta**2).backward()
        self.w_opt.step()

        log_pi = self.preferences(s, legal).log_softmax(-1)
        actor_loss = -delta.item() * log_pi[a]
        self.theta_opt.zero_grad()
        actor_loss.backward()
        self.theta_opt.step()


def run(steps=200):
    torch.manual_seed(7)
    world = gym.wrappers.TimeLimit(Grid(), 9)
    learner, earned = Learner(), 0.0
    here, info = world.reset(seed=7)
    for _ in range(steps):
        allowed = info["legal"]
        move = learner.act(here, allowed)
        there, reward, terminated, truncated, info = world.step(move)
        learner.learn(here, allowed, move, reward, there, terminated)
        earned += reward
        here = there
        if terminated or truncated:
            here, info = world.reset()
    print("total reward:", earned)


if __name__ == "__main__":
    run()
