"""Playing fresh episodes with a policy, apart from its training."""

from collections.abc import Iterator
from typing import Any

import torch

from workbench.envs.registry import make_env
from workbench.samplers.categorical import Sampler

_OTHER_SEED = 0x9E3779B97F4A7C15  # so that no episode was met in training


def mean_return(agent: Any, episodes: int) -> float:
    """Each copy plays exactly one episode, so short ones are not counted more often."""
    total = sum(rewards.sum() for _, rewards in _play(agent, episodes))
    return float(total) / episodes


def record_episode(agent: Any) -> list[list[float]]:
    """The observation after each step of one episode."""
    frames = torch.cat([obs for obs, _ in _play(agent, 1)])
    return frames.double().round(decimals=4).tolist()


@torch.no_grad()
def _play(agent: Any, copies: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Actions are sampled, as in training. Rewards after a copy's first episode are zeroed."""
    seed, device = agent.settings.seed ^ _OTHER_SEED, agent.target.name
    env, sampler = make_env(agent.settings.env, copies, seed, device), Sampler(seed, device)
    obs, _ = env.reset()
    playing = torch.ones(copies, dtype=torch.bool, device=obs.device)
    while playing.any():
        obs, rewards, _, _, info = env.step(sampler.sample(logits=agent.policy(obs)))
        yield info["final_obs"], rewards * playing
        playing &= ~info["_final_obs"]
