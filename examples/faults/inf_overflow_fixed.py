"""The repaired twin of inf_overflow.py."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 1)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for step in range(30):
    obs, actions, advantage = torch.randn(32, 4), torch.randn(32, 1), step * torch.randn(32, 1)
    weight = (advantage / 0.01).clamp(max=3).exp()
    loss = (weight * (policy(obs) - actions) ** 2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
