"""All that a file or folder holds is checked, or else listed."""

import argparse
import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.tensorboard import SummaryWriter

import workbench
from tests.inspecting.helpers import codes, inspect_text
from tests.inspecting.rollouts import GAMMA, LAMBDA, collect, gae
from workbench.formats.elements import FLOAT8

LOG = "step,reward\n1,2.5\n2,3.5\n"
EPISODES = [{"episode": n, "return": n / 2} for n in range(30)]


def updates(last, wrap=lambda loss: loss):
    return [{"step": t, "loss": wrap(loss)} for t, loss in enumerate([0.75, 0.5, 0.25, last])]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


DOCUMENTS = {
    "a shorter table": lambda x: json.dumps({"episodes": EPISODES, "updates": updates(x)}),
    "a list beside a table": lambda x: json.dumps({"episodes": EPISODES, "td": [0.5, x]}),
    "a scalar beside a table": lambda x: json.dumps({"episodes": EPISODES, "last_loss": x}),
    "lists of two lengths": lambda x: json.dumps({"step": [1, 2], "r": [3, 4], "q": [1, 2, x]}),
    "a list beside a step": lambda x: json.dumps({"step": 9, "losses": [0.5, 0.25, x]}),
    "a ragged list": lambda x: json.dumps({"r": [1, 2], "td": [[0.5], [0.25, x]]}),
    "a list with text": lambda x: json.dumps({"r": [1, 2], "td": ["start", 0.5, x]}),
    "a table in each run": lambda x: json.dumps([{"log": updates(0.1)}, {"log": updates(x)}]),
    "a table of points": lambda x: json.dumps({"loss": [{"x": 1, "y": 0.5}, {"x": 2, "y": x}]}),
    "cells of one": lambda x: lines(updates(x, lambda loss: [[loss]])),
    "cells of several": lambda x: lines(updates(x, lambda loss: [0.5, loss])),
    "cells of agents": lambda x: lines(updates(x, lambda loss: [{"critic": loss}])),
    "a dictionary in a CSV": lambda x: f"step,r,info\n1,2,{{}}\n2,3,{{'vf_loss': {x}}}\n",
    "columns of one name": lambda x: json.dumps({"columns": ["q", "q"], "data": [[1, 2], [x, 3]]}),
    "lists in a CSV": lambda x: f'step,r,loss\n1,2,"[0.5, 0.25]"\n2,3,[0.5 {x}]\n',
}


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_nan_is_found_anywhere_in_a_text_file(kind, tmp_path):
    healthy = inspect_text(tmp_path, DOCUMENTS[kind](0.125))
    assert (healthy.verdict, codes(healthy)) == ("pass", [])
    assert codes(inspect_text(tmp_path, DOCUMENTS[kind](np.nan)), "error") == ["value.nan"]


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_byte_of_float8_is_what_torch_makes_of_it(dtype, save, tmp_path):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    save({str(n): byte.clone() for n, byte in enumerate(every[:, None])}, tmp_path / "file")
    report = workbench.inspect(tmp_path / "file")
    assert report.verdict == "fail"
    for n, value in enumerate(every.float()):
        facts = report.data["arrays"][str(n)]
        expected = (value.isnan(), value.isinf(), value.item() if value.isfinite() else None)
        assert (facts["nan"], facts["inf"], facts["max"]) == expected


def arrays_in_one_npy(path, array):
    with path.open("wb") as file:
        np.save(file, np.ones(3))
        np.save(file, array)


def hdf5_attribute(path, array):
    with h5py.File(path, "w") as file:
        file.attrs["scales"] = array


BESIDE_A_LOG = {
    "ckpt/9/model.pt": lambda p, a: torch.save({"w": torch.tensor(a)}, p),
    "model.safetensors": lambda p, a: save_file({"w": torch.tensor(a)}, p),
    "batch.npz": lambda p, a: np.savez(p, obs=a),
    "two.npy": arrays_in_one_npy,
    "state.h5": hdf5_attribute,
    "weights.txt": np.savetxt,
    "weights.csv": lambda p, a: np.savetxt(p, a.reshape(-1, 2), delimiter=","),
    "weights.json": lambda p, a: p.write_text(json.dumps({"w": a.tolist()})),
    "sub/history.json": lambda p, a: p.write_text(json.dumps({"loss": a.tolist()})),
}


@pytest.mark.parametrize("name", BESIDE_A_LOG)
def test_arrays_in_a_folder_of_logs_are_checked(name, tmp_path):
    (tmp_path / "progress.csv").write_text(LOG)
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    array = np.random.default_rng(0).normal(size=20)
    for expected in ([], ["value.nan"]):
        BESIDE_A_LOG[name](path, array)
        report = workbench.inspect(tmp_path)
        assert (codes(report), "unread" in report.data) == (expected, False)
        assert "reward" in report.data["series"]
        array[7] = np.nan


def test_a_folder_lists_each_file_that_it_does_not_read(tmp_path):
    (tmp_path / "progress.csv").write_text(LOG)
    others = {
        "train.py": b"import torch\n\nx = 1\ny = f(x, 2)\n",
        "names.csv": b"name,kind\nfirst one,a\nsecond,b\nthird,c\n",
        "config.json": b'{"layers": [64, 64], "shape": [null, 4], "max_grad_norm": Infinity}',
        "normaliser.pkl": pickle.dumps({"mean": 1}),
        "video.gif": b"GIF89a" + bytes(50),
        "state.bin": np.arange(50.0).tobytes(),
        ".hidden": b"1,2\n",
    }
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    torch.save({"args": argparse.Namespace()}, tmp_path / "agent.pt")
    (tmp_path / "latest").symlink_to(tmp_path)
    report = workbench.inspect(tmp_path)
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.data["unread"].keys() == {*others, "agent.pt: args", "latest"}
    assert all(name in str(report) for name in report.data["unread"])

    (tmp_path / "cut.pt").write_bytes((tmp_path / "agent.pt").read_bytes()[:200])
    report = workbench.inspect(tmp_path)
    assert (report.verdict, codes(report)) == ("inconclusive", ["file.skipped"])
    assert "cut.pt" in report.reason


def test_of_two_copies_of_a_series_the_longer_is_judged(tmp_path):
    (tmp_path / "a.csv").write_text("step,loss\n0,0.75\n1,0.5\n")
    (tmp_path / "b.jsonl").write_text(lines(updates(np.nan)))
    assert codes(workbench.inspect(tmp_path)) == ["value.nan"]


def test_each_reader_lists_what_it_leaves_out(tmp_path):
    ones, packed = torch.ones(3), torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    objects = np.array([1, None])
    torch.save({"w": ones, "m": ones.to("meta"), "o": objects, "env": "Hopper"}, tmp_path / "pt")
    save_file({"w": ones, "packed": packed}, tmp_path / "safetensors")
    np.savez(tmp_path / "a.npz", w=ones, names=np.array(["a"]))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("log.csv", LOG)
    with h5py.File(tmp_path / "hdf5", "w") as file:
        file["w"], file.attrs["env"] = ones, "Hopper"
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_scalar("loss", 1)
        writer.add_histogram("weights", np.arange(9))
    (tmp_path / "csv").write_text("Run 7\nstep,r,info,unused\n1,2,{'a': nan},\n2,3,{},\n")
    row = {"step": 1, "r": 2, "host": "a", "config": {"lr": 1}}
    (tmp_path / "json").write_text(lines([row, row | {"r": "lost"}]))
    (tmp_path / "gdb").write_text("$1 = {1.5, 2.5...}\n$2 = {nan(0x400000), 1}\n")
    expected = {
        "pt": {"m", "o", "env"},
        "safetensors": {"packed"},
        "a.npz": {"names", "log.csv"},
        "hdf5": {"env", "ragged"},
        next((tmp_path / "run").iterdir()): {"weights"},
        "csv": {"line 1", "info", "unused"},
        "json": {"host", "config", "1 of the cells of r"},
        "gdb": {"$2", "the values after ..."},
    }
    for name, unread in expected.items():
        report = workbench.inspect(tmp_path / name)
        assert (report.verdict, report.data["unread"].keys()) == ("pass", unread)
        assert all(key in report.not_checked["file.skipped"] for key in unread)


def test_checked_lists_only_what_had_data(tmp_path):
    np.savez(tmp_path / "a.npz", names=np.array(["a"]), nothing=np.zeros(0))
    for report in (
        workbench.inspect(tmp_path / "a.npz"),
        inspect_text(tmp_path, "step,note\n1,a\n2,b\n"),
    ):
        assert (report.verdict, report.checked) == ("inconclusive", [])
        assert report.reason
    assert inspect_text(tmp_path, LOG).checked == ["value.nan", "value.inf"]
    assert inspect_text(tmp_path, lines(updates(0.1))).checked[2:] == ["value.growth"]


def test_a_header_with_spaces_does_not_make_whole_numbers_decimals(tmp_path):
    report = inspect_text(tmp_path, "epoch,best score so far\n1,30\n2,45\n3,47\n")
    assert report.data["series"]["best score so far"]["last"] == 47


def hdf5(path, arrays, factors):
    with h5py.File(path, "w") as file:
        file.attrs.update(factors)
        file.create_group("buffer").update(arrays)


def folder(path, arrays, factors):
    path.mkdir(exist_ok=True)
    for name, array in (arrays | factors).items():
        np.save(path / f"{name}.npy", array)


def run_folder(path, arrays, factors):
    path.mkdir(exist_ok=True)
    np.savez(path / "rollout.npz", **arrays)
    torch.save({"norm": {"gamma": torch.ones(8)}}, path / "model.pt")
    (path / "args.json").write_text(json.dumps(factors | {"total_timesteps": 9000}))
    (path / "progress.csv").write_text(LOG)


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


CONTAINERS = {
    "npz": lambda p, a, f: np.savez(p, **a, **f),
    "pt": lambda p, a, f: torch.save({"batch": tensors(a), "hparams": f}, p),
    "safetensors": lambda p, a, f: save_file(tensors(a), p, {k: str(v) for k, v in f.items()}),
    "hdf5": hdf5,
    "json": lambda p, a, f: p.write_text(
        json.dumps({k: v.tolist() for k, v in a.items()} | {"config": f})
    ),
    "folder": folder,
    "run folder": run_folder,
}
SPELLINGS = [("gamma", "gae_lambda"), ("discount", "lam"), ("GAMMA", "gaeLambda"), ("γ", "lambda_")]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_rollout_is_judged_by_the_factors_stored_with_it(kind, tmp_path):
    data, path = collect(), tmp_path / "saved.npz"
    factors = dict(zip(SPELLINGS[list(CONTAINERS).index(kind) % 4], (GAMMA, LAMBDA), strict=True))
    CONTAINERS[kind](path, data | {"advantages": gae(data)}, factors)
    report = workbench.inspect(path)
    assert (codes(report), report.data["rollout"]["fitted"]) == ([], [])
    CONTAINERS[kind](path, data | {"advantages": gae(data, on_trace=GAMMA)}, factors)
    assert "λ is missing" in workbench.inspect(path).findings[0].message
    report = workbench.inspect(path, gae_lambda=1)
    assert report.verdict == "pass"
    assert "by the given gae_lambda = 1, not the stored" in str(report)


def test_an_argument_wins_over_a_stored_factor_under_any_name():
    data = collect()
    data |= {"advantages": gae(data), "cfg": {"gamma": GAMMA}, "gae_lambda": 0.5}
    data["discount"] = 1 - data["terminated"]
    assert codes(workbench.check_rollout(data, gae_lambda=None)) == ["rollout.returns"]
    report = workbench.check_rollout(data, lam=LAMBDA)
    assert (codes(report), report.data["rollout"]["fitted"]) == ([], [])
    assert "not the stored gae_lambda = 0.5" in str(report)


def test_every_rollout_of_a_folder_is_judged_by_its_own_factors(tmp_path):
    for n, gamma in enumerate((0.9, 0.99)):
        data = collect(n)
        np.savez(
            tmp_path / f"{n}.npz", **data, adv=gae(data, gamma, gamma / 2), gamma=gamma, lam=0.5
        )
    assert workbench.inspect(tmp_path).verdict == "pass"
    columns = {name: array[:, 0] for name, array in data.items() if array.ndim > 1}
    columns["advantages"] = -gae(data)[:, 0]
    table = np.column_stack(list(columns.values()))
    np.savetxt(tmp_path / "last.csv", table, delimiter=",", header=",".join(columns), comments="")
    assert (
        workbench.inspect(tmp_path).findings[0].message.startswith("last: The advantages are wrong")
    )
