"""The repaired twin of nan_optimiser.py."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)).half()
optimiser = torch.optim.Adam(critic.parameters(), lr=1e-3, eps=1e-3)

for _ in range(30):
    obs, returns = torch.randn(32, 4).half(), torch.randn(32)
    obs[:, 3] = 0  # a sensor that is switched off
    loss = (critic(obs).squeeze(-1).float() - returns).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
