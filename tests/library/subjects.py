"""Every kind of public object that has state, and a way to play each for a few calls."""

from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.utils._pytree import tree_leaves

import workbench


class Drifters(workbench.KernelEnv):
    """A user's environment, with arrays of several types and attributes of its own."""

    source = Path(__file__).with_name("drifters.cu")

    def __init__(self, num_envs, seed, copy=True):
        super().__init__(
            num_envs,
            seed,
            "cpu",
            observation_space=spaces.Box(-np.inf, np.inf, (2,)),
            action_space=spaces.Box(-1, 1, (1,)),
            state={"place": (float, 2), "odd": bool, "total": torch.float64},
            constants={"wind": [0.1, -0.2]},
            max_episode_steps=4,
            copy=copy,
        )
        self.total, self.height, self.calls = self.state["total"], self.state["place"][:, 1], 0

    def step(self, actions):
        self.calls += 1
        self.height *= 0.5
        obs, reward, *rest = super().step(actions)
        return obs, reward + self.calls + self.total, *rest


class OwnPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 6).view(3, 2))

    def forward(self, states):
        return (states @ self.weight).chunk(2, -1)


def _env(name, **options):
    return lambda seed: workbench.make_env(name, 5, seed, "cpu", **options)


def _agent(seed, policy=None):
    sizes = {"hidden": 8, "batch_size": 8, "min_buffer_size": 8, "buffer_size": 20, "nstep": 2}
    return workbench.SAC(3, 1, seed=seed, device="cpu", policy=policy, **sizes)


MAKERS = {
    "sampler": lambda seed: workbench.Sampler(seed, "cpu"),
    "gaussian": lambda seed: workbench.GaussianSampler(seed, "cpu", squash="tanh", high=3),
    "ou": lambda seed: workbench.GaussianSampler(seed, "cpu", theta=0.1),
    "cartpole": _env("cartpole", max_episode_steps=3),
    "cartpole-reusing": _env("cartpole", max_episode_steps=3, copy=False),
    "catch": _env("catch", noise=0.9),
    "wall-reusing": _env("wall", copy=False),
    "own": lambda seed: Drifters(5, seed),
    "own-reusing": lambda seed: Drifters(5, seed, copy=False),
    "sac": _agent,
    "sac-own-policy": lambda seed: _agent(seed, OwnPolicy()),
}
WITHOUT_NOISE = {"tag": _env("tag-grid"), "economy": _env("rbc-small", copy=False)}
VALUES = torch.linspace(0.1, 1, 60).view(20, 3)


def used(name, seed=0):
    subject = (MAKERS | WITHOUT_NOISE)[name](seed)
    play(subject, start=True)
    return subject


def play(subject, start=False, calls=4):
    """All that it returns, as bytes."""
    results = []
    if start and hasattr(subject, "step"):
        results += _bytes(subject.reset())
    for _ in range(calls):
        results += _bytes(call(subject, VALUES))
    return b"".join(results)


def call(subject, values):
    """One use, whose input comes from `values` [20, 3]."""
    if isinstance(subject, workbench.Sampler):
        return subject.sample(values)
    if isinstance(subject, workbench.GaussianSampler):
        return subject.sample(values, -values)
    if isinstance(subject, workbench.SAC):
        states = values[:4]
        actions = subject.explore(states)
        subject.store(states, actions, states + actions, actions[:, 0], False)
        return actions, subject.train() if subject.ready else {}
    space = subject.action_space
    if isinstance(space, spaces.Dict):
        return subject.step({role: _actions(part, values) for role, part in space.items()})
    return subject.step(_actions(space, values))


def _actions(space, values):
    ones = values[-1, -1].expand(space.shape)
    return ones if space.dtype.kind == "f" else ones.int()


def _bytes(results):
    return [torch.as_tensor(leaf).clone().numpy().tobytes() for leaf in tree_leaves(results)]


def play_all(subjects):
    return {name: play(subject) for name, subject in subjects.items()}


def send_results(subjects, pipe):
    pipe.send(play_all(subjects))
