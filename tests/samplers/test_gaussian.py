import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

import workbench
from tests import references


def parameters(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator), torch.rand(shape, generator=generator) - 1.5


def test_the_noise_is_box_muller_on_its_own_words():
    words = references.words(200_000, 5, purpose=2).reshape(-1, 2)
    radius = np.sqrt(-2 * np.log((words[:, 0] + 0.5) / 2**32))
    wanted = radius * np.cos(2 * np.pi * words[:, 1] / 2**32)
    noise, _ = workbench.GaussianSampler(5, "cpu").sample(torch.zeros(100_000, 1), torch.zeros(1))
    np.testing.assert_allclose(noise[:, 0], wanted, atol=3e-5)
    assert stats.kstest(noise[:, 0], "norm").pvalue > 0.001


@pytest.mark.parametrize(
    ("squash", "function", "at_half"),
    [("tanh", torch.tanh, -0.803710), ("softsign", torch.nn.functional.softsign, -0.233008)],
)
def test_squashed_actions_and_densities_agree_with_autograd(squash, function, at_half):
    def density(u, mean, log_std):
        (slope,) = torch.autograd.grad(function(u.requires_grad_()).sum(), u)
        return distributions.Normal(mean, log_std.exp()).log_prob(u) - slope.log()

    zero = torch.zeros(1)
    assert density(zero + 0.5, zero, zero).item() == pytest.approx(at_half, abs=1e-6)
    mean, log_std = parameters(50, 40, 3)
    u = workbench.GaussianSampler(0, "cpu").sample(mean, log_std)[0].double()
    sampler = workbench.GaussianSampler(0, "cpu", squash=squash, low=0.9, high=1.1)
    actions, log_probs = sampler.sample(mean, log_std)
    torch.testing.assert_close(actions, (1 + 0.1 * function(u)).float())
    wanted = (density(u, mean, log_std) - np.log(0.1)).sum(-1)
    torch.testing.assert_close(log_probs, wanted.float(), atol=1e-4, rtol=0)
    actions, log_probs = sampler.sample(mean * 1e4, log_std)
    assert ((actions >= 0.9) & (actions <= 1.1) & log_probs.isfinite()[..., None]).all()


def test_ornstein_uhlenbeck_noise_follows_its_recurrence():
    mean, log_std = parameters(300, 2)
    white = workbench.GaussianSampler(0, "cpu")
    drifting, noise = workbench.GaussianSampler(0, "cpu", theta=2, dt=0.04), 0
    for step in range(30):
        if step == 20:
            noise = drifting.reset() or 0
        plain, plain_log_probs = white.sample(mean, log_std)
        noise = 0.92 * noise + 0.2 * (plain - mean)
        actions, log_probs = drifting.sample(mean, log_std)
        torch.testing.assert_close(actions, mean + noise)
        torch.testing.assert_close(log_probs, plain_log_probs - 2 * np.log(0.2))


def test_the_saved_state_holds_the_noise_as_plain_numbers():
    mean, log_std = parameters(5, 2)
    ours, other = (workbench.GaussianSampler(seed, "cpu", theta=0.1) for seed in (0, 1))
    other.sample(*parameters(3, 3))
    for _ in range(10):
        ours.sample(mean, log_std)
    other.load_state_dict(json.loads(json.dumps(state := ours.state_dict())))
    assert torch.equal(other.sample(mean, log_std)[0], ours.sample(mean, log_std)[0])
    with pytest.raises(ValueError, match="Pass theta"):
        workbench.GaussianSampler(0, "cpu").load_state_dict(state)


def test_a_state_without_noise_starts_it_from_zero():
    mean, log_std = parameters(5, 2)
    used, fresh = (workbench.GaussianSampler(0, "cpu", theta=0.1) for _ in range(2))
    used.sample(mean, log_std)
    used.load_state_dict({"seed": 0, "counter": 0})
    assert torch.equal(used.sample(mean, log_std)[0], fresh.sample(mean, log_std)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": 0.9, "high": 1.1}, "bound only a squashed action"),
        ({"low": -1.0, "high": 1.0}, "bound only a squashed action"),
        ({"high": 2, "theta": 0.1}, "bound only a squashed action"),
        ({"dt": 0.01}, "Pass theta too"),
        ({"squash": "tanh", "low": 1}, "low must be below high"),
        ({"squash": "tanh", "low": 1, "high": 1 + 1e-9}, "in float32"),
        ({"squash": "tanh", "low": np.zeros(2)}, "one number"),
    ],
)
def test_an_option_that_would_not_be_obeyed_is_refused(options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.GaussianSampler(**options)


def test_wrong_input_is_named():
    sampler, (mean, log_std) = workbench.GaussianSampler(0, "cpu"), parameters(4, 3)
    with pytest.raises(ValueError, match="does not broadcast"):
        sampler.sample(mean, log_std.T)
    log_std[2, 1] = torch.nan
    with pytest.raises(ValueError, match=r"log_std\[2, 1\] is NaN"):
        sampler.sample(mean, log_std)
    for options in ({"squash": "sigmoid"}, {"low": 1}, {"theta": 2}):
        with pytest.raises(workbench.WorkbenchError, match=next(iter(options))):
            workbench.GaussianSampler(**options)
