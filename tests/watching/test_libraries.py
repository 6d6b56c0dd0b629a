"""Real libraries: no false alarm, the same weights, and planted faults blamed on the user."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from sb3_contrib import QRDQN, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict

from tests.watching.parts import blamed, serious
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.ppo.trainer import PPO

ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 2}
# As many quantiles as samples, so that their axes can be mistaken for each other.
OFF_POLICY = {"learning_starts": 40, "batch_size": 16, "buffer_size": 1000}
DQN = OFF_POLICY | {"train_freq": 1, "target_update_interval": 25}


def learn(algorithm, env, steps=128, policy="MlpPolicy", **options):
    small = {"net_arch": [16]} | options.pop("policy_kwargs", {})
    model = algorithm(policy, env, seed=0, device="cpu", policy_kwargs=small, **options)
    return model.learn(steps).policy


class Hovering(VecEnv):
    num_envs, num_actions, max_episode_length, device = 8, 2, 10, "cpu"

    def __init__(self, spoils_at=None):
        self.cfg, self.steps, self.spoils_at = {}, 0, spoils_at
        self.position, self.episode_length_buf = torch.randn(8, 2), torch.arange(8)

    def get_observations(self):
        return TensorDict({"policy": self.position.clone()}, [8])

    def step(self, actions):
        self.steps += 1
        self.position = self.position + 0.1 * actions
        if self.steps == self.spoils_at:
            self.position[3, 1] = torch.tensor(-1.0).sqrt()  # blame
        self.episode_length_buf = self.episode_length_buf + 1
        timed_out = self.episode_length_buf >= 10
        self.episode_length_buf = self.episode_length_buf * ~timed_out
        rewards = -self.position.norm(dim=1)
        return self.get_observations(), rewards, timed_out.long(), {"time_outs": timed_out}


def rsl_rl(spoils_at=None):
    network = {"class_name": "MLPModel", "hidden_dims": [16], "obs_normalization": True}
    settings = {
        "num_steps_per_env": 12,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    runner = OnPolicyRunner(Hovering(spoils_at), settings)
    runner.learn(4)
    return runner.alg.actor


def ours():
    agent = PPO(TrainSettings.from_values({"num_envs": 8, "device": "cpu"}))
    for _ in range(4):
        agent.iterate()
    return agent.roles[""].networks


ROLLOUT = {"ppo.ratio", "rollout.returns"}
TRAINERS = {
    "PPO": (lambda: learn(sb3.PPO, make_vec_env("CartPole-v1", 2), 256, **ON_POLICY), ROLLOUT),
    "PPO with gSDE": (
        lambda: learn(
            sb3.PPO, VecNormalize(make_vec_env("Pendulum-v1")), use_sde=True, **ON_POLICY
        ),
        ROLLOUT | {"policy.saturated"},
    ),
    "A2C": (lambda: learn(sb3.A2C, "CartPole-v1"), {"rollout.returns", "policy.collapse"}),
    "DQN": (lambda: learn(sb3.DQN, "CartPole-v1", **DQN), {"target.stale"}),
    "SAC": (lambda: learn(sb3.SAC, "Pendulum-v1", 80, **OFF_POLICY), {"target.stale"}),
    "TD3": (lambda: learn(sb3.TD3, "Pendulum-v1", 80, **OFF_POLICY), {"target.stale"}),
    "MaskablePPO": (
        lambda: learn(MaskablePPO, InvalidActionEnvDiscrete(10, 20, 6), **ON_POLICY),
        ROLLOUT,
    ),
    "QR-DQN": (
        lambda: learn(QRDQN, "CartPole-v1", policy_kwargs={"n_quantiles": 16}, **DQN),
        {"target.stale"},
    ),
    "RecurrentPPO": (
        lambda: learn(
            RecurrentPPO,
            "CartPole-v1",
            96,
            "MlpLstmPolicy",
            policy_kwargs={"lstm_hidden_size": 4},
            **ON_POLICY,
        ),
        ROLLOUT,
    ),
    "TRPO": (
        lambda: learn(TRPO, "CartPole-v1", 64, n_steps=32, batch_size=32, cg_max_steps=3),
        set(),
    ),
    "rsl_rl": (rsl_rl, ROLLOUT),
    "ours": (ours, {"ppo.ratio"}),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_stock_trainer_passes_and_ends_with_the_same_weights(watched, name):
    train, exercised = TRAINERS[name]
    results = []

    def run():
        torch.manual_seed(0)
        np.random.seed(0)
        weights = torch.nn.utils.parameters_to_vector(train().parameters())
        results.append((weights.tolist(), torch.rand(1).item(), np.random.rand()))

    run()
    report = watched(run, trace=True)
    assert report.findings == []
    assert exercised | {"shape.broadcast", "grad.missing", "value.nan"} <= set(report.checked)
    assert results[0] == results[1]


class Glitch(gym.Wrapper):
    steps = 0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 50:
            obs[2] = np.nan  # blame
        return obs, *rest


class Logarithms(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, obs):
        return torch.log(obs + 0.3)  # blame


class Forgetful(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, obs):
        return torch.nn.functional.dropout(100 * obs, 0.5, self.training)  # blame


class Endless(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        starts, self.episode_starts = self.episode_starts, 0 * self.episode_starts  # blame
        super().compute_returns_and_advantage(last_values, dones)
        self.episode_starts = starts


def cartpole():
    return gym.make("CartPole-v1")


def with_features(extractor):
    options = {"policy_kwargs": {"features_extractor_class": extractor}}
    return lambda: learn(sb3.PPO, "CartPole-v1", **ON_POLICY, **options)


PLANTED = {
    "wrapper": (
        lambda: learn(sb3.PPO, make_vec_env("CartPole-v1", 2, wrapper_class=Glitch), **ON_POLICY),
        "value.nan",
        {"stage": "env", "env_step": 50, "copies": [0, 1], "columns": [2], "environment": "Glitch"},
    ),
    "normalised": (
        lambda: learn(
            sb3.PPO, VecNormalize(DummyVecEnv([cartpole, lambda: Glitch(cartpole())])), **ON_POLICY
        ),
        "value.nan",
        {"env_step": 50, "copies": [1], "columns": [2]},
    ),
    "logarithm": (with_features(Logarithms), "value.nan", {"stage": "forward", "op": "log"}),
    "dropout": (with_features(Forgetful), "ppo.ratio", {}),
    "buffer": (
        lambda: learn(sb3.PPO, "CartPole-v1", rollout_buffer_class=Endless, **ON_POLICY),
        "rollout.boundary",
        {},
    ),
    "rsl_rl": (
        lambda: rsl_rl(spoils_at=15),
        "value.nan",
        {"stage": "env", "env_step": 15, "copies": [3], "columns": [1], "op": "sqrt"},
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_blamed_on_the_users_line(watched, name):
    train, code, evidence = PLANTED[name]
    report = watched(train)
    assert len(serious(report)) == 1
    finding = report.findings[0]
    assert (finding.code, finding.severity, finding.where.file) == (code, "error", __file__)
    assert "# blame" in blamed(finding)
    assert {key: finding.evidence.get(key) for key in evidence} == evidence
    if code == "value.nan":
        assert finding.evidence["path"][-1]["role"] == "crash"
