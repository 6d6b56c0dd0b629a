import json
import socket
import subprocess
import sys

import pytest

from workbench.cli.output import Output
from workbench.core.errors import InputError
from workbench.cuda.devices import cpu_backend
from workbench.doctor.diagnosis import examine
from workbench.samplers.settings import DrawSettings

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_neither_help_nor_the_page_imports_torch():
    code = "import sys, workbench.cli.main, workbench.views.server; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_without_a_gpu_the_doctor_passes_and_says_why(cli):
    done = cli("doctor", "--json", "-", env=NO_GPU)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["device"]) == (0, "pass", "cpu")
    assert list(report["data"]["self_check"].values()) == ["ok", "ok"]
    assert "device.no-gpu" in [finding["code"] for finding in report["findings"]]
    assert all("`" in finding["message"] for finding in report["findings"]), "each names a command"


def test_the_doctor_fails_without_what_was_asked_for(cli):
    assert cli("doctor", "--device", "cuda", env=NO_GPU).returncode == 1
    done = cli("doctor", "--json", "-", env={**NO_GPU, "CXX": "no-such-compiler"})
    assert done.returncode == 1
    assert json.loads(done.stdout)["findings"][0]["code"] == "device.no-compiler"
    done = cli("doctor", "--json", "-", env={**NO_GPU, "CXX": "false"})
    assert json.loads(done.stdout)["findings"][0]["code"] == "device.build-failed"


def test_the_doctor_catches_a_kernel_that_gives_wrong_results(monkeypatch):
    monkeypatch.setattr(DrawSettings.param.sampler, "default", "softmax-twice")
    report = examine("cpu")
    assert report.findings[0].code == "device.wrong-result"
    assert "Sampled frequencies" in report.findings[0].message


@pytest.mark.parametrize("command", [["train", "cartpole"], ["bench"]])
def test_an_explicit_cuda_never_falls_back(cli, command):
    done = cli(*command, "--device", "cuda", env=NO_GPU)
    assert done.returncode == 2
    assert "driver" in done.stderr or "CUDA" in done.stderr


def test_bench_reports_every_contender_with_its_device(cli, tmp_path):
    settings = ("--set", "max_elements=50000", "--set", "rounds=3", "--set", "ppo_seeds=0")
    settings += ("--set", "peers=false")
    done = cli("bench", "--device", "cpu", "--threads", 1, *settings, "--json", "out.json")
    data = json.loads((tmp_path / "out.json").read_text())["data"]
    assert done.returncode == 0
    assert "Sample 2×5×3" in done.stdout
    results = {result["work"]: result["timings"] for result in data["results"]}
    assert len(results["Sample 10000×5"]) == 7
    assert f"counted {data['audit_draws_per_second'] / 1e6:.0f} million" in done.stdout
    for timing in (timing for timings in results.values() for timing in timings):
        assert 0 < timing["low"] <= timing["median"] <= timing["high"]
        assert timing["device"] == cpu_backend().label
    comparison = next(c for c in data["comparisons"] if c["work"] == "Sample 10000×5")
    ours, *_, torch_sum, _, numpy_sum = (timing["median"] for timing in results["Sample 10000×5"])
    assert comparison["ratio"] == min(torch_sum, numpy_sum) / ours


def test_serve_says_when_its_port_is_taken(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "--port", taken.getsockname()[1])
    assert done.returncode == 2
    assert "is in use" in done.stderr


def test_a_refusal_leaves_no_progress_bar(capsys):
    with pytest.raises(InputError), Output(None).progress():
        raise InputError("No.")
    assert not capsys.readouterr().err.strip()


def test_an_unknown_name_to_train_mentions_gymnasium(cli):
    assert "Gymnasium id needs its version" in cli("train", "Acrobot").stderr
