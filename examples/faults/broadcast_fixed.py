"""The repaired twin of broadcast.py."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimiser = torch.optim.Adam(critic.parameters(), lr=1e-2)

for _ in range(60):
    obs = torch.randn(64, 4)
    returns = obs.sum(-1)
    values = critic(obs).squeeze(-1)
    loss = (returns - values).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
