"""Range sensors, histories, wrapped batches and two-stage curricula, beside faults like them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from tests.inspecting.env_zoo import Cart, Swarm
from tests.inspecting.test_env_designs import found


class Ranging(Cart):
    """Also gives the distance to a wall that it sees only from one side."""

    def __init__(self, fault=None, farthest=np.inf):
        super().__init__(fault)
        ray = spaces.Box(0, farthest, (1,))
        self.observation_space = spaces.Dict(cart=spaces.Box(-np.inf, np.inf, (3,)), ray=ray)

    def observe(self):
        cart = self.state.copy()
        ray = np.inf if cart[0] > 0.05 else 1 + cart[0] ** 2
        if self.fault == "overflows":
            ray = np.inf if 12 < self.clock < 20 else 1e3 ** min(self.clock, 12)
        if self.fault == "never recovers":
            ray = np.inf if self.clock > 5 else 1
        if self.fault == "leaves its range":
            ray = np.inf if self.clock > 5 else 1 + self.clock
        if self.fault == "overflows for good":
            ray = np.inf if self.clock > 5 else 100.0**self.clock
        if self.fault == "a signed value" and self.clock == 5:
            cart[1] = np.inf
        return {"cart": cart, "ray": np.array([ray], "f")}


SENSOR = ("value.inf", "note")


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_a_range_sensor_gets_a_note_and_every_check(mode):
    def make():
        return SyncVectorEnv([Ranging] * 2, autoreset_mode=mode) if mode else Ranging()

    report = workbench.check_env(make, against=make, steps=100)
    assert [(finding.code, finding.severity) for finding in report.findings] == [SENSOR]
    assert (report.verdict, report.not_checked) == ("pass", {})


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("overflows", "value.inf"),
        ("overflows for good", "value.inf"),
        ("never recovers", "value.inf"),
        ("a signed value", "value.inf"),
        ("infinite reward", "value.inf"),
        ("NaN", "value.nan"),
        ("NaN kept", "env.reset"),
        ("velocity kept", "env.reset"),
        ("one number", "env.duplicate"),
    ],
)
def test_a_fault_beside_a_range_sensor_is_an_error(fault, code):
    assert {c for c, severity in found(lambda: Ranging(fault), 150) if severity == "error"} == {
        code
    }


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_a_sensor_may_stay_out_of_range_until_the_episode_ends(mode):
    def make():
        return Ranging("leaves its range")

    vector = (lambda: SyncVectorEnv([make] * 2, autoreset_mode=mode)) if mode else make
    assert found(vector, 100) == [SENSOR]


def test_an_infinity_that_the_space_forbids_is_an_error():
    assert ("value.inf", "error") in found(lambda: Ranging(farthest=9), 50)


def stacked(frames, mode, fault=None):
    def make():
        return wrappers.FrameStackObservation(Cart(fault), frames)

    return SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make()


@settings(max_examples=2, deadline=None, derandomize=True)
@given(st.integers(2, 60), st.sampled_from([None, *AutoresetMode]))
def test_a_history_may_start_filled_with_its_first_frame(frames, mode):
    assert found(lambda: stacked(frames, mode), 100) == []


@pytest.mark.parametrize(("frames", "mode"), [(3, AutoresetMode.DISABLED), (50, None)])
def test_a_history_does_not_hide_components_from_one_number(frames, mode):
    assert found(lambda: stacked(frames, mode), 100) == []
    assert found(lambda: stacked(frames, mode, "one number"), 100) == [("env.duplicate", "error")]


def test_a_goal_that_is_drawn_with_the_start_is_no_frame_of_a_history():
    class Arrived(Cart):
        def observe(self):
            self.goal = self.goal if self.clock else self.state[0]
            return np.array([*self.state[:2], self.goal])

    warning = [("env.duplicate", "warning")]
    assert found(Arrived, 600) == warning
    assert found(lambda: wrappers.FrameStackObservation(Arrived(), 3), 600) == warning


class Simulator(gym.Env):
    """A batch that is no VectorEnv, as Isaac Lab's are."""

    def __init__(self, fault=None):
        self.swarm = Swarm(fault)
        self.metadata = self.swarm.metadata | {"render_modes": []}
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(self.swarm, name))
            setattr(self, f"single_{name}", getattr(self.swarm, f"single_{name}"))
        self.num_envs, self.reset, self.step = 12, self.swarm.reset, self.swarm.step


def registered(fault=None):
    spec = gym.envs.registration.EnvSpec("Simulator-v0", Simulator, disable_env_checker=True)
    return gym.make(spec, fault=fault)


def test_a_batch_behind_gymnasiums_wrappers_is_seen_whole():
    def narrowed():
        space = spaces.Box(-np.inf, np.inf, (12, 3))
        return wrappers.TransformObservation(registered(), lambda obs: 2 * obs, space)

    for make in (registered, narrowed):
        report = workbench.check_env(make, steps=100)
        assert (report.findings, report.not_checked, report.data["num_envs"]) == ([], {}, 12)
    assert found(lambda: registered("one stream"), 100) == [("env.duplicate", "error")]


def test_a_wrapper_that_shows_one_of_a_batch_is_a_single_environment():
    class First(gym.Wrapper):
        def __init__(self):
            super().__init__(Cart())
            self.env.num_envs, self.env.action_space = 4, spaces.Box(-1, 1, (4, 1))
            self.action_space = spaces.Box(-1, 1, (1,))

    assert workbench.check_env(First, steps=50).data["num_envs"] == 1


class Promoted(Cart):
    """Its starts move once, when a count is reached."""

    def __init__(self, rule, fault=None):
        super().__init__(fault)
        self.rule, self.resets, self.steps, self.wins, self.lucky = rule, 0, 0, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.state[0] += (
            0.4
            * {
                "resets": self.resets > 10,
                "steps": self.steps > 350,
                "wins": self.wins >= 8,
                "a rare flag": self.lucky,
            }[self.rule]
        )
        return self.observe(), {}

    def step(self, action):
        results = super().step(action)
        self.steps, self.wins = self.steps + 1, self.wins + results[2]
        self.lucky |= results[2] and action[0] > 0.8
        return results


@pytest.mark.parametrize("rule", ["steps", "wins"])
def test_a_curriculum_of_two_stages_is_only_a_warning(rule):
    assert found(lambda: Promoted(rule), 400) == [("env.reset", "warning")]


@pytest.mark.parametrize(
    ("rule", "fault"),
    [("a rare flag", None), ("resets", "hidden state kept"), ("wins", "clock kept")],
)
def test_what_a_reset_forgot_is_no_second_stage(rule, fault):
    assert ("env.reset", "error") in found(lambda: Promoted(rule, fault), 400)


class Fuelled(Cart):
    """Burns fuel that no reset refills. That shows only once it is gone."""

    def __init__(self, burns, then):
        super().__init__()
        self.burns, self.then, self.fuel = burns, then, 330.0

    def step(self, action):
        self.fuel -= 1 if self.burns == "by the step" else 2 * abs(action[0])
        effect = self.then if self.fuel <= 0 else None
        obs, reward, ended, *rest = super().step(0 * action if effect == "drifts" else action)
        return obs, reward - (effect == "pays"), ended or effect == "ends", *rest


@pytest.mark.parametrize(
    ("burns", "then", "severity"),
    [
        ("by the step", "drifts", "error"),
        ("by the step", "ends", "error"),
        ("by the action", "pays", "error"),
        ("by the step", "pays", "warning"),  # the same as a penalty that a curriculum brings in
    ],
)
def test_fuel_that_is_never_refilled_is_no_second_stage(burns, then, severity):
    assert ("env.reset", severity) in found(lambda: Fuelled(burns, then), 200)


@pytest.mark.parametrize(("at", "expected"), [(70, [("env.reset", "warning")]), (330, [])])
def test_a_stage_that_moves_all_copies_at_once_is_no_shared_random_number(at, expected):
    class Staged(Swarm):
        calls = 0

        def draw(self, restart):
            self.calls += 1
            draws = super().draw(restart)
            draws[:, 2] += 5 * (self.calls > at)
            return draws

    assert found(Staged, 100) == expected


class Endless(Cart):
    def step(self, action):
        self.state *= 0.5
        return *super().step(action)[:2], False, False, {}


def test_a_run_in_which_no_episode_ends_is_inconclusive():
    report = workbench.check_env(Endless, steps=20)
    assert (report.verdict, report.reason[:31]) == (
        "inconclusive",
        "No episode ended in 1,100 steps",
    )
    assert {"env.autoreset", "env.reset"} == set(report.not_checked)
    assert not set(report.not_checked) & set(report.checked)


def test_a_short_run_goes_on_until_an_episode_has_ended():
    report = workbench.check_env(lambda: gym.make("Pendulum-v1"), steps=20)
    assert (report.verdict, report.not_checked, report.data["steps"]) == ("pass", {}, 201)


def test_a_check_that_saw_nothing_lists_nothing():
    class Wordy(Cart):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Text(4)

        def observe(self):
            return "cart"

    class Broken(Cart):
        def reset(self, **_):
            raise KeyError("no level")

    assert workbench.check_env(Broken, against=Cart).checked == []
    report = workbench.check_env(Wordy, steps=50)
    assert (report.verdict, "env.space" in report.checked) == ("inconclusive", False)
