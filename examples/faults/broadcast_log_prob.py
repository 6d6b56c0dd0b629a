"""shape.broadcast: A log-probability [B, A] leaks into SAC's target [B, 1]."""

import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(4, 3), nn.Linear(7, 1)
optimiser = torch.optim.Adam(critic.parameters(), lr=1e-3)

for _ in range(30):
    pair, next_obs, reward = torch.randn(32, 7), torch.randn(32, 4), torch.randn(32, 1)
    with torch.no_grad():
        distribution = torch.distributions.Normal(actor(next_obs), 0.5)
        action = distribution.sample()
        log_prob = distribution.log_prob(action)
        soft_value = critic(torch.cat([next_obs, action], 1)) - 0.2 * log_prob  # <- here
    loss = (critic(pair) - (reward + 0.99 * soft_value)).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
