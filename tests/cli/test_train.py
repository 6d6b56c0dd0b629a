import json
import signal

import gymnasium
import pytest
import torch

import workbench
from benchmarks.strain.common import require_works
from tests import forked
from tests.support import wait_until

SHORT = ("--device", "cpu", "--set", "total_steps=120000", "--set", "checkpoint_seconds=0.3")


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments: require_works(forked.run(*arguments, cwd=tmp_path), [0, 1, 2])


def metrics(run):
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in record.items() if k != "steps_per_second"} for record in records]


def play_in_gymnasium(policy, episodes):
    envs = gymnasium.make_vec("CartPole-v1", episodes, vectorization_mode="sync")
    obs, _ = envs.reset(seed=1000)
    generator, total, playing = torch.Generator().manual_seed(0), 0, True
    while True:
        actions = policy(torch.from_numpy(obs)).softmax(-1).multinomial(1, generator=generator)
        obs, rewards, terminated, truncated, _ = envs.step(actions[:, 0].numpy())
        total += (rewards * playing).sum()
        playing = playing & ~(terminated | truncated)
        if not playing.any():
            return total / episodes


@pytest.mark.parametrize("seed", range(5))
def test_the_preset_solves_cartpole_here_and_in_gymnasium(cli, seed):
    done = cli("train", "cartpole", "--seed", seed, "--json", "-")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["format"]) == (0, "pass", 1)
    assert "100%" in done.stderr
    assert report["data"]["initial_return"] < 40
    assert report["data"]["final_return"] >= 475
    assert play_in_gymnasium(workbench.load_policy(report["data"]["run"]), 100) >= 475


def test_an_interrupted_and_then_killed_run_resumes_bit_for_bit(cli, runs, tmp_path):
    cli("train", "cartpole", *SHORT, "--runs", tmp_path / "whole")
    (whole,) = (tmp_path / "whole").iterdir()

    def stop_after(lines, how, *arguments):
        process = forked.Command("train", *arguments, cwd=tmp_path)
        wait_until(lambda: any(f.read_text().count("\n") >= lines for f in runs.glob("*/metrics*")))
        process.send_signal(how)
        done = process.wait()
        return done.stdout, done.returncode

    said, status = stop_after(5, signal.SIGINT, "cartpole", *SHORT)
    (run,) = runs.iterdir()
    assert status == 130
    assert f"workbench train --resume {run}" in said
    assert json.loads((run / "status.json").read_text())["step"] == metrics(run)[-1]["step"]
    assert stop_after(30, signal.SIGKILL, "--resume", run)[1] == -signal.SIGKILL
    assert len(metrics(run)) >= 30

    assert cli("train", "--resume", run.name).returncode == 0
    assert metrics(run) == metrics(whole)
    ours, theirs = (workbench.load_policy(folder).state_dict() for folder in (run, whole))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_resuming_takes_more_steps_but_no_other_settings_and_no_damaged_checkpoint(
    cli, runs, tmp_path
):
    (tmp_path / "tiny.yaml").write_text("total_steps: 2048\nlearning_rate: 1e-3\n")
    done = cli("train", "tiny.yaml")
    assert (done.returncode, "warning train.unsolved" in done.stdout) == (0, True)
    (run,) = runs.iterdir()
    assert cli("train", "--resume", run, "--set", "total_steps=4096").returncode == 0
    assert [record["step"] for record in metrics(run)] == [2048, 4096]
    assert (run / "findings.jsonl").read_text().count("train.unsolved") == 1

    assert "already at step 4,096" in cli("train", "--resume", run, "--set", "total_steps=9").stderr
    refused = cli("train", "--resume", run, "--set", "hidden=8")
    assert refused.returncode == 2
    assert "hidden: the run was saved with 32" in refused.stderr

    content = bytearray((run / "checkpoint.pt").read_bytes())
    weights = workbench.load_policy(run)[2].weight.numpy().tobytes()
    content[content.index(weights) + 5] ^= 1
    (run / "checkpoint.pt").write_bytes(content)
    refused = cli("train", "--resume", run)
    assert refused.returncode == 2
    assert "checkpoint.pt is damaged" in refused.stderr
    assert (run / "checkpoint.pt").read_bytes() == content


def test_a_built_in_environment_without_a_preset_trains_by_its_name(cli, runs):
    done = cli("train", "catch", "--set", "total_steps=4096")
    (run,) = runs.iterdir()
    assert (done.returncode, "-catch-" in run.name) == (0, True)
    assert metrics(run)


def test_a_finding_outlives_a_resumption_once(cli, runs):
    cli("train", "cartpole", "--set", "sampler=shared-stream", "--set", "total_steps=8192")
    (run,) = runs.iterdir()
    found = [json.loads(line) for line in (run / "findings.jsonl").read_text().splitlines()]
    report = json.loads(cli("train", "--resume", run, "--set=total_steps=9999", "--json=-").stdout)
    assert found[0]["severity"] == "error"
    assert report["findings"][0] == found[0]
    assert (run / "findings.jsonl").read_text().count(found[0]["code"]) == 1


def test_divergence_is_a_finding_and_the_checkpoint_stays_sound(cli, runs):
    done = cli("train", "cartpole", "--set", "reward_scale=1e30", "--json", "-")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (1, "fail")
    assert report["findings"][0]["code"] in ("value.nan", "value.inf")
    (run,) = runs.iterdir()
    assert metrics(run)[-1]["value_loss"] in ("nan", "inf")
    assert all(weight.isfinite().all() for weight in workbench.load_policy(run).parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a preset"),
        (["cartpol"], "Did you mean 'cartpole'"),
        (["cartpole", "--set", "gama=1"], "Did you mean 'gamma'"),
        (["cartpole", "--set", "gamma"], "KEY=VALUE"),
        (["cartpole", "--set", "hidden=[64,64]"], "one number, not a list. In each of two layers"),
        (["cartpole", "--seed", "-1"], "seed: must be a whole number"),
        (["cartpole", "--set", "num_envs=1e9"], "would need about"),
        (["cartpole", "--json", "missing/out.json"], "is missing or not writable"),
        (["--resume", "nowhere"], "not a run folder"),
    ],
)
def test_an_unusable_call_exits_2_and_leaves_nothing(cli, runs, arguments, message):
    done = cli("train", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert not runs.exists()
