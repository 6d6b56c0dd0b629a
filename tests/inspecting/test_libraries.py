"""What the formats' own libraries write, in their rarer forms."""

import resource
import struct

import h5py
import numpy as np
import psutil
import pytest
import torch
from stable_baselines3.common.logger import configure
from tensorboard.compat.proto.event_pb2 import Event

import workbench
from tests.inspecting.helpers import codes, inspect_text
from workbench.core.errors import InputError
from workbench.formats.readers.examples import example_bytes
from workbench.formats.readers.tfrecord import framed

WITH_NAN = np.where(np.arange(12).reshape(4, 3) == 7, np.nan, 0.5)


def nans(report):
    return {f.evidence["array"]: f.where.index for f in report.findings if f.code == "value.nan"}


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_with_names_beyond_latin_1_or_many_fields(tmp_path):
    records = np.zeros(4, [("γ", "f8", (3,)), *((f"column {n}", "i1") for n in range(700))])
    records["γ"] = WITH_NAN
    np.save(tmp_path / "a.npy", records)
    assert nans(workbench.inspect(tmp_path / "a.npy")) == {"a/γ": (2, 1)}


def test_npy_with_titled_fields_or_in_fortran_order(tmp_path):
    records = np.zeros((2, 3), [(("A title", "x"), "f4", (2,))], order="F")
    records["x"][1, 2, 0] = np.nan
    np.save(tmp_path / "a.npy", records)
    assert list(nans(workbench.inspect(tmp_path / "a.npy"))) == ["a/x"]


@pytest.mark.filterwarnings("ignore")
def test_torch_with_empty_arrays_and_rare_types(tmp_path):
    values = torch.tensor(WITH_NAN).float()
    saved = {
        "empty": np.zeros((0, 3)),
        "packed": torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "complex": values.to(torch.complex32),
        "nested": torch.nested.nested_tensor([values[:1], values[1:]]),
        "sparse": values.to_sparse(),
    }
    torch.save(saved, tmp_path / "a.pt")
    report = workbench.inspect(tmp_path / "a.pt")
    assert report.data["arrays"].keys() == saved.keys()
    assert nans(report) == {"complex": (2, 1), "nested": (7,), "sparse": (7,)}


def test_hdf5_with_arrays_as_elements_and_a_long_user_block(tmp_path):
    inner = [("x", "f8", (3,))]
    records = np.zeros(4, [("name", h5py.string_dtype()), ("inner", inner)])
    records["name"], records["inner"]["x"] = "node", WITH_NAN
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=8192) as file:
        file["table"] = records
        file.create_dataset("vectors", (4,), np.dtype(("f8", (3,))))[...] = WITH_NAN
        file[b"temp\xe9rature"] = WITH_NAN
        file["alias"], file["loop"] = h5py.SoftLink("/vectors"), file["/"]
    expected = dict.fromkeys(("table/inner/x", "vectors", "température"), (2, 1))
    assert nans(workbench.inspect(tmp_path / "a.h5")) == expected


def test_hdf5_says_what_it_cannot_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"], file["far"] = WITH_NAN, h5py.ExternalLink("b.h5", "/")
        blosc = file.create_dataset(
            "blosc", (4,), "f4", compression=32001, allow_unknown_filter=True
        )
        blosc.id.write_direct_chunk((0,), b"packed")
    report = workbench.inspect(tmp_path / "a.h5")
    assert list(nans(report)) == ["plain"]
    assert "blosc is compressed with a plugin (filter 32001)" in str(report)
    assert "far is a link to another file" in str(report)


def test_hdf5_that_its_writer_has_not_closed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file["a"] = WITH_NAN
        file.flush()
        with pytest.raises(InputError, match="h5clear"):
            inspect_text(tmp_path, (tmp_path / "a.h5").read_bytes())
        file.swmr_mode = True
        assert nans(inspect_text(tmp_path, (tmp_path / "a.h5").read_bytes())) == {"a": (2, 1)}


def test_a_fortran_record_in_pieces_is_one_record(tmp_path):
    content = WITH_NAN.tobytes()
    pieces = ((-39, content[:39], 39), (-39, content[39:78], -39), (18, content[78:], -18))
    whole = b"".join(struct.pack(f"<i{len(piece[1])}si", *piece) for piece in pieces)
    report = inspect_text(tmp_path, whole * 2, dtype="float64")
    assert nans(report) == {"record 0": (7,), "record 1": (7,)}
    assert "file.cut-off" in codes(inspect_text(tmp_path, whole + whole[:47], dtype="f8"), "note")


def test_events_name_their_plugin_only_once(tmp_path):
    one = {"dtype": 5, "int_val": [-3]}
    first = {"tag": "mesh", "tensor": one, "metadata": {"plugin_data": {"plugin_name": "mesh"}}}
    values = (first, {"tag": "mesh", "tensor": one}, {"tag": "level", "tensor": one})
    events = (Event(summary={"value": [value]}).SerializeToString() for value in values)
    series = inspect_text(tmp_path, b"".join(map(framed, events))).data["series"]
    assert {name: facts["last"] for name, facts in series.items()} == {"level": -3}


def test_each_format_of_sb3s_logger(tmp_path):
    logger = configure(str(tmp_path), ["csv", "json", "log", "tensorboard"])
    for step in range(1, 9):
        logger.record("time/total_timesteps", 100 * step, exclude="tensorboard")
        logger.record("note", 'a "text", with a comma')
        if step > 2:
            logger.record("train/loss", np.float32("nan" if step > 6 else 1 / step))
        logger.dump(100 * step)
    logger.close()
    for path in (tmp_path, tmp_path / "progress.csv", tmp_path / "progress.json"):
        [found] = [f for f in workbench.inspect(path).findings if f.severity != "note"]
        assert (found.code, found.where.step) == ("value.nan", 700)
        assert found.evidence == {"series": "train/loss"}


def test_atari_records_are_refused_for_their_pictures(tmp_path):
    def entry(name):  # A list of four PNG frames.
        nested = b"\n\x08\x89PNG\r\n\x1a\n" * 4
        for tag in (b"\n", b"\n%c%s\x12" % (len(name), name), b"\n", b"\n"):
            nested = tag + bytes([len(nested)]) + nested
        return nested

    numbers = example_bytes({"a_t": np.array(1), "r_t": np.array(0.0), "d_t": np.array(1.0)})
    shard = tmp_path / "run_1-00000-of-00001"
    shard.write_bytes(framed(numbers + entry(b"o_t") + entry(b"o_tp1")) * 3)
    for path in (shard, tmp_path, tmp_path / "run_1"):
        with pytest.raises(InputError, match="o_t holds encoded pictures"):
            workbench.load_dataset(path)
    report = workbench.inspect(shard)
    assert report.data["records"] == 3
    assert "o_t holds encoded pictures" in report.not_checked["dataset.action"]


def test_a_folder_of_more_archives_than_a_process_may_open(tmp_path):
    for number in range(40):
        np.savez(tmp_path / f"{number:02}.npz", a=WITH_NAN if number == 33 else np.ones(3))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        report = workbench.inspect(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert nans(report) == {"33/a": (2, 1)}
