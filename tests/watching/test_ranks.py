"""Two real ranks on loopback make one run, and are compared."""

import json
import socket
import subprocess
import sys
import textwrap

from tests.watching import zoo_ranks


def torchrun(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    return subprocess.run(command, cwd=folder, text=True, capture_output=True, timeout=300)


def test_each_fault_is_named_and_each_healthy_script_passes(tmp_path, runs):
    done = torchrun(tmp_path, zoo_ranks.__file__)
    assert done.returncode == 0, done.stderr
    assert len(list(runs.iterdir())) == len(zoo_ranks.CASES)
    reports = json.loads(done.stdout)
    for name, (_, code, says) in zoo_ranks.CASES.items():
        serious = [found for found in reports[name]["findings"] if found["severity"] != "note"]
        assert [found["code"] for found in serious] == [code] * bool(code), name
        assert [rank["rank"] for rank in reports[name]["data"]["ranks"]] == [0, 1]
        for words in says:
            (found,) = serious
            told = f"{found['severity']} {found['message']} {found['evidence'].get('source')}"
            assert words in told, name


def test_a_rank_that_dies_ends_the_job_with_one_report(tmp_path, runs):
    source = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(100):
            model(torch.randn(8, 4)).pow(2).mean().backward()
            dist.all_reduce(model.weight.grad)
            optimiser.step()
            if dist.get_rank() == 1 and step == 5:
                os.kill(os.getpid(), 9)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    done = torchrun(tmp_path, "-m", "workbench", "watch", "--json", "-", "train.py")
    report = json.loads(done.stdout)
    (death,) = [found for found in report["findings"] if found["code"] == "script.error"]
    assert death["message"].startswith("Rank 1: The script's process was ended by signal 9")
    assert (done.returncode, report["verdict"], done.stderr.count("Verdict: fail")) == (
        1,
        "fail",
        1,
    )
    (run,) = runs.iterdir()
    assert json.loads((run / "report.json").read_text()) == report
