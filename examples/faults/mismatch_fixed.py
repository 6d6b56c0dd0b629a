"""The repaired twin of mismatch.py."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(3, 1)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for _ in range(30):
    state = torch.randn(3, 128)
    loss = policy(state.T).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
