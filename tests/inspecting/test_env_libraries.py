"""`check-env` on each library's environments: healthy ones pass, and planted faults are found."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from torchrl import data as specs
from torchrl.envs import PendulumEnv, RewardSum, StepCounter, TransformedEnv, VecNormV2

import workbench
from tests.envs import libraries
from tests.envs.libraries import RETURN, SPOILED_COLUMN
from workbench.core.errors import InputError
from workbench.envs.specs import for_spec, space_of_spec
from workbench.inspecting.environments import recording

LIBRARIES = {
    "TorchRL over Gymnasium": libraries.torchrl_single,
    "TorchRL's own batch": libraries.torchrl_batch,
    "TorchRL's agents": libraries.torchrl_agents,
    "PettingZoo": libraries.Regatta,
    "EnvPool": libraries.Pool,
    "EnvPool for Gym": partial(libraries.Pool, is_old_gym=True),
    "EnvPool, asynchronous": partial(libraries.Pool, batch_size=2),
    "PufferEnv": libraries.Puffer,
    "PufferLib's vector": partial(libraries.PufferVector, blocks=1),
    "Isaac Lab": libraries.lab,
    "Isaac Lab for rsl_rl": libraries.ForRslRl,
    "Isaac Lab for rl_games": libraries.ForRlGames,
}
RESET_SOME = [
    "TorchRL's own batch",
    "EnvPool",
    "EnvPool for Gym",
    "Isaac Lab",
    "Isaac Lab for rsl_rl",
]
ALIKE = ["TorchRL's agents", "Isaac Lab for rl_games"]
"""These reset some environments as others above do."""


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    """Resets are most of the time, and a few dozen show all that is planted here."""
    monkeypatch.setattr(recording, "_TRIAL_ROWS", 40)


def check(make, *fault):
    return workbench.check_env(lambda: make(*fault), steps=40)


def faults(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_healthy_one_passes(name):
    report = check(LIBRARIES[name])
    assert (faults(report), report.not_checked, report.verdict) == ([], {}, "pass")
    assert ("env.partial-reset" in report.checked) == (name in RESET_SOME or name in ALIKE)


@pytest.mark.parametrize(
    "name", [name for name in LIBRARIES if name not in (*ALIKE, "TorchRL over Gymnasium")]
)
def test_planted_faults_are_found(name):
    nan = check(LIBRARIES[name], "nan").findings[0]
    assert (nan.code, nan.evidence["columns"]) == ("value.nan", [SPOILED_COLUMN])
    assert "env.reset" in faults(check(LIBRARIES[name], "leftover"))


@pytest.mark.parametrize("name", RESET_SOME)
def test_each_way_to_reset_some_is_tried(name):
    assert "env.partial-reset" in faults(check(LIBRARIES[name], "neighbours"))


@pytest.mark.parametrize("name", ["PettingZoo", "PufferEnv", "Isaac Lab"])
def test_seeds_and_streams_are_judged(name):
    assert faults(check(LIBRARIES[name], "unseeded")) == ["env.reset"]
    if name != "PettingZoo":  # Agents of one world may start alike.
        assert faults(check(LIBRARIES[name], "twins")) == ["env.duplicate"]


def test_torchrls_own_environments_and_transforms_pass(monkeypatch):
    monkeypatch.setattr(recording, "_TRIAL_SECONDS", 0)  # The fewest trials: these are slow.

    def pendulum():
        env = TransformedEnv(PendulumEnv(), StepCounter(5))
        return env.append_transform(RewardSum()).append_transform(VecNormV2(["thdot"]))

    for make in (pendulum, libraries.torchrl_serial):
        assert faults(workbench.check_env(make, steps=20)) == []


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_any_sample_of_a_specs_space_fits_the_spec(batch):
    for spec in (
        specs.Categorical(3),
        specs.Categorical(3, (2, 1)),
        specs.OneHot(3, (2, 3)),
        specs.MultiCategorical([2, 5]),
        specs.MultiOneHot([2, 5]),
        specs.Binary(3),
        specs.Bounded(-2.0, torch.tensor([1.0, 3.0])),
        specs.Bounded(-1.0, 1.0, ()),
        specs.Unbounded((2,)),
    ):
        spec = spec.expand(*batch, *spec.shape)
        space = space_of_spec(spec, len(batch), is_action=True)
        space.seed(0)
        action = for_spec(np.array([space.sample() for _ in range(int(np.prod(batch)))]), spec)
        assert spec.is_in(action), spec
        assert action.numpy()[(0,) * len(batch)] in space_of_spec(spec, len(batch)), spec


def test_a_batch_of_torchrls_can_be_recorded():
    logs = workbench.record_dataset(libraries.torchrl_batch, episodes=12)
    assert np.array_equal(logs.next_observations[:, 0], logs.observations[:, 0] + 1)
    assert logs.rewards.sum() == 12 * RETURN


class Forbidding(libraries.Regatta):
    """The agents' spaces differ, and each has a mask in its `info`."""

    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "boat_0"))

    def masked(self, infos):
        allows = self.boats.fault != "empty"
        masks = {agent: np.eye(self.action_space(agent).n, dtype=np.int8)[1] for agent in infos}
        return {agent: {"action_mask": mask * allows} for agent, mask in masks.items()}

    def reset(self, seed=None, options=None):
        obs, infos = super().reset(seed)
        return obs, self.masked(infos)

    def step(self, actions):
        assert self.boats.fault or set(actions.values()) == {1}
        acting, (*results, infos) = self.agents, super().step(actions)
        if self.boats.fault == "lingers":
            self.agents = acting
        if self.boats.fault == "unpaid":
            del results[1]["boat_1"]
        return *results, self.masked(infos)


def test_pettingzoos_masks_and_rules():
    report = check(Forbidding)
    assert (faults(report), "env.mask" in report.checked) == ([], True)
    assert faults(check(Forbidding, "empty")) == ["env.mask"]
    assert "still in env.agents" in check(Forbidding, "lingers").findings[0].message
    assert "none for 'boat_1'" in check(Forbidding, "unpaid").findings[0].message


class Legged:
    """As legged_gym's: no spaces, a critic's observation second, and perhaps no `reset`."""

    num_envs, num_actions = 4, 1

    def __init__(self):
        self.boats = libraries.Boats(4)
        self.boats.restart(slice(None))

    def get_observations(self):
        return torch.tensor(self.boats.state)

    def step(self, actions):
        rewards, terminated, truncated = map(torch.tensor, self.boats.move(actions[:, 0].numpy()))
        self.boats.restart((dones := terminated | truncated).numpy())
        return self.get_observations(), None, rewards, dones, {"time_outs": truncated}


def test_one_that_cannot_be_reset_is_checked_as_far_as_it_goes():
    report = check(Legged)
    assert faults(report) == []
    assert report.not_checked.keys() == {"env.space", "env.reset", "env.autoreset", "env.duplicate"}


def test_what_cannot_be_stepped_gets_one_clear_message():
    with pytest.raises(InputError, match=r"AEC API.*parallel_env"):
        check(lambda: parallel_to_aec(libraries.Regatta()))
    with pytest.raises(InputError, match="returns 4 of its 8 rows at a time"):
        check(libraries.PufferVector)
    with pytest.raises(InputError, match="Regatta has several agents"):
        workbench.record_dataset(libraries.Regatta, episodes=2)
