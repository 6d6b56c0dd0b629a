"""The real PyCUDA and cuda-bindings under our real launchers, on a double of the driver."""

import os
import re
import subprocess
import sys

import pytest

from tests import driver_double
from workbench.cuda.driver import choice


@pytest.fixture(scope="module")
def on_double(tmp_path_factory):
    if not driver_double.pycuda_extension():
        pytest.skip("PyCUDA is not built; `make test` builds it where there is a CUDA toolkit")
    folder = tmp_path_factory.mktemp("double")
    driver_double.build(folder)

    def run(*tests, launcher=""):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
            env=os.environ
            | {driver_double.FOLDER_VARIABLE: str(folder), choice.VARIABLE: launcher},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "PyCUDA" not in done.stderr, "it warned of a leak, or of a failed clean-up"
        assert done.stderr.endswith("double: 0 modules and 0 streams are left\n")
        return done.stdout.splitlines()[-1]

    return run


@pytest.mark.parametrize("launcher", choice.PACKAGES)
def test_the_gpu_tests_pass(on_double, launcher):
    names = ("many_agents", "profile", "profiled_waits", "watch", "watched_graphs", "watched_waits")
    names += ("page_jobs", "rollout_graph", "short_rows", "watched_scripts")
    for_real_gpus = (f"--ignore=tests/gpu/test_{name}.py" for name in names)
    said = on_double("tests/gpu", *for_real_gpus, launcher=launcher)
    assert re.match(r"\d\d+ passed, 15 skipped", said)


def test_each_launcher_keeps_the_drivers_rules(on_double):
    assert re.match(r"\d\d+ passed in", on_double("tests/driver_double/launcher_cases.py"))
