"""value.target: The end mask is inverted."""

import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
random.seed(0)
env = gym.make("CartPole-v1")
q = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
optimiser = torch.optim.Adam(q.parameters(), lr=1e-3)
buffer = []

obs, _ = env.reset(seed=0)
for step in range(120):
    action = random.randrange(2)
    next_obs, reward, terminated, truncated, _ = env.step(action)
    buffer.append((obs, action, reward, next_obs, terminated))
    obs = next_obs
    if terminated or truncated:
        obs, _ = env.reset()
    if step >= 100:
        columns = zip(*random.sample(buffer, 64), strict=True)
        s, a, r, s2, ended = (torch.tensor(np.array(column)) for column in columns)
        with torch.no_grad():
            target = r.float() + 0.99 * ended * q(s2).amax(1)  # <- here
        loss = nn.functional.mse_loss(q(s).gather(1, a[:, None])[:, 0], target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
