"""A copy of a public object carries on as its original would, and neither moves the other."""

import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from tests.envs.own import doors
from tests.library.subjects import MAKERS, WITHOUT_NOISE, play, used
from tests.support import SEEDED
from workbench.auditing.subjects.base import MisbehavedError
from workbench.core.errors import SettingError

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def during_inference(value):
    with torch.inference_mode():
        return copy.deepcopy(value)


PLAIN_WAYS = [copy.deepcopy, through_torch, lambda value: pickle.loads(pickle.dumps(value))]
WAYS = [
    *PLAIN_WAYS,
    copy.copy,
    during_inference,
    lambda value: pickle.loads(cloudpickle.dumps(value)),
    lambda value: pickle.loads(ForkingPickler.dumps(value)),
]


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("name", MAKERS | WITHOUT_NOISE)
def test_every_kind_of_copy_is_independent_and_complete(name, is_used):
    make = (lambda seed: used(name, seed)) if is_used else (MAKERS | WITHOUT_NOISE)[name]
    original, wanted = make(7), play(make(7), start=not is_used)
    early, late = ([way(original) for way in WAYS] for _ in range(2))
    assert [play(twin, start=not is_used) == wanted for twin in early] == [True] * len(WAYS)
    assert play(original, start=not is_used) == wanted
    del original, early
    assert [play(twin, start=not is_used) == wanted for twin in late] == [True] * len(WAYS)


@settings(SEEDED, max_examples=25)
@given(
    st.sampled_from(["sampler", "ou", "catch", "own-reusing"]),
    st.lists(st.tuples(st.sampled_from(WAYS), st.integers(0, 3)), max_size=4),
)
def test_copying_at_any_moments_changes_nothing_even_without_a_seed(name, moments):
    original = used(name, None)
    twin = copy.deepcopy(original)
    for way, calls in moments:
        twin = way(twin)
        assert play(twin, calls=calls) == play(original, calls=calls)


def test_a_copy_outlives_its_original():
    env, actions = workbench.make_env("cartpole", 100_000, 0, "cpu"), torch.ones(100_000).int()
    env.reset()
    env.step(actions)
    twin, wanted = copy.deepcopy(env), env.step(actions)[0]
    del env
    gc.collect()
    assert torch.equal(twin.step(actions)[0], wanted)


def test_a_copy_needs_no_source_file_and_keeps_its_fences(tmp_path):
    env = doors(tmp_path, "// AFTER_STEP", "if (actions[agent] == 3) fuel[agent + 3] = 0;")()
    env.reset()
    env.step(torch.zeros(4, 3).int())
    (tmp_path / "doors.cu").unlink()
    twin = pickle.loads(cloudpickle.dumps(env))
    twin.step(torch.full((4, 3), 3))
    env.check()
    with pytest.raises(ValueError, match="past the end of `fuel`"):
        twin.check()


@pytest.mark.parametrize("way", PLAIN_WAYS)
def test_a_policy_that_is_copied_beside_its_agent_stays_the_agents(way):
    agent = used("sac")
    twin, policy = way((agent, agent.policy))
    assert twin.policy is policy is not agent.policy


def test_an_agents_pickle_leaves_out_the_empty_part_of_its_buffer():
    agent = workbench.SAC(3, 1, seed=0, device="cpu", hidden=8)
    play(agent, calls=1)
    assert len(pickle.dumps(agent)) < 100_000


def test_a_sampler_pickled_by_the_first_release_loads():
    class Released:
        def __reduce__(self):
            return workbench.Sampler, (0, "cpu"), {"seed": 5, "counter": 3}

    assert pickle.loads(pickle.dumps(Released())).state_dict() == {"seed": 5, "counter": 3}


@pytest.mark.parametrize("way", PLAIN_WAYS)
@pytest.mark.parametrize("run", ["cartpole", "catch-offline", "wall-sac"])
def test_a_loaded_policy_copies_with_weights_of_its_own(run, way):
    policy = workbench.load_policy(STORED / run)
    width = {"cartpole": 4, "catch-offline": 50, "wall-sac": 3}[run]
    states = torch.linspace(0, 1, 2 * width).view(2, width)
    twin, wanted = way(policy), policy(states)
    assert torch.equal(twin(states), wanted)
    zeros = {name: torch.zeros_like(weight) for name, weight in policy.named_parameters()}
    for weight in twin.parameters():
        weight.zero_()
    assert torch.equal(policy(states), wanted)
    assert not torch.equal(twin(states), wanted)
    assert torch.equal(torch.func.functional_call(policy, zeros, states), twin(states))


def test_arguments_that_a_loader_cannot_obey_are_refused():
    with pytest.raises(workbench.WorkbenchError, match="no role 'tagger'"):
        workbench.load_policy(STORED / "catch-offline", role="tagger")
    with pytest.raises(workbench.WorkbenchError, match="max_episode_steps is for a file"):
        workbench.load_dataset(workbench.load_dataset(STORED / "dataset.npz"), max_episode_steps=3)


@pytest.mark.parametrize("way", PLAIN_WAYS)
def test_datasets_and_reports_copy(way):
    dataset = workbench.load_dataset(STORED / "dataset.npz")
    twin = way(dataset)
    np.testing.assert_array_equal(twin.next_observations, dataset.next_observations)
    assert not np.shares_memory(twin.rewards, dataset.rewards)
    report = workbench.inspect(STORED / "dataset.npz")
    assert way(report).to_dict() == report.to_dict()


@pytest.mark.parametrize("way", [*PLAIN_WAYS, copy.copy])
def test_errors_keep_their_type_words_and_attributes(way):
    finding = workbench.Finding("value.nan", "error", "It is NaN.")
    stopped = workbench.TrainingStoppedError(workbench.Report("watch", "a.py", "cpu", [finding]))
    with pytest.raises(workbench.WorkbenchError) as refused:
        used("sac").predict(torch.ones(2, 7))
    for error in (stopped, refused.value, SettingError("a", "b"), MisbehavedError(finding)):
        twin = way(error)
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
