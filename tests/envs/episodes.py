"""Short episodes of the multi-agent environments, for comparing targets."""

import torch

KERNEL_ENVS = {
    "tag-grid": {"taggers": 3, "size": 3, "episode_steps": 3, "full_view": False},
    "tag-continuous": {"taggers": 2, "runners": 7, "neighbours": 3, "episode_steps": 3, "size": 1},
    "rbc": {"consumers": 9, "firms": 2, "episode_steps": 3, "start_stock": 20, "digits": 3},
}


def _tensors(value):
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
    elif torch.is_tensor(value):
        yield value.cpu()


def episodes(env, steps, seed=0):
    """Every tensor that it returns under seeded random actions."""
    env.action_space.seed(seed)
    yield from _tensors(env.reset())
    for _ in range(steps):
        yield from _tensors(env.step(env.action_space.sample()))
    env.check()
