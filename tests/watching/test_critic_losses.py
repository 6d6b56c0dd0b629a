"""A critic's loss with the wrong sign, its atoms' axis, and designs that only look wrong."""

import linecache

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

ATOMS, ROWS = 7, 48


def transitions():
    env = gymnasium.make("CartPole-v1")
    seen, rows = env.reset(seed=0)[0], []
    for action in np.random.randint(2, size=ROWS):
        later, reward, fell, _, _ = env.step(action)
        rows.append((seen, action, np.float32(reward), later, fell))
        seen = env.reset()[0] if fell else later
    return [torch.tensor(np.array(column)) for column in zip(*rows, strict=True)]


def squared(form):
    critic = nn.Linear(4, 2)
    optimiser = torch.optim.Adam(critic.parameters(), 0.05, maximize=form == "ascent")
    if form == "reversed":
        for weight in critic.parameters():
            weight.register_hook(torch.neg)
    seen, actions, rewards, later, fell = transitions()
    for step in range(20):
        with torch.no_grad():
            target = rewards + 0.5 * ~fell * critic(later).amax(1)
        error = (critic(seen).gather(1, actions[:, None])[:, 0] - target).pow(2).mean()
        loss = error if form == "adversary" and step % 4 == 0 else -error  # sign
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def categorical(form):
    critic, atoms, rows = nn.Linear(4, 2 * ATOMS), torch.linspace(0, 6, ATOMS), torch.arange(ROWS)
    optimiser = torch.optim.Adam(critic.parameters(), 0.1)
    seen, actions, rewards, later, fell = transitions()

    def logs(states):
        return critic(states).view(-1, 2, ATOMS).log_softmax(1 if form == "axis" else 2)  # axis

    for _ in range(20):
        with torch.no_grad():
            odds = logs(later).exp()
            odds = odds[rows, (odds @ atoms).argmax(1)]
            moved = (rewards[:, None] + 0.9 * ~fell[:, None] * atoms).clamp(0, 6)
            target = ((1 - (moved[:, None] - atoms[:, None]).abs()).relu() * odds[:, None]).sum(2)
        loss = (target * logs(seen)[rows, actions]).sum(1).mean()  # sign
        optimiser.zero_grad()
        (loss if form == "sign" else -loss).backward()
        optimiser.step()


def slips(report):
    return [
        (f.evidence["slip"], linecache.getline(f.where.file, f.where.line).split()[-1])
        for f in report.findings
        if f.code in ("value.target", "policy.density")
    ]


@pytest.mark.parametrize("script", [squared, categorical])
def test_a_maximised_error_is_blamed_on_its_sign(watched, script):
    assert slips(watched(script, "sign")) == [("maximised", "sign")]


def test_atoms_that_are_normalised_over_the_actions_are_found(watched):
    assert slips(watched(categorical, "axis")) == [("axis", "axis")]


@pytest.mark.parametrize(
    ("script", "form"),
    [(categorical, ""), *((squared, form) for form in ("ascent", "reversed", "adversary"))],
)
def test_an_error_that_is_lowered_in_some_way_is_not_accused(watched, script, form):
    assert slips(watched(script, form)) == []
