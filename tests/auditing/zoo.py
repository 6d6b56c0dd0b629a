"""Samplers as people write them: healthy ones, and broken ones unlike the gallery's."""

import itertools
import math

import numpy as np
import torch
from torch.distributions import Categorical, Normal

rng = np.random.default_rng(0)
calls = itertools.count()


def pick(probs, uniform):
    ends = probs.cumsum(-1)
    return (ends <= uniform[..., None] * ends[..., -1:]).sum(-1)


def rand(probs):
    return torch.rand(probs.shape[:-1])


def categorical(probs):
    distribution = Categorical(probs)
    actions = distribution.sample()
    return actions, distribution.log_prob(actions)


def multinomial(probs):
    return torch.multinomial(probs.flatten(0, 1), 1).view(*probs.shape[:2], 1)


def gumbel_max(probs):
    return (probs.log() - (-torch.rand_like(probs).log()).log()).argmax(-1)


def with_numpy(probs):
    ends = np.asarray(probs, dtype=np.float64).cumsum(-1)
    return (ends > np.random.random((*probs.shape[:2], 1)) * ends[..., -1:]).argmax(-1)


def numpy_multinomial(probs):
    rows = probs.astype(np.float64)
    return rng.multinomial(1, rows / rows.sum(-1, keepdims=True)).argmax(-1).astype(np.float32)


def masked_logits(logits, mask):
    distribution = Categorical(logits=logits.masked_fill(~mask, -1e9))
    actions = distribution.sample()
    return actions, distribution.log_prob(actions)


def rounding_goes_to_the_last_possible(probs):
    last = (probs > 0).cumsum(-1).argmax(-1)
    return torch.minimum((probs.cumsum(-1) <= rand(probs)[..., None]).sum(-1), last)


def probs_as_logits(probs):
    return Categorical(logits=probs).sample()


def warm(probs):
    return Categorical(probs ** (1 / 1.2)).sample()


def rolled(probs):
    return (pick(probs, rand(probs)) + 1) % probs.shape[-1]


def first_environments_rows(probs):
    return pick(probs[:1].expand_as(probs), rand(probs))


def gumbel_with_the_wrong_sign(probs):
    return (probs.log() + (-torch.rand_like(probs).log()).log()).argmax(-1)


def skewed_uniform(probs):
    return pick(probs, rand(probs) ** 1.3)


def counts_from_one(probs):
    return pick(probs, rand(probs)) + 1


def clamps_to_the_last(probs):
    return (probs.cumsum(-1) <= rand(probs)[..., None]).sum(-1).clamp(max=probs.shape[-1] - 1)


def rarely_the_least_likely(probs):
    return torch.where(rand(probs) < 1e-4, probs.argmin(-1), pick(probs, rand(probs)))


def forgets_the_mask(probs, mask):
    return pick(probs, rand(probs))


def drops_small_probabilities(probs):
    return pick(probs * (probs > 1e-4), rand(probs))


def half_precision_gumbel(probs):
    uniform = torch.rand(probs.shape, dtype=torch.bfloat16).float().clamp(min=1e-9)
    return (probs.log() - (-uniform.log()).log()).argmax(-1)


def reads_raw_memory(probs):
    packed = probs.as_strided(probs.shape, torch.empty(probs.shape).stride())
    return pick(packed, rand(probs))


def one_uniform_per_environment(probs):
    return pick(probs, torch.rand(len(probs), 1).expand(probs.shape[:2]))


def wraps_at_1024_agents(probs):
    envs, agents, _ = probs.shape
    return pick(probs, torch.rand(envs, 1024)[:, torch.arange(agents) % 1024])


def reseeds(probs):
    return pick(probs, torch.rand(probs.shape[:2], generator=torch.Generator().manual_seed(1)))


def seeds_with_environment_plus_step(probs):
    step = next(calls)
    rows = [np.random.default_rng(env + step).random(probs.shape[1]) for env in range(len(probs))]
    return pick(probs, torch.tensor(np.array(rows)))


def counter_wraps(probs):
    generator = torch.Generator().manual_seed(next(calls) % 256)
    return pick(probs, torch.rand(probs.shape[:2], generator=generator))


def antithetic(probs):
    uniform = rand(probs).double()
    uniform[1::2] = 1 - uniform[:-1:2] - 1e-12
    return pick(probs, uniform)


def common_noise(probs):
    normal = 0.2 * torch.randn(()) + math.sqrt(0.96) * torch.randn(probs.shape[:2])
    return pick(probs, torch.special.ndtr(normal.double()))


states = {}


def lcg_seeded_by_index(probs):
    shape = probs.shape[:2]
    state = states.get(("lcg", shape), torch.arange(shape.numel()).view(shape))
    states["lcg", shape] = state = (state * 1664525 + 1013904223) % 2**32
    return pick(probs, state.double() / 2**32)


def sticky(probs):
    before = states.get(("sticky", probs.shape), rand(probs))
    states["sticky", probs.shape] = now = torch.where(rand(probs) < 0.8, before, rand(probs))
    return pick(probs, now)


def logit_for_log_prob(logits):
    actions = Categorical(logits=logits).sample()
    return actions, logits.gather(-1, actions[..., None]) + 0.1


def gaussian(mean, log_std):
    distribution = Normal(mean, log_std.exp())
    actions = distribution.sample()
    return actions, distribution.log_prob(actions).sum(-1)


def squashed(mean, log_std, times=1, low=-1.0, high=1.0):
    u, log_prob = gaussian(mean, log_std)
    y = u.tanh()
    action = low + (y + 1) / 2 * (high - low)
    return action, log_prob - times * torch.log(1 - y**2 + 1e-6).sum(-1)


def drifting(mean, log_std, theta=0.15):
    noise = states.get(mean.shape, 0)
    states[mean.shape] = noise = noise - theta * noise + log_std.exp() * torch.randn_like(mean)
    return mean + noise


def variance_for_deviation(mean, log_std):
    return mean + (2 * log_std).exp() * torch.randn_like(mean)


def ignores_the_mean(mean, log_std):
    return log_std.exp() * torch.randn_like(mean)


def truncated_noise(mean, log_std):
    return mean + log_std.exp() * torch.nn.init.trunc_normal_(torch.empty_like(mean), a=-3, b=3)


def one_noise_for_all_components(mean, log_std):
    return mean + log_std.exp() * torch.randn(*mean.shape[:2], 1)


def not_summed(mean, log_std):
    actions, _ = gaussian(mean, log_std)
    return actions, Normal(mean, log_std.exp()).log_prob(actions)


def clipped(mean, log_std):
    actions, log_prob = gaussian(mean, log_std)
    return actions.clamp(-1, 1), log_prob
