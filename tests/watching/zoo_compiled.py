"""A small PPO whose parts can be compiled or captured in the ways that people do it."""

import torch
from torch import nn
from torch.distributions import Normal

ENVS, STEPS, GAMMA, LAMBDA = 8, 4, 0.9, 0.8


class Drift:
    """Points are steered to the origin. A fifth of the episodes end at each step."""

    def reset(self):
        self.state = torch.randn(ENVS, 3)
        return self.state.clone()

    def step(self, action):
        self.state[:, :2] += 0.3 * action.clamp(-1, 1)
        reward, ended = -self.state.norm(dim=1), torch.rand(ENVS) < 0.2
        self.state = torch.where(ended[:, None], torch.randn(ENVS, 3), self.state)
        return self.state.clone(), reward, ended, torch.zeros_like(ended), {}


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return self.actor(obs), self.log_std.exp(), self.critic(obs)


def ppo(wrap, fault="", rollouts=6, kind=torch.optim.Adam):
    """`wrap` has a function for some of policy, gae, loss, update, step and agent.

    Returns all that the run leaves behind. Each fault's line ends with its name.
    """
    env, agent, calls = Drift(), Agent(), torch.zeros(())
    optimiser = kind(agent.parameters(), 1e-2, foreach=True)

    def wrapped(function):
        return wrap.get(getattr(function, "__name__", "agent"), lambda same: same)(function)

    model, step = wrapped(agent), wrapped(optimiser.step)

    @wrapped
    def policy(obs):
        mean, std, value = model(obs)
        action = mean + std * torch.randn_like(mean)
        return action, Normal(mean, std, False).log_prob(action).sum(1), value[:, 0]

    @wrapped
    def gae(rewards, values, ends):
        advantages, later = [], 0
        for t in reversed(range(STEPS)):
            goes_on = 1 - ends[t].float()
            error = rewards[t] + GAMMA * goes_on * values[t + 1] - values[t]
            later = error + GAMMA * LAMBDA * (later if fault == "mask" else goes_on * later)  # mask
            advantages.insert(0, later)
        return torch.stack(advantages)

    @wrapped
    def loss(obs, actions, old, advantages, returns):
        mean, std, value = model(obs)
        new = Normal(mean, std, False).log_prob(actions).sum(1)
        ratio = (old - new if fault == "ratio" else new - old).exp()  # ratio
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
        error = (value if fault == "broadcast" else value[:, 0]) - returns  # broadcast
        return error.pow(2).mean() - (-gain if fault == "sign" else gain)  # sign

    @wrapped
    def update(*batch):
        calls.add_(1)
        if fault != "zero_grad":
            optimiser.zero_grad()
        total = loss(*batch)
        total.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 50.0)
        step()  # zero_grad
        return total.detach()

    obs = env.reset()
    for _ in range(rollouts):
        rows = []
        with torch.no_grad():
            for _ in range(STEPS):
                acted = [part.clone() for part in policy(obs)]
                following, reward, ended, _, _ = env.step(acted[0])
                rows.append((obs, *acted, reward, ended))
                obs = following
            seen, actions, old, values, rewards, ends = map(torch.stack, zip(*rows, strict=True))
            advantages = gae(rewards, torch.cat([values, agent.critic(obs).T]), ends)
        batch = [part.flatten(0, 1) for part in (seen, actions, old, advantages)]
        for _ in range(3):
            update(*batch, (advantages + values).flatten())
    state = [held for each in optimiser.state.values() for held in each.values()]
    return [*agent.parameters(), *state, torch.get_rng_state(), calls]
