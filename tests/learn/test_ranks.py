"""Two real processes under torchrun, on loopback."""

import json
import subprocess
import sys

import psutil
import pytest
import torch

from tests.learn.support import curves, resume, weights
from tests.support import wait_until
from workbench.core.findings import Report

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1"]

# Each rank holds a part of one batch. Together they must take the step that one process takes.
UNEQUAL_RANKS = """
import torch
from workbench.core.errors import InputError
from workbench.learn.ppo.trainer import PPO
from workbench.learn.ranks import joined_ranks
from workbench.learn.presets import settings_from

def gradients(trainer, batch):
    trainer.update("", batch)
    return torch.cat([weight.grad.flatten() for weight in trainer.weights])

one_step = {"epochs": 1, "minibatches": 1, "entropy_coef": 0.01, "max_grad_norm": 1e9}
settings = settings_from({"device": "cpu", "num_envs": 5} | one_step)
alone = PPO(settings)
batch = alone.compute_advantages("", alone.collect()[0][""])
wanted = gradients(alone, batch)
with joined_ranks("cpu") as ranks:
    trainer = PPO(settings)
    part = batch.select(torch.arange(160).split([150, 10])[ranks.rank])
    torch.testing.assert_close(gradients(trainer, part), wanted)
    trainer.iterate()
    rollouts = ranks.gather(trainer.collect()[0][""])
    assert [rollout.obs.shape[1] for rollout in rollouts] == [3, 2]
    assert (rollouts[0].actions[:, :2] == rollouts[1].actions).float().mean() < 0.75
    assert not torch.equal(rollouts[0].obs[:, :2], rollouts[1].obs)
    assert torch.equal(*ranks.gather(torch.cat([w.detach().flatten() for w in trainer.weights])))
    try:
        PPO(settings_from({"device": "cpu", "env": ["CartPole-v1", "Acrobot-v1"][ranks.rank]}))
    except InputError as error:
        assert "rank 1's has its agent with 6 inputs and [3] actions" in str(error)
    else:
        raise AssertionError("Unlike environments were accepted.")
"""


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def start(*arguments):
    command = [*TORCHRUN, "-m", "workbench", "train", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_ranks_have_their_own_streams_and_weigh_gradients_by_their_samples(tmp_path):
    (tmp_path / "ranks.py").write_text(UNEQUAL_RANKS)
    done = subprocess.run([*TORCHRUN, tmp_path / "ranks.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_dead_rank_ends_the_job_and_its_checkpoint_resumes_on_two_ranks_or_one(runs):
    settings = ["--device", "cpu", "--set", "num_envs=33", "--set", "checkpoint_seconds=0"]
    settings += ["--set", "eval_episodes=8", "--set", "anneal=false", "--json", "-"]
    job = start("cartpole", *settings)
    wait_until(lambda: any(len(curves(run)) >= 5 for run in runs.glob("*")), seconds=120)
    ranks = {child.environ().get("RANK"): child for child in psutil.Process(job.pid).children()}
    ranks["1"].kill()
    said, _ = job.communicate(timeout=120)
    report = Report.from_dict(json.loads(said))
    (run,) = runs.iterdir()
    assert (job.returncode, report.findings[0].code) == (1, "rank.lost")
    assert f"--resume {run}" in report.findings[0].fix

    before, total = curves(run), report.data["step"] + 4 * 33 * 32
    job = start("--resume", run, "--set", f"total_steps={total}", "--json", "-")
    report = Report.from_dict(json.loads(job.communicate(timeout=120)[0]))
    assert (job.returncode, report.data["ranks"], report.data["step"]) == (0, 2, total)
    assert "train.restarted" not in [finding.code for finding in report.findings]
    assert curves(run)[: len(before)] == before

    learned = weights(run)
    alone = resume(report, total_steps=total + 1)
    assert "train.restarted" in [finding.code for finding in alone.findings]
    assert alone.data["final_return"] > alone.data["initial_return"]
    assert not torch.equal(weights(run), learned)
