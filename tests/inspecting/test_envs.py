import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

import workbench
from tests.inspecting.env_zoo import MODES, SINGLE_FAULTS, VECTOR_FAULTS, Cart, Swarm
from tests.inspecting.helpers import codes
from tests.inspecting.other_envs import GRID_SLIPS, Camera, Drift, Grid, Noise
from workbench.core.errors import InputError

BROKEN = [
    pytest.param(kind, fault, code, id=f"{kind.__name__}: {fault}")
    for kind, faults in ((Cart, SINGLE_FAULTS), (Swarm, VECTOR_FAULTS), (Grid, GRID_SLIPS))
    for fault, code in faults.items()
]
GYMNASIUMS = [
    name
    for name, spec in gym.registry.items()
    if any(family in str(spec.entry_point) for family in ("classic_control", "toy_text"))
    and not name.endswith("CartPole-v0")
]


def ours(**options):
    return workbench.make_env("cartpole", 8, seed=0, **options)


def batch(name, mode):
    return gym.make_vec(name, 2, "sync", vector_kwargs={"autoreset_mode": mode})


def stable_baselines3():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(make_vec_env("CartPole-v1", 2))


HEALTHY = {
    "single": Cart,
    "same-step": Swarm,
    "next-step": lambda: Swarm(real="next"),
    "grid": Grid,
    "noise": Noise,
    "camera": Camera,
    "ours": ours,
    "Gymnasium's vector": lambda: gym.make_vec("CartPole-v1", 8),
    "no autoreset": lambda: batch("CartPole-v1", AutoresetMode.DISABLED),
    "tuples": lambda: batch("Blackjack-v1", AutoresetMode.SAME_STEP),
    "stacked": lambda: wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4),
    "normalised": lambda: wrappers.NormalizeObservation(gym.make("CartPole-v1")),
    "Stable-Baselines3": stable_baselines3,
}


@pytest.mark.parametrize(("kind", "fault", "code"), BROKEN)
def test_a_fault_is_named_and_nothing_else(kind, fault, code):
    report = workbench.check_env(lambda: kind(fault), steps=300 if kind is Cart else 100)
    assert set(codes(report, "error")) == {code}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_environments_pass_every_check(name):
    report = workbench.check_env(HEALTHY[name], steps=150)
    assert (report.findings, report.not_checked) == ([], {})
    assert report.data["steps_per_second"] > 0


@pytest.mark.parametrize("name", GYMNASIUMS)
def test_gymnasiums_own_pass(name):
    assert codes(workbench.check_env(lambda: gym.make(name), steps=650)) == []


@pytest.mark.parametrize(
    ("real", "declared"), [("same", "next"), ("next", "same"), ("no", "same"), ("no", "next")]
)
def test_the_real_autoreset_is_found(real, declared):
    [found] = workbench.check_env(lambda: Swarm(real=real, declared=declared), steps=100).findings
    assert (found.code, found.evidence["real"]) == (
        "env.autoreset",
        "disabled" if real == "no" else f"{real}-step",
    )


def test_what_is_by_design_is_no_error():
    [fixed] = workbench.check_env(Swarm("fixed start"), steps=100).findings
    assert (fixed.code, fixed.severity) == ("env.duplicate", "note")
    report = workbench.check_env(lambda: ours(copy=False), steps=100)
    assert (set(codes(report)), report.verdict) == ({"env.aliased"}, "pass")


def test_a_nan_and_a_crash_are_placed():
    [nan] = workbench.check_env(lambda: Cart("NaN"), steps=100).findings
    assert (nan.where.step, nan.evidence["columns"], nan.evidence["stage"]) == (8, [2], "env")
    [crash] = workbench.check_env(lambda: Cart("raises"), steps=100).findings
    assert (crash.where.file.endswith("env_zoo.py"), crash.where.step) == (True, 11)


@pytest.mark.parametrize(
    "reference",
    [
        "CartPole-v1",
        lambda: gym.make_vec("CartPole-v1", 8),
        lambda: batch("CartPole-v1", MODES["same"]),
    ],
)
def test_our_kernel_agrees_with_gymnasium(reference):
    report = workbench.check_env(ours, against=reference, steps=100)
    assert report.findings == []
    assert report.data["against"]["transitions"] >= 200


def test_the_first_difference_is_placed():
    def heavier():
        env = gym.make("CartPole-v1")
        env.unwrapped.gravity = 9.82
        return env

    class Late(Swarm):
        def step(self, actions):
            obs, reward, *rest = super().step(actions)
            self.calls = getattr(self, "calls", 0) + 1
            reward[7] += 0.01 * (self.calls == 74)
            return obs, reward, *rest

    [found] = workbench.check_env(ours, against=heavier, steps=50).findings
    assert (found.code, found.where.step, found.evidence["column"]) == ("env.differs", 0, 3)
    [found] = workbench.check_env(Swarm, against=Late, steps=100).findings
    assert [found.evidence[key] for key in ("step", "copy", "field")] == [73, 7, "reward"]


@pytest.mark.parametrize(
    ("target", "words"),
    [(3, "Expected an environment"), (lambda: 3, "no reset"), (lambda size: 3, "'size'")],
)
def test_what_is_no_environment_is_refused(target, words):
    with pytest.raises(InputError, match=words):
        workbench.check_env(target)


@pytest.mark.parametrize(("multiplies", "expected"), [(True, ["env.reset"]), (False, [])])
def test_a_float_clock_does_not_hide_a_surviving_nan(multiplies, expected):
    assert codes(workbench.check_env(lambda: Drift(multiplies), steps=40)) == expected
