"""Partial resets, and the first step's time."""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from tests.envs.conventions import DISCRETE, Walk
from workbench.envs import foreign

CODE = "env.partial-reset"


class Native:
    """A generator that cannot be found, as one in C is."""

    def __init__(self, seed):
        self.seed, self.calls = seed or 0, 0

    def uniform(self, low, high, size):
        self.calls += 1
        return np.random.default_rng([self.seed, self.calls]).uniform(low, high, size)


class Sledges(gym.vector.VectorEnv):
    """Each observes its last two places. Its speed and its step counter are hidden."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), float)
    single_action_space = gym.spaces.Box(-1, 1, ())

    def __init__(self, *traits, count=6):
        self.traits, self.num_envs = traits, count
        self.speed, self.clock, self.places = np.zeros(count), np.zeros(count), np.zeros((count, 2))

    def observe(self):
        blur = self.rng.uniform(-0.01, 0.01, self.places.shape) if "blurred" in self.traits else 0
        return self.places + blur

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = Native(seed) if "native" in self.traits else np.random.default_rng(seed)
        mask = None if "whole" in self.traits else (options or {}).get("reset_mask")
        faults, rows = (
            (self.traits, mask) if mask is not None else ((), np.ones(self.num_envs, bool))
        )
        if "refuses" in faults:
            raise NotImplementedError("all or none")
        rows = rows | ("all" in faults)
        rows = np.unique(rows.astype(int)) if "mask as index" in faults else np.flatnonzero(rows)
        rng = np.random.default_rng(0) if "reseeds" in faults else self.rng
        draws = rng.uniform(-1, 1, (1 if "one draw" in faults else len(rows), 1))
        self.places[rows, "old frame" in faults :] = draws
        self.speed[[] if "old speed" in faults else ... if "all speeds" in faults else rows] = 0
        self.clock[[] if "old clock" in faults else ... if "all clocks" in faults else rows] = 0
        if "frame for all" in faults:
            self.places[:, 0] = self.places[:, 1]
        obs = self.observe()
        if "zeros for others" in faults:
            obs[~mask] = 0
        return obs[rows] if "only those" in faults else obs, {}

    def step(self, actions):
        gusts = self.rng.uniform(-0.01, 0.01, self.num_envs) if "windy" in self.traits else 0
        self.speed = 0.9 * self.speed + 0.02 * actions + gusts
        self.places = np.column_stack([self.places[:, 1], self.places[:, 1] + self.speed])
        self.clock += 1
        return (
            self.observe(),
            self.speed.copy(),
            np.abs(self.places[:, 1]) > 1.05,
            self.clock >= 12,
            {},
        )


def check(*traits, count=6, seed=0):
    return workbench.check_env(lambda: Sledges(*traits, count=count), steps=30, seed=seed)


def found(report):
    return [(f.severity, f.evidence["kind"]) for f in report.findings if f.code == CODE]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.sets(st.sampled_from(["windy", "blurred", "native", "only those"])),
    st.integers(2, 9),
    st.integers(0, 10**6),
)
def test_no_healthy_design_is_blamed(traits, count, seed):
    report = check(*traits, count=count, seed=seed)
    assert found(report) == []
    assert (CODE in report.checked) == ("native" not in traits or not traits & {"windy", "blurred"})


@pytest.mark.parametrize("noise", [(), ("windy", "blurred")])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("all", "disturbed"),
        ("mask as index", "disturbed"),
        ("all speeds", "disturbed"),
        ("all clocks", "clock"),
        ("zeros for others", "misreported"),
        ("old frame", "stale"),
        ("old speed", "stale"),
        ("old clock", "stale clock"),
    ],
)
def test_each_fault_is_found(fault, kind, noise):
    ((severity, its_kind),) = found(check(fault, *noise))
    assert (severity, its_kind.split(" obs")[0]) == ("error", kind)


@pytest.mark.parametrize("fault", ["reseeds", "one draw"])
def test_starts_that_are_no_new_draws_are_found(fault):
    assert found(check(fault)) == [("error", "stale start")]


def test_a_fault_that_shows_only_in_what_the_reset_returns_is_a_warning():
    assert found(check("frame for all")) == [("warning", "misreported")]


def test_a_leap_is_found_even_with_a_generator_in_native_code():
    assert found(check("all", "native", "windy")) == [("error", "disturbed")]


@pytest.mark.parametrize(("trait", "why"), [("whole", "as a whole"), ("refuses", "all or none")])
def test_one_that_takes_no_partial_reset_is_not_checked(trait, why):
    report = check(trait)
    assert (report.verdict, report.data["partial_resets"]) == ("pass", False)
    assert why in report.not_checked[CODE]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vectors_pass(mode):
    report = workbench.check_env(
        lambda: SyncVectorEnv([lambda: Walk(DISCRETE)] * 4, autoreset_mode=mode), steps=30
    )
    assert (report.findings, CODE in report.checked) == ([], True)


def test_the_first_reset_and_step_are_timed_apart(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(foreign, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Compiling(Walk):
        resets = steps = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            clock.now += 3 if self.resets == 1 else 0.5
            return super().reset(seed=seed)

        def step(self, action):
            self.steps += 1
            clock.now += 8 if self.steps == 1 else 0.25
            return super().step(action)

    report = workbench.check_env(lambda: Compiling(DISCRETE), steps=30)
    times = [report.data[f"first_{call}_seconds"] for call in ("reset", "step")]
    assert (times, report.data["steps_per_second"]) == ([3, 8], 4)
    assert "the first step, 8,000.0 ms" in str(report)
