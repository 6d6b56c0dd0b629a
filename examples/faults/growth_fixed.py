"""The repaired twin of growth.py."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Linear(4, 1)
optimiser = torch.optim.SGD(critic.parameters(), lr=0.1)
gamma = 0.9

for _ in range(100):
    obs, next_obs, reward = torch.randn(32, 4), torch.randn(32, 4), torch.ones(32, 1)
    loss = (critic(obs) - (reward + gamma * critic(next_obs).detach())).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
