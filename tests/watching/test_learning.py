"""The learning checks, on the mutation benchmark's trainers: its quick, seeded part."""

import contextlib
import itertools
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.mutations.cases import find_case
from tests.watching.parts import serious

# Each fault, with the code and the slip that must name it.
FAULTS = {
    "dqn_deque/old-observation": ("acting.observation", "stale"),
    "td3_reach/reset-observation-dropped": ("acting.observation", "reset-dropped"),
    "dqn_deque/worst-action": ("acting.worst", "worst"),
    "dqn_deque/states-swapped": ("data.misaligned", "swapped"),
    "dqn_deque/greedy-value-trained": ("data.misaligned", "other-action"),
    "dqn_duelling/reward-one-slot-late": ("data.misaligned", "other-rows"),
    "dqn_duelling/next-state-of-another-row": ("data.misaligned", "other-next"),
    "dqn_duelling/unfilled-slots": ("data.unreal", "unfilled"),
    "dqn_duelling/reset-steps-stored": ("data.unreal", "reset-steps"),
    "ppo_batched/observations-overwritten": ("data.unreal", "overwritten"),
    "ppo_flat/advantages-flattened-differently": ("data.misaligned", "misordered"),
    "ppo_gaussian/actions-shifted": ("data.misaligned", "shifted"),
    "ddpg_pendulum/torque-stored": ("data.action-scale", "scale"),
    "c51_pixels/inverted-mask": ("value.target", "mask-inverted"),
    "dqn_deque/no-mask": ("value.target", "mask-missing"),
    "dqn_deque/bootstrap-from-present": ("value.target", "present-state"),
    "dqn_deque/time-limit-as-end": ("value.target", "time-limit"),
    "sac_hover/bootstrap-from-next-episode": ("value.target", "next-episode"),
    "sac_hover/entropy-sign-in-target": ("value.target", "entropy-sign"),
    "actor_critic_grid/gradient-through-bootstrap": ("value.target", "gradient"),
    "ppo_flat/inverted-mask": ("rollout.boundary", "flags-inverted"),
    "ppo_gaussian/sums-run-forwards": ("rollout.returns", "forwards"),
    "ppo_gaussian/flipped-sign": ("policy.direction", "reversed"),
    "ddpg_pendulum/actor-lowers-critic": ("policy.direction", "lowers-critic"),
    "grpo_tokens/ratio-upside-down": ("policy.direction", "ratio"),
    "grpo_tokens/optimistic-clip": ("policy.direction", "clip"),
    "a2c_shared/advantage-not-detached": ("policy.direction", "undetached"),
    "a2c_shared/entropy-without-its-minus": ("policy.bonus", None),
    "grpo_tokens/distance-rewarded": ("policy.bonus", None),
}
# Each healthy trainer, with what the report must have understood of its target.
UNDERSTOOD = {
    "dqn_deque/healthy": ("DQN", {"gamma": 0.98, "reward_scale": 1, "time_limits": "bootstraps"}),
    "dqn_duelling/three-step-targets": ("DQN", {"gamma": 0.95, "steps": 3, "reward_scale": 1}),
    "c51_pixels/random-shifts": ("C51", {"gamma": 0.9}),
    "ddpg_pendulum/minimised-cost": ("DDPG or TD3", {"gamma": 0.97, "reward_scale": -1}),
    "sac_hover/healthy": ("SAC", {"gamma": 0.96, "terminations": "stops"}),
    "td3_reach/model-rollouts": ("DDPG or TD3", {"gamma": 0.95}),
    "a2c_shared/healthy": ("A2C", {"gamma": 0.95, "terminations": "stops"}),
    "actor_critic_grid/healthy": ("A2C", {"gamma": 0.9, "terminations": "stops"}),
    "ppo_flat/scaled-rewards": ("PPO", {"gamma": 0.98, "gae_lambda": 0.9, "reward_scale": 0.1}),
    "ppo_gaussian/healthy": ("PPO", {"gamma": 0.95}),
    "ppo_batched/healthy": ("PPO", {"gamma": 0.96, "gae_lambda": 0.85}),
    "grpo_tokens/healthy": ("GRPO", {}),
}
DECOYS = [
    "dqn_deque/two-step-retrace",
    "dqn_duelling/mirrored-samples",
    "td3_reach/hindsight-relabelling",
    "ppo_flat/intrinsic-rewards",
]


class EnoughError(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a case's source as a script, for 36 optimiser steps. Returns the weights by then."""

    def script(source, most=36):
        path = tmp_path / "train.py"
        path.write_text(source)
        monkeypatch.setattr(sys, "argv", [str(path)])
        steps, weights = itertools.count(1), []

        def count(optimiser, *_):
            weights[:] = [w.tolist() for group in optimiser.param_groups for w in group["params"]]
            if next(steps) > most:
                raise EnoughError

        with register_optimizer_step_pre_hook(count), contextlib.suppress(EnoughError):
            runpy.run_path(str(path), run_name="__main__")
        return weights

    return script


@pytest.mark.parametrize("label", FAULTS)
def test_a_fault_gets_one_finding_at_a_right_line_within_a_few_dozen_updates(watched, run, label):
    case = find_case(label)
    report = watched(run, case.source)
    assert len(serious(report)) == 1
    finding = report.findings[0]
    assert (finding.code, finding.evidence.get("slip")) == FAULTS[label]
    assert finding.where.line in case.edited_lines | case.also_lines


@pytest.mark.parametrize("label", UNDERSTOOD)
def test_a_healthy_trainer_passes_with_the_settings_that_it_really_has(watched, run, label):
    most = 300 if "grid" in label else 36  # That one has a single row in each update.
    report, (name, figures) = watched(run, find_case(label).source, most), UNDERSTOOD[label]
    learning = report.data["learning"]
    assert serious(report) == []
    assert learning["algorithm"]["name"] == name
    assert {key: learning["target"][key] for key in figures} == {
        key: value if isinstance(value, str) else pytest.approx(value, abs=1e-3)
        for key, value in figures.items()
    }


def test_a_script_with_a_default_device_is_understood_as_well(watched, run):
    with torch.device("cpu"):
        report = watched(run, find_case("ppo_batched/healthy").source)
    assert (serious(report), report.data["learning"]["algorithm"]["name"]) == ([], "PPO")
    assert "data.unreal" in report.checked


@pytest.mark.parametrize("label", DECOYS)
def test_a_sound_design_that_looks_like_a_fault_is_left_alone(watched, run, label):
    assert serious(watched(run, find_case(label).source)) == []


def test_names_play_no_part(watched, run):
    case = find_case("dqn_duelling/bootstrap-from-present")
    names = "online|lagged|alive|tail|goal|guess|ring|before|after|payoff|choice|rewards|terms|obs"
    source = re.sub(rf"\b({names})\b", lambda found: f"x{found[0][::-1]}", case.source)
    (finding,) = watched(run, source).findings
    assert (finding.code, finding.where.line) == ("value.target", case.line)


def test_following_a_faulty_scripts_statements_leaves_its_weights_and_no_tracer(watched, run):
    source, ends = find_case("ppo_flat/trace-crosses-episodes").source, []

    def train():
        ends.append(run(source))

    train()
    report = watched(train)
    assert [finding.code for finding in report.findings] == ["rollout.boundary"]
    assert ends[0] == ends[1]
    assert sys.gettrace() is None


def test_rows_that_are_in_no_log_are_said_to_be_unchecked(watched, run):
    drawn = "ring.draw(48)\n"
    scaled = f"{drawn}    s, s2 = (torch.tensor(x.numpy() * 3) for x in (s, s2))\n"
    source = find_case("dqn_duelling/healthy").source.replace(drawn, scaled)
    report = watched(run, source)
    assert (report.verdict, report.findings) == ("pass", [])
    assert {"value.target", "data.misaligned", "data.unreal"} <= report.not_checked.keys()
    assert "No training row was found" in report.data["learning"]["rows"]["words"]


def test_a_reset_may_give_an_info_for_each_environment(watched):
    class Lanes:
        def reset(self):
            self.places = np.zeros((2, 1), np.float32)
            return self.places, np.array([{}, {}])

        def step(self, actions):
            self.places = self.places + np.array([[1], [2]], np.float32)
            never = np.zeros(2, bool)
            return self.places, np.ones(2), never, never, np.array([{}, {}])

    def act():
        lanes, net = Lanes(), torch.nn.Linear(1, 2)
        places, _ = lanes.reset()
        for _ in range(40):
            places, *_ = lanes.step(net(torch.from_numpy(places)).argmax(1).numpy())

    assert "the present observation at" in watched(act).data["learning"]["acting"]["words"]
