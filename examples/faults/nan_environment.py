"""value.nan: A wrapper takes the logarithm of a negative velocity. The policy crashes on it."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class LogVelocity(gym.ObservationWrapper):
    def observation(self, obs):
        obs = obs.copy()
        obs[1] = np.log(obs[1] + 0.3)  # <- here
        return obs


envs = gym.vector.SyncVectorEnv([lambda: LogVelocity(gym.make("CartPole-v1"))] * 4)
policy = nn.Linear(4, 2)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-3)
obs, _ = envs.reset(seed=0)

for _ in range(100):
    distribution = torch.distributions.Categorical(logits=policy(torch.as_tensor(obs)))
    actions = distribution.sample()
    obs, _, fell, _, _ = envs.step(actions.numpy())
    loss = (distribution.log_prob(actions) * torch.as_tensor(fell)).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
