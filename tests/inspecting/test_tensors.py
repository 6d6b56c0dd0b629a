import gzip
import json
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import workbench
from tests.inspecting.helpers import codes, inspect_text
from tests.inspecting.rollouts import GAMMA, LAMBDA, collect, gae, later
from workbench.core.errors import InputError
from workbench.formats import limits, stored
from workbench.inspecting.arrays.slices import take
from workbench.inspecting.files import Inspection
from workbench.inspecting.settings import InspectSettings


def hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/obs", data=array, **options)


def numpy(save):
    def write(path, array):
        with path.open("wb") as file:
            save(file, array)

    return write


WRITERS = {
    "npy": numpy(np.save),
    "npy, column-major": numpy(lambda f, a: np.save(f, np.asfortranarray(a))),
    "npy, big-endian": numpy(lambda f, a: np.save(f, a.astype(">f4"))),
    "npy, gzip": numpy(lambda f, a: (np.save(packed := gzip.open(f, "wb"), a), packed.close())),  # noqa: SIM115
    "npy, records": numpy(lambda f, a: np.save(f, a.view([("obs", "f4", 7)])[:, 0])),
    "npz": numpy(lambda f, a: np.savez_compressed(f, obs=a)),
    "pt": lambda p, a: torch.save({"a": [{"obs": torch.tensor(a)}], "note": "x"}, p),
    "pt, a view": lambda p, a: torch.save(torch.tensor(a).repeat_interleave(2, 1)[:, ::2], p),
    "pt, transposed": lambda p, a: torch.save(torch.tensor(a).T.contiguous().T, p),
    "pt, old": lambda p, a: torch.save(torch.tensor(a), p, _use_new_zipfile_serialization=False),
    "pt, NumPy inside": lambda p, a: torch.save({"obs": a}, p),
    "safetensors": lambda p, a: save_file({"obs": torch.tensor(a)}, p),
    "hdf5": hdf5,
    "hdf5, chunked": lambda p, a: hdf5(p, a, chunks=(64, 3), compression="gzip"),
    "csv": lambda p, a: np.savetxt(p, a, delimiter=","),
    "text": np.savetxt,
    "json": lambda p, a: p.write_text(json.dumps({"obs": a.tolist()})),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_facts(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_BYTES", 400)  # Blocks then end within rows.
    array, path = np.random.default_rng(0).normal(size=(300, 7)).astype("f4"), tmp_path / "file"
    WRITERS[kind](path, array)
    assert workbench.inspect(path).findings == []

    array[[41, 250], [5, 2]], array[100, 6] = np.nan, -np.inf
    WRITERS[kind](path, array)
    inspection = Inspection(InspectSettings(path=str(path)))
    with inspection.resources:
        [opened] = inspection.contents.arrays.values()
        assert np.array_equal(take(opened, "250:20:-3, 1:"), array[250:20:-3, 1:], equal_nan=True)
    [facts] = inspection.report.data["arrays"].values()
    finite = array[np.isfinite(array)]
    assert (facts["shape"], facts["nan"], facts["inf"]) == ([300, 7], 2, 1)
    assert (facts["min"], facts["max"]) == (finite.min(), finite.max())
    nan, inf = inspection.report.findings
    assert (nan.code, nan.where.index) == ("value.nan", (41, 5))
    assert (nan.evidence["rows"], nan.evidence["columns"]) == ([41, 250], [2, 5])
    assert (inf.code, inf.severity, inf.where.index) == ("value.inf", "error", (100, 6))


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_other_types(save, tmp_path):
    values = torch.linspace(-3, 2, 11)
    types = (torch.bfloat16, torch.float16, torch.float64, torch.int8)
    tensors = {str(t): values.to(t) for t in types} | {"empty": values[:0].clone()}
    tensors |= {"negative": -values.abs().half() - 1, "flags": values > 0}
    save(tensors, tmp_path / "file")
    report = workbench.inspect(tmp_path / "file")
    assert report.findings == []
    for name, tensor in tensors.items():
        ends = (tensor.min().item(), tensor.max().item()) if len(tensor) else (None, None)
        facts = report.data["arrays"][name]
        assert (f"torch.{facts['dtype']}", facts["min"], facts["max"]) == (str(tensor.dtype), *ends)


def test_a_real_checkpoint_is_sound_until_a_weight_is_not(tmp_path):
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, device="cpu").learn(64)
    model.save(tmp_path / "model.zip")
    assert codes(workbench.inspect(tmp_path / "model.zip")) == []
    weights = {name: tensor * torch.nan for name, tensor in model.policy.state_dict().items()}
    torch.save({"model": weights, "best": -np.inf, "loss": np.float32(1)}, tmp_path / "file")
    report = workbench.inspect(tmp_path / "file")
    assert codes(report) == ["value.nan"] * 5
    assert len(report.findings[4].evidence["also"]) == len(weights) - 5


def test_masked_logits_and_odd_columns_are_no_error(tmp_path):
    rng = np.random.default_rng(0)
    masked = np.where(rng.random((50, 4)) < 0.3, -np.inf, rng.normal(size=(50, 4)))
    obs = rng.normal(size=(50, 4)) * [1, 0, 1e5, 1]
    np.savez(tmp_path / "file.npz", logits=masked, unnamed=masked, obs=obs)
    report = workbench.inspect(tmp_path / "file.npz")
    assert report.verdict == "pass"
    columns = {f.code: f.evidence["columns"] for f in report.findings if "column" in f.code}
    assert (columns["column.constant"], columns["column.scale"][0]) == ([1], 2)


def test_a_rollout_is_checked_in_any_container(tmp_path):
    data = collect() | {"gamma": GAMMA, "gae_lambda": LAMBDA}
    late = gae(data, rewards=later(data["rewards"]))
    for advantages, expected in ((gae(data), []), (late, ["rollout.returns"])):
        arrays = data | {"advantages": advantages}
        np.savez(tmp_path / "a.npz", **arrays)
        torch.save({"buffer": {k: torch.tensor(v) for k, v in arrays.items()}}, tmp_path / "b")
        columns = {k: v.ravel() for k, v in arrays.items() if np.ndim(v) == 2}
        columns["env"] = np.tile(np.arange(8), 64)
        table = np.column_stack(list(columns.values()))
        np.savetxt(tmp_path / "c", table, delimiter=",", header=",".join(columns), comments="")
        reports = [workbench.inspect(tmp_path / name) for name in ("a.npz", "b", "c")]
        for report in (*reports, workbench.check_rollout(**arrays)):
            assert codes(report) == expected
            assert "rollout.boundary" in report.checked
    np.savez(tmp_path / "a.npz", **data, advantages=gae(data))
    assert codes(workbench.inspect(tmp_path / "a.npz", gamma=0.9)) == ["rollout.returns"]
    with pytest.raises(InputError, match="Did you mean 'gae_lambda'"):
        workbench.check_rollout(arrays, log_probs=late, gae_lamda=0.9)
    data["values"][9, 2] = np.nan
    np.savez(tmp_path / "a.npz", **data, advantages=gae(data))
    [found] = workbench.inspect(tmp_path / "a.npz").findings
    assert (found.evidence["array"], found.where.index) == ("values", (9, 2))


def test_hdf5_does_not_lead_to_other_files(tmp_path):
    np.arange(4.0).tofile(tmp_path / "other")
    with h5py.File(tmp_path / "file", "w") as file:
        file.create_dataset("outside", (4,), "f8", external=[(str(tmp_path / "other"), 0, 32)])
    report = workbench.inspect(tmp_path / "file")
    assert report.data["arrays"] == {}
    assert "file.skipped" in codes(report, "note")


@pytest.mark.parametrize("kind", ["npy", "npz", "pt", "safetensors", "hdf5"])
def test_a_file_cut_in_half_is_refused(kind, tmp_path):
    WRITERS[kind](tmp_path / "whole", np.random.default_rng(0).random((900, 7), "f4"))
    content = (tmp_path / "whole").read_bytes()
    with pytest.raises(InputError, match=r"cut off|truncated"):
        inspect_text(tmp_path, content[: len(content) // 2])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (np.random.default_rng(0).bytes(4096), "not recognised"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "a PNG image"),
        (b"Dear all,\nthe run failed at 3, again.\nBest, Sam\n", "not recognised"),
        (b"import torch\n\nx = 1\ny = f(x, 2)\n", "not recognised"),
        (b"hello, world\n", "not recognised"),
        (b"-" * 500_000 + b"x\n", "not recognised"),
        (b"[" * 100_000, "nested"),
        (b'{"a":' * 100 + b"[1]" + b"}" * 100, "nested"),
    ],
    ids=range(9),
)
def test_unusable_files_are_refused_with_the_cause(content, words, tmp_path):
    with pytest.raises(InputError, match=words):
        inspect_text(tmp_path, content)


def test_limits(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "hollow", "w") as file:
        file.create_dataset("x", (10**6, 10**6), "f4", chunks=(100, 100))
    torch.save(torch.zeros(1).expand(10**6, 10**6), tmp_path / "expanded")
    nested = [1, "a"]
    for _ in range(40):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "shared")
    with (tmp_path / "text").open("wb") as file:
        file.write(b"1,2\n" * 2000)
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with zipfile.ZipFile(tmp_path / "zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(10**6))
    (tmp_path / "gzip").write_bytes(gzip.compress(bytes(10**6)))
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**5)
    monkeypatch.setattr("workbench.formats.readers.pickles.MAX_ENTRIES", 5000)
    for name in ("hollow", "expanded", "shared", "text", "zip", "gzip"):
        with pytest.raises(InputError, match="limit"):
            workbench.inspect(tmp_path / name)


def test_memory_does_not_grow_with_the_array(tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "f4", (4_000_000, 10))
    array[-1, 3] = np.nan
    tracemalloc.start()
    report = workbench.inspect(tmp_path / "big.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.findings[0].where.index == (3_999_999, 3)
    assert peak < array.nbytes / 5
