import json

import numpy as np

from tests.inspecting.dumps import GDB_DUMP

ENVIRONMENTS = """\
import ctypes
from gymnasium.envs.classic_control import CartPoleEnv

class Crashes(CartPoleEnv):
    def step(self, action):
        ctypes.string_at(0)
"""


def test_inspect_exits_0_1_or_2(cli, tmp_path):
    np.savez(tmp_path / "good.npz", **{"\x1b[2Jobs": np.arange(6.0).reshape(2, 3)})
    done = cli("inspect", "good.npz", "--json", "-")
    assert (done.returncode, "\x1b" in done.stderr) == (0, False)
    [facts] = json.loads(done.stdout)["data"]["arrays"].values()
    assert facts == {"shape": [2, 3], "dtype": "float64", "nan": 0, "inf": 0, "min": 0, "max": 5}

    (tmp_path / "dump").write_text(GDB_DUMP)
    done = cli("inspect", "dump")
    assert (done.returncode, "float64: 0.412008" in done.stdout) == (1, True)

    done = cli("inspect", "god.npz")
    assert (done.returncode, "Did you mean 'good.npz'?" in done.stderr) == (2, True)


def test_check_env_survives_the_environments_crash(cli, tmp_path):
    (tmp_path / "mine.py").write_text(ENVIRONMENTS)
    done = cli("check-env", "mine.py:Crashes", "--json", "-")
    report = json.loads(done.stdout)
    [found] = report["findings"]
    assert (done.returncode, report["command"]) == (1, "check-env")
    assert (found["code"], found["where"]["line"]) == ("kernel.crash", 6)


def test_check_env_compares_with_a_reference(cli):
    done = cli("check-env", "cartpole", "--against", "CartPole-v1", "--steps", 60, "--num-envs", 8)
    assert (done.returncode, "transitions agree with the reference" in done.stdout) == (0, True)


DIES_OF_NAN = """\
import os
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
class Env(CartPoleEnv):
    def step(self, action):
        if np.isnan(self.state).any():
            os._exit(9)
        result = super().step(action)
        self.state = np.array(self.state)  # Gymnasium 0.29 leaves a tuple.
        return result
"""


def test_an_environment_that_dies_of_the_planted_nan_was_checked_all_the_same(cli, tmp_path):
    (tmp_path / "mine.py").write_text(DIES_OF_NAN)
    done = cli("check-env", "mine.py:Env", "--steps", 200)
    assert (done.returncode, "Once a NaN was planted" in done.stdout) == (0, True)
