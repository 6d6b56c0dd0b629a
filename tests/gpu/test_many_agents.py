"""The multi-agent environments and their training, on a real GPU. CI interprets their PTX."""

import json
import subprocess
import sys

import pytest
import torch

import workbench
from tests.envs.episodes import KERNEL_ENVS, episodes
from tests.envs.own import doors
from tests.learn.support import codes, finish, job_for, resume, train
from workbench.envs.kernel.races import find_race

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *KERNEL_ENVS.items(),
        *((name, {}) for name in KERNEL_ENVS),
        ("tag-grid", {"taggers": 1500, "full_view": False}),
        ("tag-continuous", {"runners": 1500}),
        ("tag-continuous", {"runners": 30, "neighbours": 0}),
        ("rbc", {"consumers": 1500, "interest": 0.1}),
    ],
)
def test_episodes_equal_the_cpus(name, options):
    both = (episodes(workbench.make_env(name, 9, 0, on, **options), 110) for on in ("cuda", "cpu"))
    assert all(torch.equal(*pair) for pair in zip(*both, strict=True))


def test_the_users_kernel_draws_as_on_the_cpu_and_its_mistakes_are_reported(tmp_path):
    kind = doors(tmp_path)
    both = (episodes(kind(300, 5, device), 12) for device in ("cuda", "cpu"))
    assert all(torch.equal(*pair) for pair in zip(*both, strict=True))
    env = kind(device="cuda")
    env.reset()
    env.step(torch.tensor([[0, 0, 0], [0, 0, 9], [0, 0, 0], [0, 0, 0]]))
    with pytest.raises(
        workbench.WorkbenchError, match="Environment 1, agent 2, got an invalid action"
    ):
        env.check()


def test_a_race_is_found_on_the_gpu_too(tmp_path):
    assert find_race(doors(tmp_path)(device="cuda")) is None
    race = find_race(doors(tmp_path, "// AFTER_STEP", "*fuel += 1.0f;")(device="cuda"))
    assert race.message == "Several calls of step write `fuel[0]`."


def test_a_step_replays_as_a_graph():
    env, reference = (
        workbench.make_env("rbc-small", 9, 0, on, copy=False) for on in ("cuda", "cpu")
    )
    actions = {role: torch.tensor(part).int() for role, part in env.action_space.sample().items()}
    on_gpu = {role: part.cuda() for role, part in actions.items()}
    env.reset(), reference.reset(), env.step(on_gpu), reference.step(actions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        obs = env.step(on_gpu)[0]["consumer"]
    for _ in range(12):
        graph.replay()
        assert torch.equal(obs.cpu(), reference.step(actions)[0]["consumer"])


@pytest.mark.parametrize("preset", ["tag-grid", "rbc-small"])
def test_the_preset_reaches_its_goal(tmp_path, preset):
    report = train(tmp_path, preset=preset, device="cuda")
    assert (report.device, report.findings) == ("cuda", [])


def test_a_run_moves_between_devices(tmp_path):
    values = {"preset": "rbc-curriculum", "curriculum_span": 2, "total_steps": 8 * 320}
    report = resume(finish(job_for(tmp_path, device="cuda", **values), updates=5), device="cpu")
    assert resume(report, device="cuda", total_steps=9 * 320).data["state"] == "finished"


def test_gymnasium_trains(tmp_path):
    report = train(tmp_path, env="Pendulum-v1", device="cuda", total_steps=4096)
    assert (report.data["state"], report.findings) == ("finished", [])


def test_faults_are_found(tmp_path):
    values = {"preset": "rbc-small", "device": "cuda", "total_steps": 1600}
    assert codes(train(tmp_path, sampler="shared-stream", **values)) == ["stream.duplicate"]
    assert "'budget (digit 1)'" in train(tmp_path, interest=1e20, **values).findings[0].message


def test_two_ranks(runs):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "workbench", "train", "cartpole", "--json", "-"]
    done = subprocess.run([*command, "--set", "total_steps=60000"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["device"], report["data"]["ranks"]) == ("cuda", 2)
    assert report["data"]["final_return"] > 100
