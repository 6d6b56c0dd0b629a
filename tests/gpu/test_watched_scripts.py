"""Whole scripts under `watch` on a real GPU: their transitions, curves, addresses and processes."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench
from benchmarks.mutations.cases import find_case
from tests.watching.conftest import strict_watcher, watched  # noqa: F401
from tests.watching.parts import blamed, serious
from tests.watching.test_learning import FAULTS, run  # noqa: F401
from workbench.runs.folder import METRICS
from workbench.runs.lines import LineReader

pytestmark = pytest.mark.gpu

SHARDED_CHILD = """
import sys, torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

def train(rank, store, broken):
    distributed.init_process_group("nccl", init_method=store, rank=rank, world_size=1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to("cuda")
    fully_shard(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        floor = -9.0 if broken and step == 8 else 1.0
        loss = (model(torch.randn(16, 4, device="cuda")).abs() + floor).sqrt().mean()  # blame
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1], sys.argv[2] == "True"))
"""


def test_the_log_of_transitions_is_read_from_the_gpu(watched, run):  # noqa: F811
    label = "ppo_batched/observations-overwritten"
    with torch.device("cuda"):
        healthy, broken = (
            watched(run, find_case(n).source) for n in ("ppo_batched/healthy", label)
        )
    assert serious(healthy) == []
    assert healthy.data["learning"]["target"]["gamma"] == pytest.approx(0.96, abs=1e-3)
    assert [finding.code for finding in broken.findings][:1] == [FAULTS[label][0]]


def test_a_curve_of_tensors_is_whole(watched):  # noqa: F811
    def script():
        for step, value in enumerate(torch.arange(300.0, device="cuda")):
            workbench.log({"a": 2 * value}, step)

    records = LineReader(Path(watched(script).data["run"]) / METRICS).read()
    assert [record["a"] for record in records] == list(range(0, 600, 2))


def test_a_strided_tensors_address_is_followed_into_the_driver(watched):  # noqa: F811
    download = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoH_v2
    download.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    room = ctypes.create_string_buffer(1024)

    def script():
        table = torch.rand(40, 6, device="cuda")
        download(room, table.data_ptr(), table.nbytes)
        column = table[:, 0]  # blame
        download(room, column.data_ptr(), column.nbytes)

    (finding,) = watched(script).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("native.layout", True)


@pytest.mark.parametrize("broken", [True, False])
def test_the_command_follows_a_child_with_fsdp2_and_nccl(tmp_path, broken):
    (tmp_path / "train.py").write_text(SHARDED_CHILD)
    script = ["train.py", (tmp_path / "store").as_uri(), broken]
    local = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    # Not through `cli`, since torch prints a traceback when the watcher stops its child.
    command = [
        sys.executable,
        "-m",
        "workbench",
        "watch",
        "--json",
        "report.json",
        *map(str, script),
    ]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | local, timeout=120)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    errors = [each for each in findings if each["severity"] == "error"]
    assert [each["code"] for each in errors] == ["value.nan"] * broken
    assert done.returncode == broken
    assert all(each["evidence"]["source"].endswith("# blame") for each in errors)
