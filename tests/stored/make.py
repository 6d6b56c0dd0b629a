"""Writes samples of all that users store, for test_stored.py.

    python -m tests.stored.make tests/stored/format-N

Run it once for each new format. The samples of a released format never change.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import workbench
from benchmarks.strain.common import SMALL, require_works
from tests.forked import run
from tests.learn.support import finish, job_for

SCRIPT = """\
import torch, workbench
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(5):
    loss = (net(torch.randn(8, 4)).abs() * (1 if step < 3 else -1)).sqrt().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    workbench.log({"score": step})
"""
_SMALLER = {"rbc-small": {"hidden": 2, "digits": 1}, "catch-offline": {"hidden": 4}}
_SLICES = {"wall-sac": 1}


def observations(width):
    return torch.linspace(-1, 1, 2 * width).view(2, width)


def make(out, work):
    answers = {}
    for preset, values in SMALL.items():
        values = values | _SMALLER.get(preset, {})
        report = finish(job_for(work, preset=preset, **values), updates=_SLICES.get(preset, 3))
        shutil.copytree(report.data["run"], out / preset, ignore=shutil.ignore_patterns(".*"))
        policy = workbench.load_policy(out / preset)
        width = next(n for n in range(1, 200) if _takes(policy, n))
        answers[preset] = {"width": width, "outputs": policy(observations(width)).tolist()}

    (work / "script.py").write_text(SCRIPT)
    require_works(run("watch", "--runs=watched", "script.py", cwd=work), [1])
    shutil.copytree(*work.glob("watched/*"), out / "watched", ignore=shutil.ignore_patterns(".*"))
    audit = "audit", "shared-stream", "--draws=200000", "--device=cpu"
    require_works(run(*audit, "--json", out / "audit.json", cwd=work), [1])

    env = workbench.make_env("catch", 4, device="cpu")
    dataset = workbench.record_dataset(env, lambda obs: np.ones(len(obs), int), episodes=4)
    dataset.save(out / "dataset.npz")
    answers["dataset"] = {"rows": len(dataset), "rewards": dataset.rewards.tolist()}

    agent = workbench.SAC(3, 1, -2, 2, device="cpu", hidden=4, batch_size=2, min_buffer_size=2)
    states = observations(3)
    agent.store(states, agent.explore(states), states.flip(0), torch.ones(2), False)
    agent.train()
    agent.save(out / "agent.pt")
    answers["agent"] = agent.predict(states).tolist()

    (out / "answers.json").write_text(json.dumps(answers) + "\n")
    for path in out.rglob("*.json*"):
        text = path.read_text().replace(f"{work}/", "")
        text = re.sub(r'[^" ]*/(?=(workbench|torch)/\w+[/.])', "", text)
        path.write_text(re.sub(r'CPU \([^"]*\)', "CPU", text))


def _takes(policy, width):
    try:
        policy(observations(width))
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (target := Path(sys.argv[1]).resolve()).mkdir()
        make(target, Path(folder).resolve())
