"""`workbench profile` on a real GPU, where the host runs ahead of the device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from workbench.reporting.profiled import read_profile

pytestmark = pytest.mark.gpu

SCRIPT = """
import sys, torch

class World:
    def reset(self):
        return torch.zeros(64, 8, device="cuda")

    def step(self, action):
        return action.tanh(), action[:, 0], action[:, 0] > 1

def update():
    (weights @ weights @ weights).mean().backward()
    optimiser.step()

torch.manual_seed(0)
world, policy = World(), torch.nn.Linear(8, 8).cuda()
weights = torch.zeros(4096, 4096, device="cuda", requires_grad=True)
optimiser, obs = torch.optim.SGD([weights], 1e-3), world.reset()
if sys.argv[1] == "graph":
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        update()
    torch.cuda.current_stream().wait_stream(side)
    optimiser.zero_grad()
    with torch.cuda.graph(graph):
        update()
    update = graph.replay
for iteration in range(100):
    for _ in range(4):
        action = policy(obs).detach()
        obs, reward, done = world.step(action)
        reward.sum().item()
    update()
"""


@pytest.mark.parametrize("how", ["eager", "graph"])
def test_the_device_is_named_and_its_work_goes_to_the_phase_that_launched_it(how, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "workbench", "profile", "--runs", tmp_path, "--json", "-"]
    done = subprocess.run([*command, tmp_path / "train.py", how], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    profile = read_profile(report["data"])
    assert (report["device"], report["data"]["hardware"]) == (
        "cuda:0",
        torch.cuda.get_device_name(),
    )
    assert report["data"]["steps"] >= 100
    assert profile.device_phases["update"] > 0.8 * sum(profile.device_phases.values())
    events = json.loads(Path(profile.trace).read_text())["traceEvents"]
    assert {"kernel", "phase"} <= {event.get("cat") for event in events}
