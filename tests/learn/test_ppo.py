import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests import references
from workbench.core.errors import SettingError
from workbench.cuda.devices import cpu_backend
from workbench.learn.ppo.networks import Heads
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.ppo.trainer import PPO
from workbench.learn.returns import advantages, finished_returns


def agent(**values):
    return PPO(TrainSettings.from_values({"device": "cpu", **values}))


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.99, 0.95), (1, 1), (0.9, 0)])
def test_advantages_equal_their_definition(gamma, gae_lambda):
    random = np.random.default_rng(0)
    arrays = [
        *random.normal(size=(3, 40, 150)).astype(np.float32),
        *(random.random((2, 40, 150)) < 0.1),
    ]
    ours = advantages(cpu_backend(), *map(torch.from_numpy, arrays), gamma, gae_lambda)
    np.testing.assert_allclose(ours, references.advantages(*arrays, gamma, gae_lambda), atol=2e-5)


def test_episode_returns_carry_over_rollouts():
    running = torch.tensor([10.0, 0.0])
    rewards = torch.tensor([[1.0, 5], [2, 6], [3, 7]])
    ended = torch.tensor([[False, True], [True, False], [False, False]])
    assert finished_returns(cpu_backend(), rewards, ended, running).tolist() == [5, 13]
    assert running.tolist() == [3, 13]


@torch.no_grad()
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_fall_does_not():
    trainer = agent(rollout_steps=64, reward_scale=1)
    trainer.runner.adapter.env.max_episode_steps = 15
    model, rollout = trainer.roles[""], trainer.collect()[0][""]
    returns = trainer.compute_advantages("", rollout).returns.view_as(rollout.rewards)
    timed_out = rollout.truncated & ~rollout.terminated
    assert min(timed_out.sum(), rollout.terminated.sum()) > 20
    future = model.networks.value(rollout.final_obs[timed_out])
    torch.testing.assert_close(returns[timed_out], 1 + 0.99 * future)
    torch.testing.assert_close(returns[rollout.terminated], rollout.rewards[rollout.terminated])
    assert (rollout.final_obs[:-1] != rollout.obs[1:]).any(-1)[timed_out[:-1]].all()


def test_returns_are_discounted_at_every_step():
    ones, none = torch.ones(10, 1), torch.zeros(10, 1)
    ends = torch.arange(10)[:, None] == 9
    returns = advantages(cpu_backend(), ones, none, none, ends, none.bool(), 0.9, 1)
    assert float(returns[0]) == pytest.approx(6.513, abs=1e-3)


def test_values_are_clipped_sample_by_sample():
    trainer = agent(
        value_loss="huber", value_clip=0.1, value_coef=1, epochs=1, minibatches=1, max_grad_norm=1e9
    )
    batch = trainer.compute_advantages("", trainer.collect()[0][""]).select(torch.arange(2))
    old = batch.values - torch.tensor([0.5, -0.3])
    metrics = trainer.update("", batch._replace(values=old, returns=old + 1))
    # The first sample takes its clipped loss, which has no gradient.
    gradient = trainer.roles[""].networks.value_head.bias.grad.item()
    assert (metrics["value_loss"], gradient) == pytest.approx((0.6025, -0.5), abs=1e-6)


def test_heads_add_their_log_probabilities_and_entropies_under_a_mask():
    heads, generator = Heads(spaces.MultiDiscrete([3, 3, 20])), torch.Generator().manual_seed(0)
    logits, mask = torch.randn(50, 26, generator=generator), torch.arange(26).expand(50, 26) % 3 > 0
    actions = torch.tensor([[1, 2, 4]]).expand(50, 3)
    parts = logits.masked_fill(~mask, -torch.inf).split([3, 3, 20], -1)
    each = [torch.distributions.Categorical(logits=part) for part in parts]
    log_probs, entropy = heads.log_prob_and_entropy(logits, None, mask, actions)
    torch.testing.assert_close(log_probs, sum(map(lambda d, a: d.log_prob(a), each, actions.T)))
    torch.testing.assert_close(entropy, sum(d.entropy() for d in each).mean())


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
