"""shape.mismatch: The state is features by agents; the network wants agents by features."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(3, 1)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for _ in range(30):
    state = torch.randn(3, 128)
    loss = policy(state).pow(2).mean()  # <- here
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
