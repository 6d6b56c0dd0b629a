"""The repaired twin of nan_masked_entropy.py."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 3)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)

for _ in range(30):
    obs, advantage = torch.randn(32, 4), torch.randn(32)
    illegal = nn.functional.one_hot(torch.randint(3, (32,)), 3).bool()
    log_probs = policy(obs).masked_fill(illegal, -torch.inf).log_softmax(-1)
    actions = torch.multinomial(log_probs.exp(), 1)
    entropy = -(log_probs.exp() * log_probs.masked_fill(illegal, 0)).sum(-1)
    loss = -(log_probs.gather(1, actions).squeeze(1) * advantage + 0.01 * entropy).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
