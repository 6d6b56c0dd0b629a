"""The SAC presets, as `workbench train` and the page run them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench
from tests.learn.support import finish
from workbench.learn.checkpoint import read_checkpoint
from workbench.learn.job import TrainingJob
from workbench.learn.presets import settings_from
from workbench.learn.sac import planted_bugs
from workbench.learn.sac.settings import PITFALLS, SacSettings, WallSettings

ENVS = Path(__file__).with_name("box_envs.py")
SMALL = {"preset": "wall-sac", "device": "cpu", "eval_episodes": 30, "checkpoint_seconds": 100}


def train(values, resume=None, slices=None):
    return finish(TrainingJob(settings_from(SMALL | values), resume), slices)


def test_the_preset_reaches_its_goal_with_no_finding(cli):
    done = cli("train", "wall-sac", "--device", "cpu", "--json", "-")
    report = json.loads(done.stdout)
    assert (done.returncode, report["findings"]) == (0, [])
    assert "shape.broadcast" in report["checked"]
    assert report["data"]["initial_return"] < -10
    assert report["data"]["final_return"] >= -1

    run = Path(report["data"]["run"])
    drawn = json.loads((run / "sac.json").read_text())
    assert np.abs(np.subtract(*map(drawn["policy"].get, ("learned", "optimal")))).mean() < 0.015
    assert np.corrcoef(drawn["q"], drawn["realised"])[0, 1] > 0.9
    assert np.mean(drawn["q"]) == pytest.approx(np.mean(drawn["realised"]), abs=0.1)
    obs, _ = workbench.make_env("wall", 50, 1, "cpu").reset()
    actions = workbench.SAC.load(run, device="cpu").predict(obs)
    assert torch.equal(workbench.load_policy(run)(obs), actions)
    torch.testing.assert_close(torch.jit.load(run / "policy.pt")(obs), actions)


CAUGHT = {
    "broadcast": ("shape.broadcast", "error", "rewards + batch.discounts"),
    "summed-log-prob": ("policy.saturated", "warning", "log_prob.sum("),
    "float64-as-float32": ("bytes.dtype", "error", None),
    "transposed": ("shape.mismatch", "error", None),
    "column-major": ("bytes.layout", "warning", None),
    "no-log-std": ("shape.mismatch", "error", None),
    "nan-through-clip": ("value.nan", "error", ".log()"),
}


@pytest.mark.parametrize("pitfall", PITFALLS)
def test_each_pitfall_is_caught_and_its_absence_passes(pitfall, monkeypatch):
    monkeypatch.setenv("WORKBENCH_WATCH_RAISE", "1")
    values = {"pitfall": pitfall, "num_envs": 1000, "warm_up_steps": 1, "total_steps": 3000}
    found = [f for f in train(values).findings if f.code != "train.unsolved"]
    if pitfall == "none":
        assert found == []
        return
    code, severity, line = CAUGHT[pitfall]
    assert [(f.code, f.severity) for f in found] == [(code, severity)]
    if line:
        assert found[0].where.file == planted_bugs.__file__
        assert line in found[0].evidence["source"]


@pytest.mark.parametrize(
    "values",
    [
        {"num_envs": 50, "buffer_size": 250, "normalize_rewards": True, "total_steps": 600},
        {"env": f"{ENVS}:Reach", "num_envs": 3, "buffer_size": 20, "total_steps": 36},
        {"env": f"{ENVS}:Swarm", "num_envs": 2, "buffer_size": 50, "total_steps": 120},
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(values):
    values = values | {"nstep": 2, "warm_up_steps": 5, "min_buffer_size": 9, "watch": False}
    values |= {"updates_per_step": 25, "hidden": 8, "batch_size": 8}
    whole = train(values | {"checkpoint_seconds": 0}).data
    run = Path(train(values, slices=1).data["run"])  # in the warm-up
    assert train(values, run, slices=2).data["state"] == "stopped"
    assert train(values, run).data["final_return"] == whole["final_return"]
    ours, theirs = (
        read_checkpoint(Path(r, "checkpoint.pt"))["agent"]["sac"] for r in (run, whole["run"])
    )
    for part in ("networks", "replay"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)


@pytest.mark.parametrize("factory", ["Reach", "vector"])
def test_it_learns_a_users_gymnasium_environment(factory):
    values = {"env": f"{ENVS}:{factory}", "total_steps": 1600, "num_envs": 4, "batch_size": 64}
    report = train(values | {"warm_up_steps": 20, "gamma": 0.8, "learning_rate": 0.005})
    assert report.findings == []
    assert report.data["initial_return"] < -10
    assert report.data["final_return"] > -1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", r"needs a Box of float actions, and these are Discrete\(2\)"),
        ("tag-grid", "several roles"),
        ("pendulum", "Did you mean 'Pendulum-v1'"),
        ("Nothing-v3", "Nothing"),
        (f"{ENVS}:unbounded", "finite bounds"),
        (f"{ENVS}:absent", "has no function 'absent'"),
        (f"{ENVS}:Crashes", r"ZeroDivisionError.*box_envs.py, line \d+"),
    ],
)
def test_an_unusable_environment_is_named(env, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        train({"env": env})


def test_each_agent_of_a_users_kernel_learns_from_its_own_reward():
    values = {"env": f"{ENVS}:Swarm", "num_envs": 8, "total_steps": 6000, "batch_size": 64}
    report = train(values | {"warm_up_steps": 4, "gamma": 0.5, "learning_rate": 0.01})
    assert (report.findings, report.data["updates"]) == ([], 6000 // 40 - 5)
    assert report.data["initial_return"] < -1.5 < -0.4 < report.data["final_return"]


def test_a_nan_from_the_environment_fails_the_run():
    report = train({"env": f"{ENVS}:NanReward"})
    assert (report.data["state"], report.findings[0].code) == ("failed", "value.nan")
    assert "reward" in report.findings[0].message


def test_another_environment_brings_its_defaults_and_needs_trust():
    settings = settings_from({"preset": "wall-sac", "env": " Ant-v5", "gamma": 0.5})
    assert (settings.env, settings.num_envs, settings.gamma) == ("Ant-v5", 1, 0.5)
    assert settings.names_server_files
    assert not any(kind().names_server_files for kind in (WallSettings, SacSettings))
    with pytest.raises(workbench.WorkbenchError, match="at most 1,024 single environments"):
        TrainingJob(WallSettings().changed({"env": "Pendulum-v1"}))


def test_the_manual_has_every_default():
    manual = (
        (Path(__file__).parents[2] / "docs/training.md").read_text().split("## SAC's settings")[1]
    )
    rows = re.findall(
        r"^\| `(\w+)` \| (\S+) \| ([^\s|]*) ?\|", manual.split("\n##")[0], re.MULTILINE
    )
    for kind, column in ((SacSettings, 0), (WallSettings, 1)):
        listed = {name: (cells[column] or cells[0]).lower() for name, *cells in rows}
        defaults = {name: str(value).lower() for name, value in kind().values().items()}
        assert listed == {k: v for k, v in defaults.items() if k not in ("seed", "device")}
