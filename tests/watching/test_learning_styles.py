"""Ways to write a trainer that are easily misread, each healthy and with one fault."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from tests.watching.parts import serious


def blamed_text(finding, function):
    lines, first = inspect.getsourcelines(function)
    return lines[finding.where.line - first]


def encoded_in_numpy(mask_inverted):
    """The network sees only the cells in which the agent did not act at random."""
    torch.manual_seed(0)
    rng, code = np.random.default_rng(0), np.eye(16, dtype=np.float32)
    lake, q = gym.make("FrozenLake-v1", is_slippery=False), nn.Linear(16, 4)
    optimiser, rows, cell = torch.optim.SGD(q.parameters(), 0.1), [], lake.reset(seed=0)[0]
    for step in range(300):
        is_random = rng.random() < 0.5
        action = rng.integers(4) if is_random else q(torch.from_numpy(code[cell])).argmax()
        after, reward, ended, cut, _ = lake.step(int(action))
        rows.append((code[cell], int(action), reward - 0.1, code[after], ended))
        cell = lake.reset()[0] if ended or cut else after
        if step > 100 and step % 8 == 0:
            drawn = [rows[i] for i in rng.integers(len(rows), size=32)]
            s, a, r, s2, d = (torch.tensor(np.array(part)) for part in zip(*drawn, strict=True))
            target = r.float() + 0.9 * (d == mask_inverted) * q(s2).detach().amax(1)
            loss = (q(s)[torch.arange(32), a] - target).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


def joined_critics(fault):
    """Both critics' values are one tensor, and every pass goes through one helper."""
    torch.manual_seed(0)
    rng, env = np.random.default_rng(0), gym.make("Pendulum-v1")
    actor = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
    critics = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)) for _ in range(2))
    of_actor, of_critics = (torch.optim.Adam(net.parameters()) for net in (actor, critics))

    def ask(states, actions):
        return torch.cat([critic(torch.cat([states, actions], 1)) for critic in critics], 1)

    def learn(s, a, r, s2):
        with torch.no_grad():
            ahead = ask(s if fault == "present" else s2, actor(s2)).amin(1, keepdim=True)
        of_critics.zero_grad()
        (ask(s, a) - (r + 0.9 * ahead)).square().mean().backward()
        of_critics.step()
        of_actor.zero_grad()
        (-ask(s, actor(s)).mean()).backward()
        of_actor.step()

    store = [np.zeros((600, width), np.float32) for width in (3, 1, 1, 3)]
    state = env.reset(seed=0)[0]
    for step in range(160):
        action = actor(torch.from_numpy(state)).detach().numpy() + rng.normal(0, 0.2, 1)
        action = action.clip(-1, 1).astype(np.float32)
        after, reward, *_ = env.step(2 * action)
        store[0][step], store[2][step], store[3][step] = state, reward, after
        store[1][step] = 2 * action if fault == "scale" else action
        state = after
        if step > 60 and step % 4 == 0:
            slots = rng.integers(600 if fault == "unfilled" else step, size=32)
            learn(*(torch.from_numpy(column[slots]) for column in store))


def test_cells_that_are_encoded_in_numpy_are_known_at_every_visit(watched):
    report = watched(encoded_in_numpy, False)
    assert serious(report) == []
    assert report.data["learning"]["target"]["gamma"] == pytest.approx(0.9)
    assert report.data["learning"]["target"]["steps"] == 1


def test_an_inverted_mask_is_found_among_such_cells(watched):
    assert watched(encoded_in_numpy, True).findings[0].evidence["slip"] == "mask-inverted"


def test_joined_critics_are_not_taken_for_an_action(watched):
    report = watched(joined_critics, None)
    assert serious(report) == []
    assert not {"data.misaligned", "data.action-scale"} & report.not_checked.keys()


@pytest.mark.parametrize(
    ("fault", "code", "text"),
    [
        ("present", "value.target", "ahead = "),
        ("scale", "data.action-scale", "store[1][step] = "),
        ("unfilled", "data.unreal", "slots = "),
    ],
)
def test_a_fault_beside_joined_critics_is_blamed_outside_the_helper(watched, fault, code, text):
    finding = watched(joined_critics, fault).findings[0]
    assert finding.code == code
    assert text in blamed_text(finding, joined_critics)
