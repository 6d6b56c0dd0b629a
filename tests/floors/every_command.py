"""Every command, once. `test_lowest.py` runs these in the environment of the lowest releases."""

import platform
from importlib import metadata

import pytest
from packaging.version import Version

from scripts.build_floors import declared, floor_of
from tests import forked
from tests.floors.environments import ROOT
from workbench.cli.main import workbench

STORED = ROOT / "tests/stored/format-1"
COMMANDS = {
    "audit": "audit workbench --draws 2000000",
    "bench": "bench --set max_elements=64 --set rounds=3 --set ppo_seeds=0 --set peers=false",
    "check-env": "check-env CartPole-v1 --steps 200",
    "compare": f"compare {STORED}/cartpole {STORED}/cartpole",
    "doctor": "doctor",
    "explain": "explain shape.broadcast",
    "inspect": f"inspect {STORED}/cartpole/checkpoint.pt",
    "profile": f"profile {ROOT}/benchmarks/watch/small_dqn.py 3000",
    "report": f"report {STORED}/cartpole --out report.html",
    "serve": "serve --help",  # tests/views starts it.
    "share": "share",
    "train": "train cartpole --set total_steps=4096",
    "watch": f"watch {ROOT}/examples/faults/broadcast_fixed.py",
}


def test_each_release_is_the_lowest_that_is_declared():
    for name, needed in declared().items():
        floor = Version(floor_of(needed))
        found = Version(platform.python_version() if name == "python" else metadata.version(name))
        if name in ("python", "torch"):  # conda-forge's newest build of that series
            assert found.release[:2] == floor.release, name
        else:
            assert found == floor, name


def test_no_command_is_left_out():
    assert set(COMMANDS) == set(workbench.list_commands(None))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_works(name, tmp_path):
    done = forked.run(*COMMANDS[name].split(), cwd=tmp_path)
    status = 3 if name == "report" else 0  # That run is too short for a verdict.
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), (
        done.stdout + done.stderr
    )
