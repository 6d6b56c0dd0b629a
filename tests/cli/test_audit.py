import json

import pytest

CODE = """\
import ctypes
import sys

import torch


def fine(probs):
    print("noise on standard output")
    return torch.distributions.Categorical(probs).sample()


def raises(probs):
    return probs.view(7)  # raises


def exits(probs):
    sys.exit(3)  # exits


def hangs(probs):
    while True: pass  # hangs


def crashes(probs):
    ctypes.string_at(0)  # crashes


def overwrites(probs):
    uniform = torch.rand(*probs.shape[:2], 1)
    probs.cumsum_(-1)  # overwrites
    return (probs < uniform).sum(-1)


def transposes(probs):  # transposes
    return fine(probs).T


def forgets(probs):  # forgets
    fine(probs)


def dies_on_nan(probs):
    if probs.isnan().any():
        ctypes.string_at(0)  # dies_on_nan
    return torch.distributions.Categorical(probs).sample()


def two(mean, log_std):
    return mean
"""


@pytest.fixture(autouse=True)
def script(tmp_path):
    (tmp_path / "míne.py").write_text(CODE)
    (tmp_path / "broken.py").write_text("import torch\nx = = 1\n")
    return tmp_path / "míne.py"


@pytest.mark.parametrize(
    ("name", "code", "status"),
    [
        ("raises", "kernel.crash", 1),
        ("exits", "kernel.crash", 1),
        ("hangs", "kernel.hang", 1),
        ("crashes", "kernel.crash", 1),
        ("overwrites", "sampler.changes-input", 1),
        ("transposes", "sampler.bad-output", 1),
        ("forgets", "sampler.bad-output", 1),
        ("dies_on_nan", "sampler.bad-input", 3),  # No error, and too few draws for a pass.
    ],
)
def test_a_function_that_misbehaves_is_blamed_on_its_own_line(cli, script, name, code, status):
    timeout = 10 if name == "hangs" else 60
    done = cli("audit", f"míne.py:{name}", "--draws", 20_000, "--timeout", timeout, "--json", "-")
    finding = next(f for f in json.loads(done.stdout)["findings"] if f["severity"] != "note")
    line = 1 + next(n for n, text in enumerate(CODE.splitlines()) if text.endswith(f"# {name}"))
    assert (done.returncode, finding["code"]) == (status, code)
    assert (finding["where"]["file"], finding["where"]["line"]) == (str(script), line)


def test_a_healthy_function_in_a_module(cli):
    done = cli("audit", "míne:fine", "--draws", "2e6", "--json", "-")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["command"]) == (0, "pass", "audit")
    assert {"code": "sampler.log-prob", "why": "none returned."} in report["not_checked"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine.py:fine"], "Its folder has: broken.py, míne.py"),
        (["míne.py:fin"], "It defines: fine, raises,"),
        (["míne.py"], "needs a function"),
        (["broken.py:f"], "broken.py, line 2"),
        (["nowhere:f"], "There is no module 'nowhere'"),
        (["míne.py:two"], "set kind to gaussian"),
        (["shared-streem"], "Did you mean 'shared-stream'"),
        (["draws.npz"], "There is no file draws.npz"),
        (["míne.py:fine", "--block", "64"], "it is for file.cu:kernel"),
        (["workbench", "--shape", "4,4"], "ENVS,AGENTS,K"),
        (["workbench", "--shape", "99999,99999,9"], "would need about"),
    ],
)
def test_an_unusable_target_exits_2_and_lists_what_is_there(cli, arguments, message):
    done = cli("audit", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
