"""DDPG on Pendulum. The agent acts in [-1, 1], and the loop scales that to a torque."""

from copy import deepcopy
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import nn


@dataclass
class Config:
    seed: int = 4
    steps: int = 420
    warmup: int = 200
    batch_size: int = 48
    gamma: float = 0.97
    polyak: float = 0.98
    noise: float = 0.2
    lr: float = 2e-3


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, obs, act):
        return self.layers(torch.cat([obs, act], dim=-1)).squeeze(-1)


class Agent:
    def __init__(self, cfg):
        self.cfg = cfg
        self.mu = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1), nn.Tanh())
        self.q = Critic()
        self.mu_targ = deepcopy(self.mu)
        self.q_targ = deepcopy(self.q)
        self.mu_optim = torch.optim.Adam(self.mu.parameters(), lr=cfg.lr)
        self.q_optim = torch.optim.Adam(self.q.parameters(), lr=cfg.lr)

    @torch.no_grad()
    def act(self, obs):
        return self.mu(torch.as_tensor(obs, dtype=torch.float32)).numpy()

    def critic_loss(self, batch):
        next_q = self.q_targ(batch["obs2"], self.mu_targ(batch["obs2"]))
        backup = batch["rew"] + self.cfg.gamma * (1 - batch["done"]) * next_q
        error = self.q(batch["obs"], batch["act"]) - backup.detach()
        return error.pow(2).mean()

    def actor_loss(self, batch):
        proposal = self.mu(batch["obs"])
        return -self.q(batch["obs"], proposal).mean()

    def update(self, batch):
        self.q_optim.zero_grad()
        self.critic_loss(batch).backward()
        self.q_optim.step()

        self.mu_optim.zero_grad()
        self.actor_loss(batch).backward()
        self.mu_optim.step()

        self.follow(self.mu, self.mu_targ)
        self.follow(self.q, self.q_targ)

    def follow(self, source, target):
        keep = self.cfg.polyak
        for p, p_targ in zip(source.parameters(), target.parameters(), strict=True):
            p_targ.data.copy_(keep * p_targ.data + (1 - keep) * p.data)


def train(cfg):
    torch.manual_seed(cfg.seed)
    rng = np.random.default_rng(cfg.seed)
    env = gym.make("Pendulum-v1", max_episode_steps=25)
    max_torque = float(env.action_space.high[0])
    agent = Agent(cfg)
    data = {key: [] for key in ("obs", "act", "rew", "obs2", "done")}

    obs, _ = env.reset(seed=cfg.seed)
    for t in range(cfg.steps):
        if t < cfg.warmup:
            unit = rng.uniform(-1, 1, size=1)
        else:
            unit = np.clip(agent.act(obs) + rng.normal(0, cfg.noise, size=1), -1, 1)
        torque = (max_torque * unit).astype(np.float32)
        obs2, rew, terminated, truncated, _ = env.step(torque)
        data["obs"].append(obs)
        data["act"].append(unit)
        data["rew"].append(rew)
        data["obs2"].append(obs2)
        data["done"].append(terminated)
        obs = env.reset()[0] if terminated or truncated else obs2

        if t >= cfg.warmup and t % 20 == 0:
            table = {key: np.array(column, np.float32) for key, column in data.items()}
            for _ in range(6):
                idx = rng.integers(len(table["obs"]), size=cfg.batch_size)
                agent.update({key: torch.tensor(column[idx]) for key, column in table.items()})
    return agent


if __name__ == "__main__":
    train(Config())
