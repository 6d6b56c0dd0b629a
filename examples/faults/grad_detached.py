"""grad.missing: Values that are detached for the advantage are reused in the critic's loss."""

import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)

for _ in range(30):
    obs, returns = torch.randn(32, 4), torch.randn(32)
    distribution = torch.distributions.Categorical(logits=actor(obs))
    log_prob = distribution.log_prob(distribution.sample())
    advantage = returns - critic(obs).squeeze(-1).detach()  # <- here
    loss = (advantage**2 - log_prob * advantage).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
