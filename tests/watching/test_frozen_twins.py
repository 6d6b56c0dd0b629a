"""A frozen reference, teacher or opponent is no stale target, and hides none."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional

from tests.watching.parts import fit, mlp

STEPS, WORDS = 24, 7


def language_model():
    return nn.Sequential(nn.Embedding(WORDS, 4), nn.Tanh(), nn.Linear(4, WORDS))


def by_log_softmax(model, tokens):
    return (model(tokens[:, :-1]) / 0.7).log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def by_logsumexp(model, tokens):
    logits = model(tokens)[:, :-1]
    totals = torch.stack([row.logsumexp(-1) for row in logits])
    return logits.gather(-1, tokens[:, 1:, None])[..., 0] - totals


def by_cross_entropy(model, tokens):
    logits = model(tokens[:, :-1]).transpose(1, 2)
    return -functional.cross_entropy(logits, tokens[:, 1:], reduction="none")


def penalised(score):
    """As in GRPO. The reference scores the whole rollout, in batches of its own."""

    def loss(model, frozen):
        tokens = torch.randint(WORDS, (6, 5))
        reference = torch.cat([score(frozen, part.clone()) for part in tokens.split(4)])
        rows = torch.randperm(6)[:3]
        own = score(model, tokens[rows])
        gap = reference[rows] - own
        return (0.04 * (gap.exp() - gap - 1) - own * torch.randn(3, 1)).mean()

    return language_model, loss


def in_the_reward(model, frozen):
    """As in RLHF, whose returns are discounted like a target's value."""
    tokens = torch.randint(WORDS, (6, 5))
    own = by_logsumexp(model, tokens)
    rewards = torch.randn(6, 4) - 0.6 * (own.detach() - by_logsumexp(frozen, tokens))
    return -(own[:, 0] * (rewards[:, 0] + 0.95 * rewards[:, 1])).mean()


def gaussian_prior(model, frozen):
    obs, rows = torch.randn(12, 3), torch.randperm(12)[:5]
    own, prior = Normal(model(obs[rows]), 0.5), Normal(frozen(obs)[rows], 0.5)
    return kl_divergence(own, prior).mean() + own.mean.pow(2).mean()


def opponent(model, frozen):
    own, theirs = (Categorical(logits=net(torch.randn(8, 3))) for net in (model, frozen))
    action = own.sample()
    return -(own.log_prob(action) * (action > theirs.sample()).float()).mean()


def q_learning(model, frozen):
    """So few states that each batch, and each batch of next states, holds them all."""
    states, after = torch.randperm(WORDS), torch.randperm(WORDS)
    target = torch.rand(WORDS) + 0.9 * frozen(after).max(1).values * (torch.rand(WORDS) > 0.1)
    return functional.mse_loss(model(states)[:, 0], target)


def soft_q_learning(model, frozen):
    values = frozen(torch.randint(WORDS, (8,)))
    soft = (values.softmax(1) * (values - 0.1 * values.log_softmax(1))).sum(1)
    target = torch.rand(8) + (0.99 * (torch.rand(8) > 0.1)) * soft
    return functional.mse_loss(model(torch.randint(WORDS, (8,)))[:, 0], target)


def one_sequence_for_both(model, frozen):
    """As in recurrent DQN and QMIX."""
    obs = torch.randn(4, 6, 3)
    target = torch.rand(4, 5) + 0.99 * frozen(obs)[:, 1:].amax(2)
    return (model(obs)[:, :-1, 0] - target).pow(2).mean()


def distributional(model, frozen):
    target = frozen(torch.randn(8, 3)).log_softmax(1).exp().roll(1, 1)
    return -(target * model(torch.randn(8, 3)).log_softmax(1)).sum(1).mean()


def small():
    return mlp(3, 3)


def run(make, loss, follows=False):
    model = make()
    frozen = copy.deepcopy(model).requires_grad_(False)

    def loss_of(step):
        if follows and step % 10 == 9:
            frozen.load_state_dict(model.state_dict())
        return loss(model, frozen)

    fit(loss_of, model, steps=STEPS)


REFERENCES = {
    "log_softmax": penalised(by_log_softmax),
    "logsumexp": penalised(by_logsumexp),
    "cross_entropy": penalised(by_cross_entropy),
    "in the reward": (language_model, in_the_reward),
    "Gaussian prior": (small, gaussian_prior),
    "opponent": (small, opponent),
}
TARGETS = {
    "few states": (language_model, q_learning),
    "soft": (language_model, soft_q_learning),
    "one sequence": (small, one_sequence_for_both),
    "distributional": (small, distributional),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_frozen_reference_is_left_in_peace(watched, name):
    report = watched(run, *REFERENCES[name])
    assert (report.findings, "target.stale" in report.checked) == ([], True)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_that_never_moves_is_a_warning(watched, name):
    (finding,) = watched(run, *TARGETS[name]).findings
    assert (finding.code, finding.severity) == ("target.stale", "warning")
    assert watched(run, *TARGETS[name], True).findings == []


def test_a_reference_does_not_hide_a_target_beside_it(watched):
    def script():
        policy, critic = language_model(), small()
        reference, slow = (copy.deepcopy(net).requires_grad_(False) for net in (policy, critic))

        def loss(_):
            return in_the_reward(policy, reference) + one_sequence_for_both(critic, slow)

        fit(loss, policy, critic, steps=STEPS)

    (finding,) = watched(script).findings
    assert (finding.code, finding.evidence["target"]) == ("target.stale", "slow")
