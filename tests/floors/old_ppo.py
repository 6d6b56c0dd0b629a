"""PPO as people write it for Gymnasium 0.29. Its arguments name the faults to plant.

It prints a digest of its weights, and where its modules came from.
"""

import hashlib
import json
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

FAULTS = sys.argv[1:]
ENVS, STEPS, GAMMA, LAMBDA = 4, 32, 0.97, 0.9


class Scaled(torch.Tensor):
    pass


def make():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=14))


def network(outputs):
    return nn.Sequential(nn.Linear(4, 16), nn.ELU(), nn.Linear(16, outputs))


def roll_out(obs):
    rows = []
    for _ in range(STEPS):
        seen = torch.tensor(obs)
        law = torch.distributions.Categorical(logits=actor(seen))
        action = law.sample()
        obs, reward, terminated, truncated, info = envs.step(action.numpy())
        reward = torch.tensor(reward, dtype=torch.float32)
        for i in np.flatnonzero(truncated & ~terminated):
            reward[i] += GAMMA * critic(torch.tensor(info["final_observation"][i]))[0]
        ended = torch.tensor(terminated | truncated).float()
        rows.append((seen, action, law.log_prob(action), critic(seen)[:, 0], reward, ended))
    return obs, [torch.stack(column) for column in zip(*rows, strict=True)]


def estimate(values, rewards, ended, last):
    advantages, running = torch.zeros_like(rewards), 0
    for t in reversed(range(STEPS)):
        going = torch.ones(ENVS) if "mask" in FAULTS else 1 - ended[t]  # mask
        running = rewards[t] + GAMMA * going * (last + LAMBDA * running) - values[t]  # mask
        advantages[t], last = running, values[t]
    return advantages


def update(seen, action, old, advantage, target):
    law = torch.distributions.Categorical(logits=actor(seen))
    ratio = (law.log_prob(action) - old).exp()
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    entropy = law.entropy().detach() if "detach" in FAULTS else law.entropy()  # detach
    value = critic(seen) if "broadcast" in FAULTS else critic(seen)[:, 0]
    loss = loss - 0.01 * entropy.mean() + (value - target).pow(2).mean()  # broadcast
    optimiser.zero_grad()
    if "clip" in FAULTS:
        clip_grad_norm_(weights, max_norm=0.5)  # clip
    loss.backward()
    if "clip" not in FAULTS:
        clip_grad_norm_(weights, max_norm=0.5)
    optimiser.step()


torch.manual_seed(0)
envs = gym.vector.SyncVectorEnv([make] * ENVS)
actor, critic = network(2), network(1)
weights = [*actor.parameters(), *critic.parameters()]
optimiser = torch.optim.Adam(weights, 1e-3)
assert type(torch.ones(2).as_subclass(Scaled) * 2) is Scaled

obs, _ = envs.reset(seed=0)
for _ in range(5):
    with torch.no_grad():
        obs, (seen, actions, olds, values, rewards, ended) = roll_out(obs)
        advantages = estimate(values, rewards, ended, critic(torch.tensor(obs))[:, 0])
    table = [part.flatten(0, 1) for part in (seen, actions, olds, advantages, advantages + values)]
    for _ in range(3):
        for rows in torch.randperm(ENVS * STEPS).chunk(2):
            update(*(part[rows] for part in table))
if "nan" in FAULTS:
    optimiser.zero_grad()
    (critic(table[0]) - 100).sqrt().mean().backward()  # nan
    optimiser.step()

digest = hashlib.sha256(nn.utils.parameters_to_vector(weights).detach().numpy().tobytes())
tops = {name: module for name, module in sys.modules.items() if "." not in name}
homes = {name: vars(module).get("__file__") for name, module in tops.items() if module}
print(json.dumps({"weights": digest.hexdigest(), "path": sys.path, "modules": homes}))
