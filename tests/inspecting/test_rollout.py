import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.inspecting.rollouts import GAMMA, LAMBDA, SLIPS, collect, gae, later, standardise
from workbench.core.errors import InputError
from workbench.inspecting.rollouts.check import check_rollout

STATED = {"gamma": GAMMA, "gae_lambda": LAMBDA}
FORMS = {
    "advantages": lambda a, d: {"advantages": a},
    "returns": lambda a, d: {"returns": a + d["values"]},
    "both": lambda a, d: {"advantages": a, "returns": a + d["values"]},
    "standardised": lambda a, d: {"advantages": standardise(a)},
    "standardised, returns": lambda a, d: {
        "advantages": standardise(a),
        "returns": a + d["values"],
    },
}


def complaints(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def without(data, *names):
    return {name: array for name, array in data.items() if name not in names}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stated", [STATED, {}])
def test_right_rollouts_pass_and_their_factors_are_found(form, stated):
    shapes = [(64, 8), (500, 1), (8, 100), (16, 16)]
    for seed in range(12):
        rewards = ("dense", "constant", "sparse")[seed % 3]
        data = collect(seed, *shapes[seed % 4], rewards, scale=10.0 ** (seed % 5 - 2))
        report = check_rollout(data | FORMS[form](gae(data), data) | stated)
        assert (report.verdict, complaints(report)) == ("pass", []), seed
        facts = report.data["rollout"]
        assert (facts["gamma"], facts["gae_lambda"]) == pytest.approx((GAMMA, LAMBDA), abs=1e-3)


@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize("stated", [STATED, {}])
def test_each_slip_is_named(slip, stated):
    code, compute = SLIPS[slip]
    for seed, form in list(enumerate(FORMS.values()))[bool(stated) :: 2]:
        data = collect(seed)
        found = complaints(check_rollout(data | form(compute(data), data) | stated))
        assert [(f.code, f.severity, f.evidence["formula"]) for f in found] == [
            (code, "error", slip)
        ], seed


@pytest.mark.parametrize(
    ("on_value", "on_trace", "words"),
    [
        (LAMBDA, GAMMA * LAMBDA, "swapped"),
        (GAMMA, LAMBDA, "γ is missing from the sum"),
        (GAMMA, GAMMA, "λ is missing"),
        (1, GAMMA * LAMBDA, "γ is missing from δ"),
        (GAMMA * LAMBDA, GAMMA * LAMBDA, "λ also multiplies"),
        (GAMMA, 0, "applied once"),
        (0.8, 0.4, "γ = 0.8 and λ = 0.5"),
    ],
)
def test_misplaced_factors_are_named(on_value, on_trace, words):
    data = collect()
    [found] = complaints(check_rollout(data | STATED | {"adv": gae(data, on_value, on_trace)}))
    assert found.code == "rollout.returns"
    assert words in found.message


def test_late_rewards_are_found_when_only_ends_are_paid():
    data = collect(rewards="sparse")
    report = check_rollout(data | {"advantages": gae(data, rewards=later(data["rewards"]))})
    assert report.findings[0].evidence["formula"] == "rewards-late"


def test_time_limits():
    data = collect(scale=5)
    stopped = gae(data, final_values=0 * data["values"])
    for given in (data, without(data, "final_values")):
        [found] = complaints(check_rollout(given | {"advantages": stopped}))
        assert (found.code, found.severity) == ("rollout.boundary", "warning")
        own = gae(data, final_values=data["values"])
        assert not complaints(check_rollout(given | {"advantages": own}))
    report = check_rollout(without(data, "final_values") | {"advantages": gae(data)})
    assert not complaints(report)
    assert "final_values" in report.not_checked["rollout.boundary"]
    folded = data["rewards"] + GAMMA * data["final_values"]
    assert not complaints(check_rollout(data | {"rewards": folded, "advantages": gae(data)}))


@pytest.mark.parametrize("convention", ["ended", "starts"])
def test_bare_dones_are_read_either_way(convention):
    data = collect()
    ended = data["terminated"] | data["truncated"]
    given = without(data, "terminated", "truncated", "final_values")
    given["dones"] = ended if convention == "ended" else later(ended)
    report = check_rollout(given | {"advantages": gae(data, terminated=ended)})
    assert not complaints(report)
    assert report.data["rollout"]["dones"] == convention
    [found] = complaints(check_rollout(given | {"advantages": SLIPS["flags-ignored"][1](data)}))
    assert found.evidence["formula"] == "flags-ignored"


def test_other_healthy_forms():
    data = collect()
    right, plain = gae(data), gae(data, on_trace=GAMMA) + data["values"]
    nothing = 0 * data["values"]
    ended = data["terminated"] | data["truncated"]
    reinforce = gae(data, on_trace=GAMMA, values=nothing, terminated=ended, last_values=nothing[0])
    undecayed = gae(data, 1, 1)
    cases = [
        data | STATED | {"advantages": right, "returns": plain},
        data | {"advantages": standardise(right, axis=0)},
        data | {"advantages": standardise(undecayed)},
        data | {"advantages": right.astype(np.float16)},
        data | STATED | {"advantages": torch.tensor(right).bfloat16()},
        {name: np.round(a.astype(float), 3) for name, a in (data | {"adv": right}).items()},
        {name: array.T for name, array in (data | {"adv": right}).items()},
        without(data, "last_values") | {"advantages": right},
        without(data, "values") | {"advantages": right, "returns": right + data["values"]},
        {"rewards": data["rewards"], "dones": ended, "returns": reinforce},
        {"rewards": data["rewards"], "dones": ended, "returns": standardise(reinforce)},
        {"rewards": data["rewards"], "returns": reinforce},
    ]
    for number, case in enumerate(cases):
        report = check_rollout(case)
        assert (report.verdict, complaints(report)) == ("pass", []), number


def test_returns_from_standardised_advantages_are_wrong():
    data = collect()
    scaled = standardise(gae(data))
    report = check_rollout(data | {"advantages": scaled, "returns": scaled + data["values"]})
    assert report.findings[0].evidence["formula"] == "standardised-returns"


def test_what_may_only_be_incomplete_is_no_error():
    data = collect()
    unflagged = without(data, "truncated", "final_values") | {"advantages": gae(data)}
    unrelated = {"rewards": data["rewards"], "returns": data["values"]}
    for arrays in (unflagged, unrelated):
        assert [finding.severity for finding in complaints(check_rollout(arrays))] == ["warning"]


def test_a_nan_is_traced_to_its_input():
    data = collect()
    data["rewards"][40, 3] = np.nan
    [found] = check_rollout(data | {"advantages": gae(data)}).findings
    assert (found.code, found.where.index) == ("value.nan", (40, 3))


def test_too_few_steps_are_inconclusive():
    data = collect(steps=2, copies=1)
    assert check_rollout(data | {"advantages": gae(data)}).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"advantages": None}, "needs `rewards`"),
        ({"values": np.zeros((3, 3))}, r"values has shape \[3, 3\]"),
        ({"terminated": np.full((64, 8), 0.5)}, "only 0 and 1"),
        ({"gamma": 99}, "from 0 to 1"),
        ({"values": "high"}, "not an array of numbers"),
    ],
)
def test_unusable_arrays_are_refused(changes, words):
    data = collect()
    with pytest.raises(InputError, match=words):
        check_rollout(data | {"advantages": gae(data)} | changes)


def test_a_real_stable_baselines3_buffer_passes_before_and_after_it_is_flattened():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env("CartPole-v1", 4, seed=0, env_kwargs={"max_episode_steps": 20})
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu")
    buffer, reports = model.rollout_buffer, []
    compute = buffer.compute_returns_and_advantage

    def checked(last_values, dones):
        compute(last_values, dones)
        reports.append(check_rollout(vars(buffer) | {"last_values": last_values, "dones": dones}))

    buffer.compute_returns_and_advantage = checked
    model.learn(512)
    reports.append(check_rollout(vars(buffer)))
    assert [complaints(report) for report in reports] == [[]] * 3
    assert all("rollout.boundary" in report.checked for report in reports)


def test_a_real_rsl_rl_sum_passes():
    from types import SimpleNamespace

    from rsl_rl.algorithms import PPO

    data = {name: torch.tensor(a).unsqueeze(-1) for name, a in collect(steps=24, copies=64).items()}
    storage = SimpleNamespace(
        num_transitions_per_env=24,
        rewards=data["rewards"] + GAMMA * data["values"] * data["truncated"],
        values=data["values"],
        dones=(data["terminated"] | data["truncated"]).byte(),
        returns=torch.zeros(24, 64, 1),
    )

    class Critic:
        get_hidden_state = reset = staticmethod(lambda **_: None)
        __call__ = staticmethod(lambda _: data["last_values"])

    settings = {"gamma": GAMMA, "lam": LAMBDA, "normalize_advantage_per_mini_batch": False}
    PPO.compute_returns(SimpleNamespace(storage=storage, critic=Critic(), **settings), None)
    for extra in ({}, {"time_outs": data["truncated"], "last_values": data["last_values"]}):
        report = check_rollout(vars(storage) | settings | extra)
        assert not complaints(report)
        assert report.data["rollout"]["standardised"]


def test_it_imports_no_heavy_library():
    code = "import sys, workbench.inspecting.rollouts.check; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in loaded
    assert not {"torch", "pandas", "scipy"} & set(loaded)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("left_out", [(), ("last_values",)])
def test_a_flattened_rollout_is_put_back_in_shape(order, left_out):
    data = collect(steps=32, copies=6)

    def flat(advantages):
        arrays = without(data, *left_out) | {"advantages": advantages}
        return check_rollout({name: array.ravel(order) for name, array in arrays.items()})

    report = flat(gae(data))
    assert complaints(report) == []
    assert "32 steps of 6 environments" in report.findings[0].message
    slips = [f.evidence["formula"] for f in complaints(flat(SLIPS["flags-ignored"][1](data)))]
    assert "flags-ignored" in slips
    assert flat(SLIPS["none"][1](data)).verdict == "fail"


def test_one_odd_step_of_one_copy_is_not_taken_for_a_seam():
    data = collect(steps=256, copies=1)
    data["terminated"][63] = data["truncated"][63] = False
    advantages = gae(data)
    data["rewards"][63] += 1
    assert check_rollout(data | {"advantages": advantages}).verdict == "fail"


def test_copies_first_without_last_values():
    data = collect()
    data["advantages"] = gae(data)
    last = data.pop("last_values")
    turned = {name: array.T for name, array in data.items()}
    longer = turned | {"values": np.c_[turned["values"], last]}
    for arrays in (turned, longer):
        report = check_rollout(arrays)
        assert [finding.code for finding in report.findings] == ["rollout.formula"]
        assert "read as [envs, steps]" in report.findings[0].message
    late = gae(data, last_values=last, rewards=later(data["rewards"]))
    report = check_rollout(turned | {"advantages": late.T})
    assert report.findings[0].evidence["formula"] == "rewards-late"


@pytest.mark.parametrize("smooth_axis", [None, 0, 1])
def test_a_right_sum_along_the_second_axis_is_wrong_if_the_first_is_time(smooth_axis):
    data = collect(steps=8, copies=64)
    if smooth_axis is not None:
        data["values"] = (data["values"] - 2).cumsum(1 - smooth_axis)
    data["advantages"] = gae(data)
    del data["last_values"]
    report = check_rollout({name: array.T for name, array in data.items()})
    assert report.data["rollout"]["formula"] == ("wrong-axis" if smooth_axis == 0 else "gae")
    assert ("If their first axis is time" in report.findings[0].message) == (smooth_axis != 0)
