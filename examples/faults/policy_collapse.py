"""policy.collapse: The learning rate is far too high, and there is no entropy bonus."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 3)
optimiser = torch.optim.Adam(policy.parameters(), lr=1.0)

for _ in range(120):
    distribution = torch.distributions.Categorical(logits=policy(torch.rand(32, 4)))
    action = distribution.sample()  # <- here
    gain = distribution.log_prob(action) * torch.randn(32)
    loss = -gain.mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
