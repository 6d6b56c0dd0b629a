"""Designs that look like faults (masks, curricula, mirrored starts), beside those faults."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import workbench
from tests.inspecting.env_zoo import Cart, Swarm


def found(make, steps=200):
    report = workbench.check_env(make, steps=steps)
    return [(finding.code, finding.severity) for finding in report.findings]


class Shop(gym.Env):
    """Each of four goods is sold once. A sale of what is gone raises."""

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, place, sales):
        self.place, self.sales = place, sales
        self.observation_space = spaces.Dict({"price": spaces.Box(0, 1, (1,))})
        if place == "obs":
            self.observation_space["action_mask"] = spaces.Box(0, 1, (4,))
        if place == "method":
            self.action_masks = lambda: self.stock.tolist()

    def results(self):
        obs = {"price": self.np_random.random(1, np.float32)}
        obs |= {"action_mask": self.stock.astype(np.float32)} if self.place == "obs" else {}
        masks = {"info": self.stock.copy(), "additive": np.zeros(4)}
        return obs, {"action_mask": masks[self.place]} if self.place in masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.clock = np.ones(4, bool), 0
        return self.results()

    def step(self, action):
        assert self.stock[action - 1] or not self.stock.any() or self.place == "additive"
        self.stock[action - 1], self.clock = False, self.clock + 1
        obs, info = self.results()
        return obs, 1.0, self.clock == self.sales, False, info


@pytest.mark.parametrize(
    ("place", "copies"), [("info", None), ("obs", None), ("method", None), ("info", 3), ("obs", 3)]
)
def test_a_mask_is_obeyed_and_may_be_empty_only_at_the_end(place, copies):
    def make(sales):
        makers = [lambda: Shop(place, sales)] * (copies or 1)
        return gym.vector.SyncVectorEnv(makers) if copies else makers[0]()

    assert found(lambda: make(4), 30) == []
    assert found(lambda: make(5), 30) == [("env.mask", "error")]


def test_a_mask_that_is_added_to_the_logits_is_not_taken_for_an_empty_one():
    assert found(lambda: Shop("additive", 5), 30) == []


class Teaching(Cart):
    """Its starts move with a level, which one of several rules raises."""

    def __init__(self, rule, fault=None):
        super().__init__(fault)
        self.rule, self.resets, self.steps, self.wins = rule, 0, 0, 0
        self.unseeded = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.state[0] += {
            "resets": min(0.5, self.resets / 100),
            "steps": min(0.5, self.steps / 50_000),
            "wins": min(5, self.wins // 3) / 10,
            "a flag": 0.3 * (self.wins > 0),
            "an unseeded generator": self.unseeded.uniform(0, 0.1),
        }[self.rule]
        return self.observe(), {}

    def step(self, action):
        results = super().step(action)
        self.steps, self.wins = self.steps + 1, self.wins + results[2]
        return results


@pytest.mark.parametrize("rule", ["resets", "steps", "wins"])
def test_a_curriculum_is_only_a_warning(rule):
    assert found(lambda: Teaching(rule)) == [("env.reset", "warning")]


class Widening(Swarm):
    calls = 0

    def draw(self, restart):
        self.calls += 1
        return super().draw(restart) * min(1 + self.calls // 40, 7)


def test_so_is_a_vectors_whose_stages_count_its_steps():
    assert found(Widening, 120) == [("env.reset", "warning")]
    assert found(lambda: Widening("velocity kept"), 120) == [("env.reset", "error")]


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("a flag", None),
        ("an unseeded generator", None),
        ("resets", "hidden state kept"),
        ("resets", "velocity kept"),
        ("wins", "clock kept"),
    ],
)
def test_what_a_reset_forgot_is_still_an_error(rule, fault):
    assert ("env.reset", "error") in found(lambda: Teaching(rule, fault))


class Mirrored(Swarm):
    def draw(self, restart):
        draws = super().draw(restart)
        if self.fault == "copies":
            draws[1::2] = -draws[::2]
        else:
            draws[:, 2] = {"components": -1, "one number": 1}[self.fault] * draws[:, 0]
        return draws


@pytest.mark.parametrize(
    ("kind", "severity"), [("components", "note"), ("copies", "warning"), ("one number", "error")]
)
def test_a_mirrored_start_is_no_error(kind, severity):
    assert found(lambda: Mirrored(kind), 100) == [("env.duplicate", severity)]
