"""policy.collapse: The entropy bonus has the wrong sign."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 3)
optimiser = torch.optim.Adam(policy.parameters(), lr=0.1)

for _ in range(120):
    distribution = torch.distributions.Categorical(logits=policy(torch.rand(32, 4)))
    action = distribution.sample()  # <- here
    gain = distribution.log_prob(action) * torch.randn(32)
    loss = -(gain - 0.5 * distribution.entropy()).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
