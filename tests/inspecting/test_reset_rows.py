"""Steps that only reset, in the layouts that people save, from real vector environments."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest

import workbench
from tests.inspecting.measured_rollouts import gae, world

CODE = "dataset.reset-rows"
NAMES = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
LIMITS = {"CartPole-v1": 500, "Pendulum-v1": 20, "FrozenLake-v1": 100}


@cache
def collect(name, mode):
    """Returns [steps, environments] arrays, and the flags of the rows that follow an end."""
    envs = gym.make_vec(name, 4, "sync", {"autoreset_mode": mode}, max_episode_steps=LIMITS[name])
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(130):
        action = envs.action_space.sample()
        following, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, following, terminated, truncated))
        obs = following
    arrays = dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))
    after_end = np.roll(arrays["terminated"] | arrays["truncated"], 1, 0)
    after_end[0] = False
    return arrays, after_end


def laid_out(arrays, kept, layout):
    if layout == "grid" and kept.all():
        return arrays
    if layout in ("by environment", "without next"):
        arrays, kept = {name: array.swapaxes(0, 1) for name, array in arrays.items()}, kept.T
    flat = {name: array[kept] for name, array in arrays.items()}
    if layout == "without next":
        del flat["next_observations"]
    order = np.random.default_rng(0).permutation(kept.sum())
    return {name: array[order] for name, array in flat.items()} if layout == "shuffled" else flat


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize(
    "layout", ["grid", "step by step", "by environment", "without next", "shuffled"]
)
def test_they_are_found_in_a_dataset(tmp_path, name, layout):
    def found(arrays, kept):
        np.savez(tmp_path / "buffer.npz", **laid_out(arrays, kept, layout))
        return [f for f in workbench.inspect(tmp_path / "buffer.npz").findings if f.code == CODE]

    arrays, resets = collect(name, "NextStep")
    [finding] = found(arrays, np.ones_like(resets))
    assert finding.severity == "error"
    assert finding.evidence["count"] == pytest.approx(resets.sum(), abs=3)
    assert "%" in finding.message
    assert not found(arrays, ~resets)
    assert not found(collect(name, "SameStep")[0], np.ones_like(resets))


@pytest.mark.parametrize("rewards", ["constant", "dense"])
def test_they_are_found_in_a_rollout(rewards):
    def codes(autoreset, masked=False):
        w = world(0, (128, 4), rewards, "trained", autoreset)
        arrays = {"rewards": w.r, "values": w.v, "final_values": w.final}
        flags = {"terminated": w.terminated, "truncated": w.truncated}
        advantages = gae(w) * ~(w.resets & masked)
        report = workbench.check_rollout(arrays | flags, advantages=advantages)
        return [finding.code for finding in report.findings]

    assert CODE in codes("next")
    assert CODE not in codes("next", masked=True) + codes("same")
