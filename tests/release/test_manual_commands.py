"""Every command that the manual shows is run, on a reader's files, and only made shorter."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench
from tests.support import wait_until
from tests.views.harness import ROOT
from workbench.cli.main import workbench as commands

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SHORTER = {
    "audit": "--draws 2000000",
    "bench": "--set max_elements=64 --set rounds=3 --set ppo_seeds=0 --set audit=no --set peers=no",
    "check-env": "--steps 100",
    "train": "--set total_steps=64 --set eval_episodes=4",
}
SHORTER_STILL = {
    "cartpole": "--set num_envs=64",
    "wall-sac": "--set num_envs=64 --set total_steps=4096",
    "catch-offline": "--set episodes=50 --set estimates=no",
    "offline-dqn": "--set estimates=no",
}
PLACEHOLDERS = {"RUN": "old/a-seed0", "OTHER_RUN": "new/b-seed0", "FILE": "batch.npz"}


def shown_commands():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    pages.remove(ROOT / "docs/findings.md")  # Its examples are fragments, and half are wrong.
    blocks = re.findall(r"```sh\n(.*?)```", "".join(p.read_text() for p in pages), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return list(dict.fromkeys(" ".join(line.partition(" #")[0].split()) for line in lines))


def run_here(*words):
    """In this process, which has imported torch already."""
    return commands(list(words), standalone_mode=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("reader")
    shutil.copytree(Path(__file__).with_name("user"), home, dirs_exist_ok=True)
    shutil.copy(home / "my.py", home / "my_env.py")
    shutil.copy(ROOT / "workbench/cuda/example.cu", home / "my.cu")
    shown = re.search(r"```py\n(.*?)```", (ROOT / "docs/tokens.md").read_text(), re.DOTALL)
    (home / "decode.py").write_text(shown[1])
    (home / "my_settings.toml").write_text('preset = "cartpole"\nhidden = 16\n')
    (home / "my-lessons").mkdir()
    shutil.copy(ROOT / "assets/lessons/01-chance.md", home / "my-lessons")
    for name in ("app.py", "assets", "examples"):
        (home / name).symlink_to(ROOT / name)
    write_data(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for run, seed in (("old/a-seed0", "0"), ("new/b-seed0", "1")):
            words = ["rbc-small", "--seed", seed, "--runs", "made", *SHORTER["train"].split()]
            run_here("train", *words)
            shutil.move(next(Path("made").iterdir()), "moved")
            shutil.copytree("moved", f"workbench-runs/{seed}")
            os.renames("moved", run)
        run_here("audit", "workbench", "--draws", "2000000", "--json", "audit.json")
    for name in ("before.json", "after.json"):
        shutil.copy(home / "audit.json", home / name)
    return home


def write_data(home):
    import h5py

    rewards, values = np.random.default_rng(0).normal(size=(2, 32, 4)).astype(np.float32)
    np.savez(home / "batch.npz", values=values)
    values.tofile(home / "state.bin")
    ends, returns = np.zeros((32, 4), bool), rewards.copy()
    ends[-1] = True
    for step in reversed(range(31)):
        returns[step] += 0.99 * returns[step + 1]
    rollout = {"rewards": rewards, "values": values, "returns": returns, "terminated": ends}
    torch.save({name: torch.tensor(array) for name, array in rollout.items()}, home / "rollout.pt")
    (home / "train.log").write_text("step=0 loss=1.5\nstep=1 loss=1.2\nstep=2 loss=1.1\n")
    (home / "logs").mkdir()
    (home / "logs/progress.csv").write_text("step,loss\n0,1.5\n1,1.2\n2,1.1\n")
    workbench.record_dataset("catch", episodes=200).save(home / "logs.npz")
    with h5py.File(home / "transitions.hdf5", "w") as file, np.load(home / "logs.npz") as logs:
        file.update(logs)


def serve(line):
    """On loopback, whatever the manual's address."""
    line = f"exec env {line.replace('0.0.0.0', '127.0.0.1')} --port 0"
    line += " --address 127.0.0.1" if "--address" not in line else ""
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(line, shell=True, stdout=log, stderr=log)
    try:
        wait_until(lambda: "http://" in Path("server.log").read_text() or server.poll() is not None)
        assert server.poll() is None, Path("server.log").read_text()
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.parametrize("line", shown_commands())
def test_it_works(line, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    line = re.sub(r"\b[A-Z_]+\b", lambda word: PLACEHOLDERS.get(word[0], word[0]), line)
    line = line.replace("workbench-runs/*", "workbench-runs/0 workbench-runs/1")
    program, *words = shlex.split(line)
    if program == "make":  # This suite is its test.
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    elif program == "pip":  # test_install.py installs the package.
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        asked = re.fullmatch(r"install \.\[(.*)\]", " ".join(words))[1].split(",")
        assert extras["optional-dependencies"].keys() >= set(asked)
    elif "serve" in words:
        serve(line)
    elif program == "tensorboard":
        subprocess.run([program, *words, "--inspect"], check=True)
    elif program == "torchrun":
        shorter = SHORTER["train"].split() if "train" in words else []
        local = ["--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([program, *local, *words, *shorter], check=True, timeout=300)
    elif program == "python":
        subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True, timeout=300)
    elif words[0] == "profile":  # The script takes three steps, which is too few for a verdict.
        assert subprocess.run([program, *words], timeout=300).returncode == 3
    elif words[0] == "watch":
        subprocess.run([program, *words], check=True, timeout=300)
    else:
        assert program == "workbench"
        preset = "".join(words[1:2]) if words[0] == "train" else ""
        shorter = f"{SHORTER.get(words[0], '')} {SHORTER_STILL.get(preset, '')}"
        assert run_here(*words, *shorter.split()) == ("pitfall=broadcast" in words)
