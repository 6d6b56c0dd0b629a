import importlib
import importlib.util
import sys

import numpy as np
import pytest
import torch

import workbench
from tests import references
from workbench.envs.catch import optimal_actions


@pytest.fixture
def bsuite_catch(monkeypatch):
    """bsuite's own class. The package's __init__ is not run: it imports scikit-image."""
    spec = importlib.util.find_spec("bsuite") or pytest.skip("`make test` installs bsuite")
    monkeypatch.setitem(sys.modules, "bsuite", importlib.util.module_from_spec(spec))
    return importlib.import_module("bsuite.environments.catch").Catch


def catch(copies, seed=0, **options):
    env = workbench.make_env("catch", copies, seed, "cpu", **options)
    return env, env.reset()[0]


def test_it_agrees_with_bsuite_step_for_step(bsuite_catch):
    (env, _), theirs, random = catch(2000), bsuite_catch(seed=0), np.random.default_rng(0)
    actions = random.integers(3, size=(2000, 9))
    episodes = [[theirs.reset(), *map(theirs.step, chosen)] for chosen in actions]
    columns = [episode[0].observation[0].argmax() for episode in episodes]
    assert columns[:8] == [4, 0, 3, 3, 3, 1, 3, 2]
    env.state[:, 1] = torch.tensor(columns)
    for step in range(9):
        _, rewards, terminated, truncated, info = env.step(actions[:, step])
        wanted = [episode[step + 1] for episode in episodes]
        assert np.array_equal(info["final_obs"], [each.observation for each in wanted])
        assert rewards.tolist() == [each.reward for each in wanted]
        assert terminated.tolist() == [each.last() and each.discount == 0 for each in wanted]
        assert not truncated.any()


def test_starts_and_noise_follow_the_documented_words():
    def words(launch):
        return references.words(4 * 500, 7, launch, purpose=30).reshape(500, 4).astype(np.int64)

    env, obs = catch(500, seed=7, noise=0.4)
    ball, paddle = words(0)[:, 0] * 5 >> 32, np.full(500, 2)
    assert np.array_equal(obs[:, 0], np.eye(5)[ball])
    for step in range(1, 10):
        _, swap, other, _ = words(step).T
        actions = np.where(((swap >> 9) + 0.5) / 2**23 < 0.4, other * 3 >> 32, step % 3)
        paddle = np.clip(paddle + actions - 1, 0, 4)
        obs, rewards, *_ = env.step(np.full(500, step % 3))
    assert np.array_equal(rewards, np.where(ball == paddle, 1, -1))
    boards = np.zeros((500, 10, 5))
    boards[:, 0], boards[:, 9, 2] = np.eye(5)[words(9)[:, 0] * 5 >> 32], 1
    assert np.array_equal(obs, boards)


@pytest.mark.parametrize(("noise", "exact"), [(0, 1), (0.1, 0.8905), (0.3, 0.647), (0.5, 0.3478)])
def test_the_optimal_policy_earns_the_exact_return(noise, exact):
    env, obs = catch(40_000, noise=noise)
    for _ in range(9):
        obs, rewards, *_ = env.step(optimal_actions(obs))
    assert float(rewards.mean()) == pytest.approx(exact, abs=4 * ((1 - exact**2) / 40_000) ** 0.5)


def test_bad_input_is_named_and_a_wild_state_stays_on_the_board():
    env, _ = catch(4)
    with pytest.raises(workbench.WorkbenchError, match=r"Environment 2 got action 3.*0, 1 and 2"):
        env.step([0, 2, 3, 1])
    with pytest.raises(workbench.WorkbenchError, match="noise must be"):
        catch(4, noise=float("nan"))
    env.state = torch.tensor([[2**31 - 1] * 3, [-(2**31)] * 3, [9, 5, -1], [3, 3, 3]])
    assert env.step([2, 0, 1, 1])[4]["final_obs"].sum((1, 2)).tolist() == [1, 2, 2, 2]


def test_check_env_finds_nothing():
    report = workbench.check_env(lambda: workbench.make_env("catch", 64, 0, "cpu"), steps=300)
    assert (report.verdict, report.findings) == ("pass", [])
