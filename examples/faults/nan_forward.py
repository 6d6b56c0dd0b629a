"""value.nan: The last minibatch has one sample, whose deviation is NaN."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 2)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for _ in range(10):
    obs, actions, advantages = torch.randn(65, 4), torch.randint(2, (65,)), torch.randn(65)
    for chosen in torch.randperm(65).split(32):
        advantage = advantages[chosen]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)  # <- here
        log_prob = torch.distributions.Categorical(logits=policy(obs[chosen])).log_prob(
            actions[chosen]
        )
        loss = -(log_prob * advantage).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
