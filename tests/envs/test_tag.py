import numpy as np
import pytest
import torch

import workbench
from tests.envs import tag_reference

SMALL = {"taggers": 3, "runners": 20, "size": 6, "episode_steps": 25, "reach": 0.08}
WAGES = {"tagger_step_reward": -0.1, "runner_step_reward": 0.2, "edge_reward": -0.5}


def make(name, copies, **options):
    return workbench.make_env(name, copies, 0, "cpu", **options)


def play(env, reference, order, steps):
    """`order` lists the agents as the roles do. Returns all rewards, and the number of ends."""

    def joined(by_role):
        return np.concatenate([by_role["tagger"], by_role["runner"]], 1)[:, np.argsort(order)]

    env.action_space.seed(0)
    np.testing.assert_allclose(joined(env.reset()[0])[0], reference.first_obs, atol=1e-6)
    paid, ends = [], 0
    for _ in range(steps):
        actions = env.action_space.sample()
        obs, rewards, terminated, truncated, info = env.step(actions)
        wanted, final, wanted_rewards, done = reference.step(joined(actions))
        assert (terminated.tolist(), bool(truncated.any())) == (done.tolist(), False)
        np.testing.assert_allclose(joined(obs), wanted, atol=2e-5)
        np.testing.assert_allclose(joined(info["final_obs"])[done], final[done], atol=2e-5)
        np.testing.assert_allclose(joined(rewards), wanted_rewards, atol=1e-5)
        paid.append(joined(rewards))
        ends += done.sum()
    return np.array(paid), ends


@pytest.mark.parametrize(
    ("copies", "options"),
    [
        (150, {}),
        (40, {"taggers": 3, "size": 3, "episode_steps": 6, "full_view": False}),
        (3, {"taggers": 1500, "size": 14, "episode_steps": 30, "full_view": False}),
    ],
)
def test_the_grid_agrees_with_numpy_over_whole_episodes(copies, options):
    env = make("tag-grid", copies, **options)
    order = np.arange(env.options.taggers + 1)
    paid, ends = play(env, tag_reference.Grid(copies, env.options), order, 210)
    assert ends >= 2 * copies
    assert paid.max() == 10


def test_swapping_cells_is_no_catch_and_a_wall_costs():
    env = make("tag-grid", 1)
    env.reset()
    env.state["x"][0], env.state["y"][0] = torch.tensor([[1, 20, 9, 9, 0], [0, 5, 9, 9, 0]])
    _, rewards, terminated, _, _ = env.step({"tagger": [[2, 1, 0, 0]], "runner": [[1]]})
    assert not terminated
    assert rewards["tagger"][0].tolist() == pytest.approx([-0.01, -0.11, -0.01, -0.01])


def test_chasing_greedily_scores_about_9_8():
    env = make("tag-grid", 150)
    env.reset()
    random, total, playing = np.random.default_rng(0), 0, torch.ones(150, dtype=torch.bool)
    while playing.any():
        dx, dy = (env.state[axis][:, -1:] - env.state[axis][:, :-1] for axis in "xy")
        chase = torch.where(dx.abs() >= dy.abs(), 1 + (dx < 0), 3 + (dy < 0))
        moves = {"tagger": chase, "runner": random.integers(5, size=(150, 1))}
        _, rewards, terminated, _, _ = env.step(moves)
        total += (rewards["tagger"].mean(1) * playing).mean()
        playing &= ~terminated
    assert total == pytest.approx(9.8, abs=0.1)


@pytest.mark.parametrize(
    ("copies", "steps", "options"),
    [
        (6, 60, SMALL | WAGES | {"neighbours": 4, "runner_skill": 0.7, "top_speed": 0.5}),
        (6, 60, SMALL | {"runners": 4, "neighbours": 0, "reach": 0.2, "max_push": 1}),
        (6, 60, SMALL | {"runners": 4, "neighbours": 9, "remove_caught": False}),
        (1, 5, {"runners": 1100, "episode_steps": 4, "neighbours": 2}),
    ],
)
def test_the_field_agrees_with_numpy_over_whole_episodes(copies, steps, options):
    env = make("tag-continuous", copies, **options)
    tags = env.state["is_tagger"].numpy() == 1
    assert tags.sum() == env.options.taggers
    reference = tag_reference.Continuous(copies, env.options, tags, env.state["start"].numpy())
    paid, ends = play(env, reference, np.argsort(~tags, kind="stable"), steps)
    assert ends >= copies
    assert paid.min() < -9


def test_simultaneous_catches_are_all_paid_and_the_caught_get_no_bonus_on_the_last_step():
    env = make(
        "tag-continuous", 1, **SMALL | {"runners": 4, "neighbours": 0, "reach": 0.2, "max_push": 1}
    )
    env.reset()
    taggers, runners = (env.state[f"{role}_ids"].long() for role in ("tagger", "runner"))
    env.state["y"][:], env.state["time"][:] = 0, 24
    env.state["x"][0, taggers] = torch.tensor([6.0, 1, 1])
    env.state["x"][0, runners] = torch.tensor([1.0, 1.1, 0.9, 3.5])
    still = {"tagger": np.zeros((1, 3, 2), int), "runner": np.zeros((1, 4, 2), int)}
    _, rewards, terminated, _, info = env.step(still)
    assert terminated
    assert rewards["tagger"].tolist() == [[0, 30, 0]]
    assert rewards["runner"].tolist() == [[-10, -10, -10, 1]]
    assert info["final_obs"]["tagger"][0, 0, 36:42].tolist() == [1] * 6  # seen before removal


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(workbench.WorkbenchError, match="Did you mean 'taggers'"):
        make("tag-grid", 1, tagers=3)
