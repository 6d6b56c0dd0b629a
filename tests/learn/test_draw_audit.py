"""The audit of a run, on made-up policies that change at every step and depend on earlier draws."""

import pytest
import torch
from gymnasium import spaces

from workbench.learn.ppo.checks import DrawAudit
from workbench.learn.ppo.networks import Heads

STEPS, ENVS, AGENTS, ACTIONS = 8, 24, 5, 6


def audited(draw, seed, rollouts=30, sharpness=3):
    generator = torch.Generator().manual_seed(seed)
    audit, alarms = DrawAudit("", Heads(spaces.Discrete(ACTIONS)), 1), []
    last = torch.zeros(ENVS, AGENTS, 1, dtype=torch.long)
    for _ in range(rollouts):
        tables, actions = [], []
        for _ in range(STEPS):
            # All agents think alike, and like to repeat themselves.
            logits = sharpness * torch.randn(ACTIONS, generator=generator)
            tables.append((logits + 2 * (torch.arange(ACTIONS) == last)).log_softmax(-1))
            noise = torch.rand(ENVS, AGENTS, 1, generator=generator)
            actions.append(last := draw(tables[-1].exp(), noise))
        measured = audit.measure([torch.stack(tables)[..., None, :]], torch.stack(actions))
        alarms.append(audit.add([measured]))
    return [finding.code for finding in audit.findings], max(alarms)


def search(probs, noise):
    return (probs.cumsum(-1)[..., :-1] <= noise * probs.sum(-1, keepdim=True)).sum(-1, True)


@pytest.mark.parametrize("sharpness", [0, 3, 40])
def test_a_healthy_sampler_stays_well_below_the_alarm(sharpness):
    assert max(audited(search, seed, sharpness=sharpness)[1] for seed in range(5)) < 0.6


@pytest.mark.parametrize(
    ("code", "draw"),
    [
        ("sampler.tail", lambda probs, noise: search(probs * (probs > 0.003), noise)),
        ("sampler.bias", lambda probs, noise: search(probs**0.8, noise)),
        ("sampler.bias", lambda probs, noise: search(probs, noise * 0.9)),
        ("sampler.bias", lambda probs, noise: probs.argmax(-1, True)),
        ("stream.duplicate", lambda probs, noise: search(probs, noise[:, :1])),
        ("stream.duplicate", lambda probs, noise: search(probs, noise[:1])),
    ],
)
def test_a_broken_one_is_named(code, draw):
    assert audited(draw, 0, rollouts=90)[0] == [code]


def test_normal_noise_of_the_wrong_width_is_a_bias():
    for width, wanted in ((1, []), (1.1, ["sampler.bias"])):
        audit = DrawAudit("", Heads(spaces.Box(-1, 1, (2,))), 1)
        scores = torch.randn(32, 200, 5, 2, generator=torch.Generator().manual_seed(0))
        audit.add([audit.measure_normal(width * scores)])
        assert [finding.code for finding in audit.findings] == wanted
