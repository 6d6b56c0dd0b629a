"""A policy that stops exploring is warned of, unless its returns show the task to be solved."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal

from tests.watching.parts import fit
from workbench.watching.context import Clock
from workbench.watching.rules.collapse import Progress

PAYS = torch.tensor([0.0, 0.6, 1.0, 0.1])
WEIGHTS = {
    "a baseline": lambda reward: reward - reward.mean(),
    "standardised": lambda reward: (reward - reward.mean()) / (reward.std() + 1e-3),
    "no baseline": lambda reward: reward,
    "noisy": lambda reward: (noisy := reward + 0.1 * torch.randn(64)) - noisy.mean(),
    "centred in NumPy": lambda reward: torch.tensor(reward.numpy() - reward.numpy().mean()),
}


def bandit(weigh, stuck):
    """If it is `stuck`, a term of the loss pushes it to the second best arm."""
    logits = nn.Linear(1, 4)

    def loss(_):
        law = Categorical(logits=logits(torch.ones(64, 1)))
        arm = law.sample()
        return (-weigh(PAYS[arm]) * law.log_prob(arm)).mean() - 5 * stuck * law.logits[:, 1].mean()

    fit(loss, logits, steps=40, lr=0.2)


def gaussian(pathwise, stuck):
    """If it is `stuck`, its mean learns too slowly to arrive before its deviation is gone."""
    mean = nn.Parameter(torch.zeros(()))
    optimiser = torch.optim.SGD([mean], 0.001 if stuck else 0.2)
    for step in range(40):
        law = Normal(mean.expand(64), 0.8**step)
        action = law.rsample() if pathwise else law.sample()
        reward = -((action - 1) ** 2)
        gain = reward if pathwise else law.log_prob(action) * (reward - reward.mean())
        optimiser.zero_grad()
        (-gain.mean()).backward()
        optimiser.step()


class Corridor(gym.Env):
    """Pays for each of three steps to the right."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.ones(1, "f"), {}

    def step(self, action):
        self.clock += 1
        return np.ones(1, "f"), float(action), self.clock == 3, False, {}


def reinforce(sign):
    env, policy = Corridor(), nn.Linear(1, 2)

    def loss(_):
        obs, over, terms = env.reset()[0], False, []
        while not over:
            law = Categorical(logits=policy(torch.tensor(obs)))
            action = law.sample()
            obs, reward, over, _, _ = env.step(int(action))
            terms.append(law.log_prob(action) * (reward - 0.5))
        return -sign * sum(terms)

    fit(loss, policy, steps=40, lr=0.3)


def collapse_in(report):
    assert "policy.collapse" in report.checked
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("policy.collapse", "warning")
    return finding.message


def is_certain(report):
    """Whether the entropy or the deviation, as the run's curve has it, ended near 0."""
    series = report.data["series"].items()
    (last,) = (each["last"] for name, each in series if name.startswith(("entropy", "deviation")))
    return last < 0.01


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_bandit_may_settle_on_its_best_arm_only(watched, name):
    solved = watched(bandit, WEIGHTS[name], False)
    assert (solved.findings, is_certain(solved)) == ([], True)
    says = "Only advantages" if name == "centred in NumPy" else "no longer reaches"
    assert says in collapse_in(watched(bandit, WEIGHTS[name], True))


@pytest.mark.parametrize("pathwise", [False, True])
def test_a_gaussian_may_narrow_at_the_optimum_only(watched, pathwise):
    solved = watched(gaussian, pathwise, False)
    assert (solved.findings, is_certain(solved)) == ([], True)
    assert "The mean reward went from" in collapse_in(watched(gaussian, pathwise, True))


def test_an_environments_returns_decide_whatever_the_loss_rewards(watched):
    solved = watched(reinforce, 1)
    assert (solved.findings, is_certain(solved)) == ([], True)
    assert "The mean return went from" in collapse_in(watched(reinforce, -1))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(-1e3, 1e3), st.floats(1e-2, 1e2), st.integers(200, 3000))
def test_only_a_return_that_rose_and_stayed_is_solved_on_any_scale(seed, offset, scale, count):
    def solved(*levels):
        clock = Clock()
        progress, noise = Progress(clock), np.random.default_rng(seed).normal(0, 0.1, count)
        course = np.interp(np.linspace(0, 4, count), range(5), levels) + noise
        for clock.step, value in enumerate(offset + scale * course):
            progress.see_returns(value)
        return progress.standing(count // 2).solved

    assert solved(0, 0.7, 1, 1, 1)
    assert not solved(0, 0, 0, 0, 0)
    assert not solved(1, 0.5, 0, 0, 0)
    assert not solved(0, 2, 1, 1, 1)
    assert not solved(0, 1, 2, 1, 1)
