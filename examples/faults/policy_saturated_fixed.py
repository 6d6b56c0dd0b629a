"""The repaired twin of policy_saturated.py."""

import torch
from torch import nn

torch.manual_seed(0)
actor = nn.Linear(4, 2)
optimiser = torch.optim.Adam(actor.parameters(), lr=1e-3)

for _ in range(60):
    pressure = 1000 * torch.randn(32, 4)
    distribution = torch.distributions.Normal(actor(pressure / 1000), 0.3)
    action = distribution.rsample().tanh()
    loss = (action - 0.2).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
