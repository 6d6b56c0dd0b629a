"""shape.broadcast: [B] minus [B, 1]: the critic learns the mean return, whatever it sees."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimiser = torch.optim.Adam(critic.parameters(), lr=1e-2)

for _ in range(60):
    obs = torch.randn(64, 4)
    returns = obs.sum(-1)
    values = critic(obs)
    loss = (returns - values).pow(2).mean()  # <- here
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
