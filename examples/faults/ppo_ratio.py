"""ppo.ratio: The rollout masks illegal actions, and the update does not."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
policy = nn.Linear(4, 3)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for _ in range(10):
    obs, advantage = torch.randn(64, 4), torch.randn(64)
    illegal = nn.functional.one_hot(torch.randint(3, (64,)), 3).bool()
    with torch.no_grad():
        distribution = Categorical(logits=policy(obs).masked_fill(illegal, -torch.inf))
        actions = distribution.sample()
        old_log_prob = distribution.log_prob(actions)
    for _ in range(4):
        distribution = Categorical(logits=policy(obs))  # <- here
        ratio = (distribution.log_prob(actions) - old_log_prob).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
