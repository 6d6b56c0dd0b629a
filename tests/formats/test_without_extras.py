"""An installation without the extra `formats`."""

import re
import sys

import numpy as np
import pytest

import workbench
from workbench.core.errors import InputError
from workbench.formats.readers.tfrecord import framed

DOUBLES = np.random.default_rng(0).normal(size=100).tobytes()
MARKER = len(DOUBLES).to_bytes(8, "little")
HEADER = b'{"w":{"dtype":"F64","shape":[100],"data_offsets":[0,800]}}'


def inspect_bare(content, folder, monkeypatch, **options):
    for name in ("h5py", "safetensors", "tensorboard.compat.proto.event_pb2"):
        monkeypatch.setitem(sys.modules, name, None)
    (folder / "file").write_bytes(content)
    return workbench.inspect(folder / "file", **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [(np.arange(1, 300).tobytes(), {"dtype": "int64"}), (MARKER + DOUBLES + MARKER, {})],
    ids=["raw", "fortran"],
)
def test_a_file_that_starts_like_a_tfrecord_is_read(content, options, tmp_path, monkeypatch):
    assert inspect_bare(content, tmp_path, monkeypatch, **options).verdict == "pass"


@pytest.mark.parametrize(
    ("content", "packages"),
    [
        (len(HEADER).to_bytes(8, "little") + HEADER + DOUBLES, "safetensors"),
        (b"\x89HDF\r\n\x1a\n" + bytes(500), "h5py"),
        (framed(b"\x09" + bytes(8) + b"\x1a\x0dbrain.Event:2"), "tensorboard"),
    ],
    ids=["safetensors", "hdf5", "events"],
)
def test_the_advice_names_the_format_s_own_packages(content, packages, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=re.escape(f"`pip install {packages}`")):
        inspect_bare(content, tmp_path, monkeypatch)
