"""Samplers that go wrong on one exact uniform, and their healthy twins.

Each family takes the source of its uniforms, so that one fault is tried with every generator.
"""

import math
import random
from functools import partial

import numpy as np
import torch
from numpy.random import random_sample
from torch import rand
from torch.distributions import Exponential, Gumbel, Uniform

at_import = np.random.default_rng(0)
torch_generator = torch.Generator().manual_seed(0)


class Agent:
    def __init__(self):
        self.state = np.random.RandomState(1)


agent = Agent()


def one_by_one(draw, shape):
    return [draw() for _ in range(math.prod(shape))]


UNIFORMS = {
    "torch.rand": lambda shape: rand(shape),
    "torch.rand, own generator": lambda shape: torch.rand(shape, generator=torch_generator),
    "torch.rand, float64": lambda shape: torch.rand(shape, dtype=torch.float64),
    "torch.rand, float16": lambda shape: torch.rand(shape, dtype=torch.float16),
    "torch.rand, bfloat16": lambda shape: torch.rand(shape, dtype=torch.bfloat16),
    "torch.rand, for a GPU": lambda shape: torch.rand(shape, device="cuda").cpu(),
    "torch.rand, Uniform": lambda shape: Uniform(0.0, 1.0).sample(shape),
    "torch.rand_like": lambda shape: torch.rand_like(torch.empty(shape)),
    "uniform_": lambda shape: torch.empty(shape[::-1]).permute(2, 1, 0).uniform_(0, 2) / 2,
    "np.random.rand": lambda shape: np.random.rand(*shape),
    "np.random.random": lambda shape: np.random.random(shape),
    "np.random.random_sample": lambda shape: random_sample(size=shape),
    "np.random.uniform": lambda shape: np.random.uniform(high=np.ones(shape)),
    "Generator.random": lambda shape: at_import.random(shape, np.float32),
    "Generator.uniform": lambda shape: np.random.default_rng(random.getrandbits(64)).uniform(
        size=shape
    ),
    "RandomState.rand": lambda shape: agent.state.rand(*shape),
    "random.random": lambda shape: one_by_one(random.random, shape),
    "random.uniform": lambda shape: one_by_one(partial(random.uniform, 0, 1), shape),
}


def _sums_and_point(probs, uniforms):
    shape, sums = (*probs.shape[:2], 1), probs.double().cumsum(-1)
    uniform = torch.as_tensor(uniforms(shape), dtype=torch.float64).reshape(shape)
    return sums, uniform * sums[..., -1:]


def stops_at_zero(probs, uniforms=torch.rand):
    sums, point = _sums_and_point(probs, uniforms)
    return (sums < point).sum(-1)


def passes_zero(probs, uniforms=torch.rand):
    sums, point = _sums_and_point(probs, uniforms)
    return (sums <= point).sum(-1)


def rounds_up_to_one(probs):
    return passes_zero(probs, lambda shape: np.random.random(shape).astype(np.float32))


def falls_back_on_the_first(probs):
    return (torch.rand(*probs.shape[:2], 1) < probs.cumsum(-1)).int().argmax(-1)


def open_intervals(probs):
    sums, point = _sums_and_point(probs, lambda shape: torch.rand(shape).clamp(min=1e-9))
    inside = (sums - probs < point) & (point < sums)
    return torch.where(inside.any(-1), inside.int().argmax(-1), -1)


def reads_past_the_end(probs):
    actions = passes_zero(probs, lambda shape: 1 - torch.rand(shape))
    return actions, probs.gather(-1, actions[..., None]).log()


def never_leaves_zero(probs):
    uniform = torch.rand(*probs.shape[:2], 1)
    while uniform.min() == 0:
        uniform *= 2
    return passes_zero(probs, lambda _: uniform)


def race(probs, exponentials=lambda like: torch.empty_like(like).exponential_()):
    return (probs / torch.as_tensor(exponentials(probs))).argmax(-1)


def gumbel_max(probs, uniforms=torch.rand, epsilon=0.0):
    noise = -(-torch.as_tensor(uniforms(probs.shape)).log()).log()
    return ((probs + epsilon).log() + noise).argmax(-1)


def numpy_choice(probs):
    rows = probs.double().flatten(0, 1).numpy()
    return np.reshape([at_import.choice(len(p), p=p / p.sum()) for p in rows], probs.shape[:2])


def python_choices(probs):
    actions = range(probs.shape[-1])
    return [[random.choices(actions, row)[0] for row in env] for env in probs.tolist()]


HEALTHY = [
    race,
    partial(race, exponentials=lambda like: Exponential(1.0).sample(like.shape)),
    partial(race, exponentials=lambda like: np.random.exponential(size=like.shape)),
    partial(race, exponentials=lambda like: at_import.standard_exponential(like.shape)),
    lambda probs: (probs.log() - torch.empty(probs.shape).exponential_().log()).argmax(-1),
    lambda probs: (probs.log() + Gumbel(0.0, 1.0).sample(probs.shape)).argmax(-1),
    gumbel_max,
    partial(gumbel_max, uniforms=lambda shape: np.random.random(shape), epsilon=1e-10),
    partial(gumbel_max, uniforms=lambda shape: torch.empty(shape).uniform_(1e-10, 1)),
    numpy_choice,
    python_choices,
]


def box_muller(mean, log_std, radius=lambda u: u):
    u, v = torch.rand_like(mean), torch.rand_like(mean)
    return mean + log_std.exp() * (-2 * radius(u).log()).sqrt() * (math.tau * v).cos()


def box_muller_without_zero(mean, log_std):
    return box_muller(mean, log_std, lambda u: 1 - u)
