import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench
from tests import references
from tests.support import SEEDED
from workbench.cuda.cpu import cpu_threads
from workbench.envs.cartpole import step_kernel


def cartpole(copies=8, seed=0, **options):
    env = workbench.make_env("cartpole", num_envs=copies, seed=seed, device="cpu", **options)
    return env, env.reset()[0]


def play(env, steps, seed=0):
    random = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        actions = torch.randint(2, (env.num_envs,), generator=random)
        yield actions, env.step(actions)


def assert_agrees_with_gymnasium(states, actions, result):
    _, rewards, terminated, _, info = result
    theirs = gymnasium.make("CartPole-v1").unwrapped
    for copy, state in enumerate(states):
        theirs.state, theirs.steps_beyond_terminated = state.double().numpy(), None
        obs, reward, fell, _, _ = theirs.step(int(actions[copy]))
        np.testing.assert_allclose(info["final_obs"][copy], obs, rtol=1e-6, atol=1e-6)
        assert (rewards[copy], terminated[copy]) == (reward, fell)


def test_each_transition_of_whole_episodes_agrees_with_gymnasium():
    env, obs = cartpole(37)
    falls = 0
    for actions, result in play(env, 120):
        assert_agrees_with_gymnasium(obs, actions, result)
        obs, falls = result[0], falls + int(result[2].sum())
    assert falls > 100


def test_transitions_from_anywhere_agree_with_gymnasium():
    env, _ = cartpole(2000)
    noise = torch.rand(2000, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
    states = noise * torch.tensor([2.6, 3, 0.25, 3])
    states[:200, 2] *= 30
    env.state = states
    assert_agrees_with_gymnasium(states, *next(play(env, 1)))


def test_it_is_a_gymnasium_vector_environment():
    env, obs = cartpole()
    theirs = gymnasium.make_vec("CartPole-v1", 8)
    assert isinstance(env, gymnasium.vector.VectorEnv)
    assert env.metadata["autoreset_mode"] is gymnasium.vector.AutoresetMode.SAME_STEP
    for space in ("single_observation_space", "observation_space", "action_space"):
        assert getattr(env, space) == getattr(theirs, space)
    assert obs.numpy() in env.observation_space
    result = env.step(env.action_space.sample())
    assert [x.dtype for x in result[:4]] == [torch.float32, torch.float32, torch.bool, torch.bool]
    env.close()


def test_a_time_limit_truncates_and_keeps_the_final_observation():
    env, _ = cartpole(max_episode_steps=3)
    for step, (_, (obs, _, terminated, truncated, info)) in enumerate(play(env, 9), start=1):
        ended = step % 3 == 0
        assert not terminated.any()
        assert truncated.tolist() == info["_final_obs"].tolist() == [ended] * 8
        assert torch.equal(obs, info["final_obs"]) != ended
        assert not ended or obs.abs().max() < 0.05


def test_the_default_time_limit_is_500_steps():
    env, obs = cartpole()
    for step in range(1, 501):
        obs, _, terminated, truncated, _ = env.step(obs @ torch.tensor([0.1, 0.3, 3, 1]) > 0)
        assert not terminated.any()
        assert truncated.tolist() == [step == 500] * 8


def test_start_states_come_from_the_environments_own_streams():
    env, obs = cartpole(1000, seed=5)
    uniforms = references.words(4000, 5, purpose=1).reshape(1000, 4) / 2**32
    np.testing.assert_allclose(obs, uniforms * 0.1 - 0.05, atol=2e-8)
    assert not torch.equal(env.reset()[0], obs)
    assert torch.equal(env.reset(seed=5)[0], obs)
    assert env.reset(options={"low": 0.1, "high": 0.15})[0].min() >= 0.1


def test_a_copy_does_not_depend_on_how_many_others_or_threads_there_are():
    small, large = cartpole(5)[0], cartpole(20_001)[0]
    with cpu_threads(2):
        for actions, (obs, *_) in play(large, 60):
            assert torch.equal(small.step(actions[:5].int())[0], obs[:5])


def test_results_are_the_callers_unless_copy_is_off():
    env, first = cartpole()
    results = [result for _, result in play(env, 3)]
    tensors = [first, *(x for *four, info in results for x in (*four, info["final_obs"]))]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    reused = [result[0] for _, result in play(cartpole(copy=False)[0], 3)]
    assert reused[0] is reused[2]
    assert reused[0]._version >= 3, "autograd must see that it was overwritten"
    assert torch.equal(reused[2], results[2][0])


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (torch.tensor([0, 1, 2, 3]), "Environment 2 got action 2"),
        (torch.tensor([0, -1, 0, 0], dtype=torch.int32), "Environment 1 got action -1"),
        (torch.tensor([0, 0, 0, 2**32]), "Environment 3 got action"),
        (torch.tensor([0, 1, torch.nan, 1]), "expected integers"),
        (torch.zeros(4, 1, dtype=torch.int32), r"shape \[4, 1\]; expected \[4\]"),
        (None, "must be a tensor or an array"),
    ],
)
def test_a_wrong_action_is_named_and_nothing_moves(actions, message):
    env, twin = cartpole(4)[0], cartpole(4)[0]
    with pytest.raises(ValueError, match=message):
        env.step(actions)
    for _ in range(30):
        assert torch.equal(env.step([1] * 4)[0], twin.step([1] * 4)[0])


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'cartpole'"):
        workbench.make_env("CartPole-v1")
    with pytest.raises(workbench.WorkbenchError, match="no option 'render_mode'"):
        workbench.make_env("cartpole", render_mode="human")
    with pytest.raises(ValueError, match="num_envs must be from 1"):
        workbench.make_env("cartpole", 0)
    with pytest.raises(ValueError, match=r"would need about 320.0 GB .* the limit on CPU"):
        workbench.make_env("cartpole", 2 * 10**9, device="cpu")
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        workbench.make_env("cartpole", device="cpu").step([0])
    with pytest.raises(ValueError, match="no option 'lo'"):
        cartpole()[0].reset(options={"lo": 1})


@given(
    copies=st.sampled_from([32, 96, 512, 1024, 1100]),
    seed=st.integers(0, 2**32),
    limit=st.sampled_from([1, 3, 500]),
    spread=st.sampled_from([0.05, 0.3, 0.749, 0.8, 100]),
    odd=st.sampled_from([0.0, -0.0, 1e-42, 0.7499, -0.79, np.inf, np.nan]),
)
@SEEDED
def test_the_quick_ways_give_exactly_the_plain_steps(copies, seed, limit, spread, odd):
    """The plain one has no shortcut through tiles, and its actions need converting."""
    fast, plain = (cartpole(copies, seed, max_episode_steps=limit)[0] for _ in range(2))
    plain._step_kernel = lambda dtype: dataclasses.replace(step_kernel(dtype), shortcut=None)
    for env in (fast, plain):
        env.reset(options={"low": -spread, "high": spread})
        env.state[seed % copies, seed % 4] = odd
    for actions, (*results, info) in play(fast, 5, seed):
        *wanted, wanted_info = plain.step(actions.tolist())
        for key in ("final_obs", "_final_obs"):
            results.append(info[key])
            wanted.append(wanted_info[key])
        torch.testing.assert_close(results, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(fast.state.nan_to_num().signbit(), plain.state.nan_to_num().signbit())
