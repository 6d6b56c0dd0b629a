"""value.nan: The loss is finite, but `where` passes NaN back through the branch it did not take."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimiser = torch.optim.Adam(critic.parameters(), lr=1e-3)

for _ in range(30):
    obs, returns = torch.randn(32, 4), torch.randn(32)
    value = critic(obs).squeeze(-1)
    squashed = torch.where(value > 0, value.sqrt(), value)  # <- here
    loss = (squashed - returns).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
