import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench
from tests import references
from tests.support import SEEDED
from workbench.envs.wall import optimal_actions, stress_ratio


def wall(nodes=8, seed=0, **options):
    env = workbench.make_env("wall", nodes, seed, "cpu", **options)
    return env, env.reset()[0]


def normal(first, second):
    return np.sqrt(-2 * np.log((first + 0.5) / 2**32)) * np.cos(2 * np.pi * second / 2**32)


def start(words):
    z, height = 2 ** (2 * words[:, 0] / 2**32 - 1), 5 + 2 * words[:, 1] / 2**32
    return z, height, normal(words[:, 2], words[:, 3])


def observe(z, height, x):
    q = z**-0.5
    return np.stack([q * (height / 0.41 + 5.2 + x), q * (1 / 0.41 + x / 4), height - np.log(q)], 1)


def test_it_agrees_with_numpy_across_resets():
    nodes, seed = 301, 2**40 + 3
    env, obs = wall(nodes, seed)
    z, height, x = start(references.words(4 * nodes, seed, 0, 20).reshape(nodes, 4))
    np.testing.assert_allclose(obs, observe(z, height, x), rtol=2e-5)
    drift = np.random.default_rng(0).uniform(0.85, 1.15, nodes)  # reaches both clips
    for step in range(1, 70):
        words = references.words(8 * nodes, seed, step, 20).reshape(nodes, 8)
        obs, rewards, terminated, truncated, info = env.step(drift[:, None])
        z = np.clip(z * np.clip(drift, 0.9, 1.1), 0.25, 4)
        x = 0.9 * x + np.sqrt(0.19) * normal(words[:, 4], words[:, 5])
        np.testing.assert_allclose(rewards, -abs(z - 1), atol=2e-5)
        np.testing.assert_allclose(info["final_obs"], observe(z, height, x), rtol=5e-5)
        assert not terminated.any()
        assert truncated.tolist() == info["_final_obs"].tolist() == [step % 32 == 0] * nodes
        if step % 32 == 0:
            z, height, x = start(words)
        np.testing.assert_allclose(obs, observe(z, height, x), rtol=5e-5)


@pytest.mark.parametrize(
    ("policy", "expected", "within"),
    [
        (optimal_actions, -0.641, 0.02),
        (lambda obs: (obs[:, :1] / (obs[:, 2:] / 0.41 + 5.2)) ** 2, -2.73, 0.05),
        (lambda obs: torch.ones(len(obs), 1), -11.54, 0.25),
    ],
)
def test_known_policies_earn_their_known_returns(policy, expected, within):
    (env, obs), total = wall(11_664), 0
    for _ in range(32):
        obs, rewards, *_ = env.step(policy(obs))
        total += float(rewards.mean())
    assert total == pytest.approx(expected, abs=within)


@SEEDED
@given(st.integers(0, 2**64 - 1), st.floats(-1e30, 1e30), st.integers(0, 31))
def test_observations_determine_the_stress(seed, action, steps):
    env, obs = wall(5, seed)
    for _ in range(steps):
        obs, *_ = env.step(torch.full((5, 1), action))
    torch.testing.assert_close(stress_ratio(obs), env.state[:, 0], rtol=1e-4, atol=0)


def test_a_bad_action_is_refused_and_nothing_moves():
    env, _ = wall()
    before, actions = env.state.clone(), torch.ones(8, 1)
    actions[5] = torch.nan
    with pytest.raises(workbench.WorkbenchError, match=r"Environment 5 .*NaN"):
        env.step(actions)
    with pytest.raises(workbench.WorkbenchError, match=r"\[8\]; expected \[8, 1\]"):
        env.step(torch.ones(8))
    assert torch.equal(env.state, before)


def test_check_env_finds_nothing():
    report = workbench.check_env(lambda: workbench.make_env("wall", 64, 0, "cpu"), steps=100)
    assert (report.verdict, report.findings) == ("pass", [])
