import json

import pytest

import workbench
from tests.auditing.kernels.zoo import FAULTS, SOURCES, written


def test_a_healthy_kernel_with_macros_and_its_guess(cli):
    macros = ["-D", "N_ENVS={envs}", "-DN_AGENTS={agents}", "-I", SOURCES / "include"]
    done = cli(
        "audit", SOURCES / "pointer_table.cu:draw", *macros, "--draws", "2e6", "--device", "cpu"
    )
    assert done.returncode == 0
    assert "--args probs,actions,scratch,agents,k,0 --init make_generators" in done.stdout
    assert "emulating CUDA" in done.stdout
    assert "not checked stream.wide-launch" in done.stdout


def test_a_fault_names_the_argument_and_the_thread(cli, tmp_path):
    written(tmp_path, *FAULTS["no bounds test"][:3])
    roles = ["--args", "state,probs,actions,threads,k", "--init", "init"]
    done = cli(
        "audit",
        "flat.cu:pick",
        *roles,
        "--init-args",
        "state,seed,threads",
        "--block",
        256,
        "--json",
        "-",
    )
    finding = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, finding["code"]) == (1, "kernel.out-of-bounds")
    assert (finding["evidence"]["argument"], finding["evidence"]["thread"]) == ("state", 128)


def test_a_missing_file_exits_2_and_lists_what_is_there(cli, tmp_path):
    written(tmp_path, "flat")
    done = cli("audit", "flan.cu:pick")
    assert (done.returncode, "Its folder has: flat.cu" in done.stderr) == (2, True)


def test_the_python_api_quotes_a_syntax_error(tmp_path):
    subject, options = written(tmp_path, "flat", "state[id] = local;", "state[id] = = local;")
    with pytest.raises(workbench.WorkbenchError, match=r"flat.cu:24: error: .*\n +state\[id\] = ="):
        workbench.audit(subject, **options)
