"""DQN written by hand, with networks so small that the watcher's hooks weigh most."""

import hashlib
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

STEPS = int(sys.argv[1])


def network():
    layers = nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    return nn.Sequential(*layers)


torch.manual_seed(0)
rng = np.random.default_rng(0)
q, target_q = network(), network()
optimiser = torch.optim.Adam(q.parameters(), 1e-3)
replay = np.zeros((STEPS, 11), np.float32)
env = gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
for t in range(STEPS):
    # phase: policy
    if rng.random() < 0.1:
        action = int(rng.integers(2))
    else:
        with torch.no_grad():
            action = int(q(torch.as_tensor(obs)).argmax())
    # phase: environment
    next_obs, reward, terminated, truncated, _ = env.step(action)
    # phase: other
    replay[t] = *obs, action, reward, terminated, *next_obs
    # phase: environment
    obs = env.reset()[0] if terminated or truncated else next_obs
    # phase: update
    if t % 500 == 0:
        target_q.load_state_dict(q.state_dict())
        print("step", t)
    if t > 500 and t % 4 == 0:
        rows = torch.as_tensor(replay[rng.integers(t, size=64)])
        with torch.no_grad():
            target = rows[:, 5] + 0.99 * (1 - rows[:, 6]) * target_q(rows[:, 7:]).max(1).values
        value = q(rows[:, :4]).gather(1, rows[:, 4:5].long())[:, 0]
        loss = (value - target).pow(2).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
print(hashlib.sha256(nn.utils.parameters_to_vector(q.parameters()).detach().numpy()).hexdigest())
