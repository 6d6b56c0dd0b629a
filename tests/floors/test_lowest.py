"""Some tests, with the lowest release of each library. `make test-floors` runs them all."""

import subprocess

from scripts.build_floors import LOWEST
from tests.floors.environments import ROOT, python_of, variables

QUICK = [
    "floors/every_command.py",
    "formats/test_config.py",
    "formats/test_probability_table.py",
    "formats/test_parquet_and_xlsx.py",
    "views/test_server.py::test_no_process_outlives_the_server[workbench-Signals.SIGINT]",
    "floors/test_releases.py",
    "watching/test_compiled.py::test_a_fault_in_compiled_code_gets_its_line[broadcast]",
    "watching/test_compiled.py::test_a_loss_that_the_compiler_gives_up_on_is_no_pass",
    "watching/test_findings.py::test_a_finite_fault_is_blamed_on_its_line"
    "[a_baseline_along_the_components]",
    "watching/test_hooks.py::test_tf32_is_known_from_the_backend_that_the_network_uses",
    "watching/test_learning.py::test_names_play_no_part",
    "watching/test_memory.py::test_it_changes_no_weight_and_rests_once_it_has_seen_enough",
    "watching/test_token_returns.py::test_a_slip_is_named_at_its_line[reinforce-mask-cuts]",
]


def test_the_quick_selection_passes():
    tests = [f"tests/{name}" for name in QUICK]
    command = [python_of(LOWEST), "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=variables() | {"CI": "true"}
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
