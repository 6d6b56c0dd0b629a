"""The repaired twin of target_stale.py."""

import copy

import torch
from torch import nn

torch.manual_seed(0)
online = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
target = copy.deepcopy(online).requires_grad_(False)
optimiser = torch.optim.Adam(online.parameters(), lr=1e-3)

for step in range(60):
    obs, next_obs, reward = torch.randn(32, 4), torch.randn(32, 4), torch.randn(32, 1)
    loss = nn.functional.mse_loss(online(obs), reward + 0.9 * target(next_obs))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 9:
        target.load_state_dict(online.state_dict())
