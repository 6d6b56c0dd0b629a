"""The log of transitions: what it finds, what it makes of each way to reset, and what it costs."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.watching.events import EnvStep
from workbench.watching.learning import log as logs
from workbench.watching.learning import steps
from workbench.watching.learning.keys import ZEROS, equal_pairs, keys_of
from workbench.watching.learning.log import Log
from workbench.watching.learning.steps import End


class Anything:
    """Stands for an environment whose steps a test makes up."""


def new_log():
    return Log(lambda stream, chunk: None)


def add(log, env, *step, info=None):
    if log.add(EnvStep(env, *step, info), [], (), 0):
        log.flush()


def keys(rows):
    rows = torch.as_tensor(np.array(rows))
    return keys_of(rows.reshape(len(rows), -1)).numpy()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 300), st.sampled_from([np.uint8, np.int64, float]))
def test_a_key_depends_on_a_rows_numbers_and_on_nothing_else(seed, width, dtype):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 200, (12, width)).astype(dtype)
    assert keys(rows).tolist() == [keys(row[None].astype(np.float32))[0] for row in rows]
    changed = rows.copy()
    changed[np.arange(12), rng.integers(width, size=12)] += 1
    assert (keys(changed) != keys(rows)).all()
    assert keys(-np.zeros((1, width))) == [ZEROS]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 9), max_size=20), st.lists(st.integers(2, 9), max_size=40))
def test_equal_pairs_are_those_of_a_double_loop(few, many):
    spread = [np.array(each, np.int64) * -0x61C8864680B583EB for each in (few, many)]
    wanted = [(i, j) for i, a in enumerate(few) for j, b in enumerate(many) if a == b]
    assert list(zip(*equal_pairs(*spread, 1000), strict=True)) == wanted


def play(mode, count=60):
    """Returns the log, and each environment's true transitions in the log's order."""
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 14}
    envs, log, rows = gym.make_vec("CartPole-v1", 3, "sync", **options), new_log(), []
    obs, rng, idle = envs.reset(seed=0)[0], np.random.default_rng(0), np.zeros(3, bool)
    for _ in range(count):
        action = rng.integers(2, size=3)
        after, reward, terminated, truncated, info = envs.step(action)
        add(log, envs, obs, action, reward, after, terminated, truncated, info=info)
        for i in range(3):
            final = info["final_obs"][i] if "final_obs" in info else None
            end = End.RESET if idle[i] else End(terminated[i] + 2 * truncated[i])
            rows.append((obs[i], after[i] if final is None else final, after[i], end))
        obs, idle = after, (terminated | truncated) & (mode == "NextStep")
    log.flush()
    return log, *map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_every_transition_is_found_by_its_state_and_by_its_true_next_one(mode):
    log, states, nexts, returned, ends = play(mode)
    places = list(range(len(states)))
    assert {End.TERMINATED, End.TRUNCATED} <= set(ends)
    assert log.find(keys(states)).states.one().tolist() == places
    assert log.find(keys(nexts)).nexts.one().tolist() == places
    assert log.ends(np.array(places)).tolist() == ends.tolist()
    restarts = log.find(keys(returned)).restarts.found
    assert restarts.tolist() == ((ends != End.NONE) & (mode == "SameStep")).tolist()
    assert not log.find(keys(states + 1e-3)).anywhere.any()


def test_equal_observations_give_a_number_only_where_all_their_transitions_agree():
    log, env = new_log(), Anything()
    for state, reward in [(1, 5.0), (2, 0.0), (1, 5.0), (2, 1.0)]:
        add(log, env, np.array([state]), 0, reward, np.array([9]), False, False)
    log.flush()
    found = log.find(keys([[1], [2], [3]])).states
    rewards = found.agreed(log.transitions["reward"][found.at])
    np.testing.assert_array_equal(rewards, [5, np.nan, np.nan])


def test_a_reset_of_some_environments_fills_in_their_rows():
    log, env, flags = new_log(), Anything(), np.array([False, True, False])
    first, second, fresh = np.arange(6.0).reshape(3, 2), np.arange(6.0).reshape(3, 2) + 9, [[7, 7]]
    add(log, env, first, np.zeros(3), np.ones(3), second, flags, flags & False)
    add(log, env, np.array(fresh, float), np.zeros(3), np.ones(3), first, flags, flags & False)
    log.flush()
    assert log.find(keys([second[0], *fresh, second[1]])).states.one().tolist() == [3, 4, -1]


@pytest.mark.parametrize(("usual_reward", "only_resets"), [(1.0, True), (0.0, False)])
def test_unpaid_first_steps_only_reset_if_second_steps_are_paid(usual_reward, only_resets):
    log, env, before = new_log(), Anything(), np.zeros((2, 1))
    for t in range(200):
        after, ends = np.full((2, 1), t + 1.0), np.full(2, t % 5 == 4)
        reward = np.full(2, [0, usual_reward, usual_reward, usual_reward, 1][t % 5])
        add(log, env, before, np.zeros(2), reward, after, ends, ends & False)
        before = after
    log.flush()
    assert (End.RESET in log.ends(np.arange(400))) == only_resets


def test_ragged_observations_are_left_out_with_a_reason():
    log, env = new_log(), Anything()
    for size in (2, 3, 4):
        add(log, env, None, 0, 1.0, np.zeros(size), False, False)
    log.flush()
    assert len(log.transitions) == 0
    assert "not arrays of fixed sizes" in log.unreadable


def test_4096_environments_stay_within_the_bound_and_are_converted_many_steps_at_a_time(
    monkeypatch,
):
    conversions = []
    convert = steps.convert
    monkeypatch.setattr(logs, "convert", lambda *a: conversions.append(len(a[0])) or convert(*a))
    log, env, generator = new_log(), Anything(), torch.Generator().manual_seed(0)
    never, obs = torch.zeros(4096, dtype=torch.bool), torch.randn(4096, 8, generator=generator)
    for _ in range(130):
        after = torch.randn(4096, 8, generator=generator)
        add(log, env, obs, obs[:, :2], obs[:, 0], after, never, never)
        before, obs = obs, after
        assert log.nbytes < 100e6
    log.flush()
    assert log.dropped > 0
    assert len(log.transitions) >= 64 * 4096
    assert min(conversions[:-1]) >= 16
    assert log.find(keys_of(before).numpy()).states.found.all()


def test_an_image_costs_no_more_than_a_vector_once_it_is_logged():
    sizes = []
    for shape in [(4,), (4, 84, 84)]:
        log, env, rng = new_log(), Anything(), np.random.default_rng(0)
        frames = rng.integers(256, size=(201, *shape), dtype=np.uint8)
        for obs, after in pairwise(frames):
            add(log, env, obs, 0, 1.0, after, False, False)
        log.flush()
        assert log.find(keys(frames[:200])).states.found.all()
        sizes.append(log.nbytes)
    assert sizes[0] == sizes[1] < 200 * 200
