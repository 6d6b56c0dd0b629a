"""The repaired twin of grad_rsample.py."""

import torch
from torch import nn

torch.manual_seed(0)
actor = nn.Linear(4, 2)
optimiser = torch.optim.Adam(actor.parameters(), lr=1e-3)

for _ in range(30):
    distribution = torch.distributions.Normal(actor(torch.randn(32, 4)), 0.5)
    action = distribution.sample()
    reward = -action.detach().pow(2).sum(-1)
    loss = -(distribution.log_prob(action).sum(-1) * reward).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
