import numpy as np
import pytest
import torch

from tests import references
from workbench.cuda.devices import cpu_target
from workbench.errors import SettingError
from workbench.learn.ppo import PPO
from workbench.learn.returns import advantages, finished_returns
from workbench.settings.training import TrainSettings


def agent(**values):
    return PPO(TrainSettings.from_values({"device": "cpu", **values}))


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.99, 0.95), (1, 1), (0.9, 0)])
def test_advantages_equal_their_definition(gamma, gae_lambda):
    random = np.random.default_rng(0)
    arrays = [
        *random.normal(size=(3, 40, 150)).astype(np.float32),
        *(random.random((2, 40, 150)) < 0.1),
    ]
    ours = advantages(cpu_target(), *map(torch.from_numpy, arrays), gamma, gae_lambda)
    np.testing.assert_allclose(ours, references.advantages(*arrays, gamma, gae_lambda), atol=2e-5)


def test_episode_returns_carry_over_rollouts():
    running = torch.tensor([10.0, 0.0])
    rewards = torch.tensor([[1.0, 5], [2, 6], [3, 7]])
    ended = torch.tensor([[False, True], [True, False], [False, False]])
    assert finished_returns(cpu_target(), rewards, ended, running).tolist() == [5, 13]
    assert running.tolist() == [3, 13]


@torch.no_grad()
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_fall_does_not():
    learner = agent(rollout_steps=64, reward_scale=1)
    learner.env.max_episode_steps = 15
    rollout = learner.collect()
    returns = learner.estimate(rollout)[0].returns.view_as(rollout.rewards)
    timed_out = rollout.truncated & ~rollout.terminated
    assert min(timed_out.sum(), rollout.terminated.sum()) > 20
    future = learner.critic(rollout.final_obs[timed_out]).squeeze(-1)
    torch.testing.assert_close(returns[timed_out], 1 + 0.99 * future)
    torch.testing.assert_close(returns[rollout.terminated], rollout.rewards[rollout.terminated])
    assert (rollout.final_obs[:-1] != rollout.obs[1:]).any(-1)[timed_out[:-1]].all()


def test_before_any_weight_changes_the_ratio_is_one():
    metrics = agent(epochs=1, minibatches=1).iterate()
    assert abs(metrics["kl"]) < 1e-7
    assert metrics["clip_fraction"] == 0
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=1e-3)


def test_training_leaves_torchs_global_generator_alone():
    before = torch.get_rng_state()
    agent().iterate()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["num_envs", "rollout_steps", "hidden"])
def test_a_size_that_would_not_fit_is_refused_by_name(name, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MEMORY_LIMIT", "500")
    with pytest.raises(SettingError, match=r"would need about [\d,.]+ GB .* is 500.0 MB") as caught:
        agent(**{name: 10**6})
    assert caught.value.setting == name
