"""Each limit on a file just passed, and ten times the usual number of things in one:
python -m benchmarks.fuzz.sizes [WORD...]

Each is read in a forked process under the fuzzer's cap on memory. The huge files are sparse.
"""

import gzip
import json
import multiprocessing
import struct
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas  # noqa: F401  Loaded before anything is timed.
import psutil
import safetensors.numpy
import torch
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.fuzz.mutations import zipped
from benchmarks.fuzz.runner import cap_memory
from tests.learn.offline.logs import walk
from workbench import inspect, load_dataset
from workbench.core.errors import InputError
from workbench.formats.config import read_config
from workbench.formats.draws import read_recording
from workbench.formats.readers.examples import example_bytes
from workbench.formats.readers.tfrecord import framed

PAST, MANY = 20_001, 2_000
VALUES = np.random.default_rng(0).normal(size=(64, 16)).astype("f4")


def sparse(path, head, size):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)


def unwritten(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, options in arrays.items():
            file.create_dataset(name, dtype="u1", **options)


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def npz(path, arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)


def named(count, values=VALUES):
    return {f"a{number}": values.copy() for number in range(count)}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1.0


def events(path, series, steps):
    values = [{"tag": f"loss/{number}", "simple_value": 1} for number in range(series)]
    each = (Event(wall_time=1, step=step, summary={"value": values}) for step in range(steps))
    path.write_bytes(b"".join(framed(event.SerializeToString()) for event in each))


def table(path, columns, rows, cell="0.5", delimiter=","):
    header = delimiter.join(["step", *(f"loss{number}" for number in range(columns - 1))])
    lines = (delimiter.join([str(row), *[f"{cell}{row}"] * (columns - 1)]) for row in range(rows))
    path.write_text("\n".join([header, *lines, ""]))


def json_lines(path, series, rows):
    row = {f"loss{number}": 0.5 for number in range(series - 1)}
    path.write_text("".join(json.dumps(row | {"step": step}) + "\n" for step in range(rows)))


def folder(path, count, write, suffix):
    path.mkdir()
    for number in range(count):
        write(path / f"{number}{suffix}", number)


def monitor(path, number):
    path.write_text("r,l,t\n" + "".join(f"{number + n},{n + 9},{n}.5\n" for n in range(50)))


def claiming(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.npy", b"")
        archive.filelist[0].file_size = 8_000_001_000


def huge_record(path):
    length = struct.pack("<Q", 10**9 + 1)
    sparse(path, length + framed(length)[-4:], 10**9 + 17)


def huge_transition(path):
    rows = {name: array[0] for name, array in walk().items()}
    large = rows | {"observations": np.zeros(4_000_001)}
    path.write_bytes(framed(example_bytes(rows)) + framed(example_bytes(large)))


def old_torch(path):
    torch.save({}, path, _use_new_zipfile_serialization=False)
    sparse(path, path.read_bytes(), 10**9 + 1)


def text(content):
    return lambda path: path.write_text(content)


ONE = VALUES[0, :1]
LONG = {"shape": (20_000_001,)}
ROLLOUT = dict.fromkeys(("rewards", "values", "advantages"), LONG)
METRICS = {f"metrics/{number}": walk()["rewards"] for number in range(33)}
LIMITS = {
    "binary file": lambda p: sparse(p, b"", 256 * 10**9 + 1),
    "text file": lambda p: sparse(p, b"1,2\n" * 2000, 256 * 10**6 + 1),
    "growth, HDF5": lambda p: unwritten(p, a={"shape": (8_000_100_000,)}),
    "growth, zip": claiming,
    "growth, gzip": lambda p: p.write_bytes(gzip.compress(bytes(10**6)) * 257),
    "record": huge_record,
    "HDF5 chunk": lambda p: unwritten(p, a={"shape": (10**9 + 1,), "chunks": (10**9 + 1,)}),
    "old torch file": old_torch,
    "nesting, JSON": text(json.dumps(nested(65))),
    "nesting, torch": lambda p: torch.save(nested(65), p),
    "nesting, HDF5": lambda p: hdf5(p, {"/".join("a" * 65): ONE}),
    "nesting, folder": lambda p: p.joinpath(*"a" * 65).mkdir(parents=True),
    "axes": lambda p: npz(p, {"a": np.zeros((1,) * 33)}),
    "arrays, npz": lambda p: p.write_bytes(zipped({f"{n}.npy": b"" for n in range(PAST)})),
    "arrays, torch": lambda p: torch.save(dict.fromkeys(range(PAST), torch.ones(1)), p),
    "arrays, safetensors": lambda p: safetensors.numpy.save_file(named(PAST, ONE), p),
    "arrays, HDF5": lambda p: hdf5(p, named(PAST, ONE)),
    "arrays, JSON": text(json.dumps({f"a{number}": [1, 2] for number in range(PAST)})),
    "columns": lambda p: table(p, PAST, 3),
    "series, JSON": lambda p: json_lines(p, PAST, 3),
    "series, events": lambda p: events(p, PAST, 3),
    "files": lambda p: folder(p, PAST, lambda file, _: file.touch(), ".csv"),
    "Fortran records": lambda p: p.write_bytes(struct.pack("<ifi", 4, 0.5, 4) * 2_000_001),
    "gdb's values": text("$1 = {" + "1.5, " * 2_000_000 + "2}"),
    "rollout": lambda p: unwritten(p, **ROLLOUT),
    "dataset's actions": lambda p: npz(p, walk() | {"actions": np.full(124, 65_536)}),
    "dataset's metrics": lambda p: npz(p, walk() | METRICS),
    "dataset's record": huge_transition,
    "draws in arrays": lambda p: unwritten(p, actions={"shape": (10**9 + 1,)}),
    "draws in text": lambda p: sparse(p, b"action,p0\n" * 999, 200 * 10**6 + 1),
    "config": text("#" * 100_001),
}
LARGE = {
    "2,000 arrays, npz": lambda p: npz(p, named(MANY)),
    "2,000 arrays, torch": lambda p: torch.save(list(map(torch.tensor, named(MANY).values())), p),
    "2,000 arrays, safetensors": lambda p: safetensors.numpy.save_file(named(MANY), p),
    "2,000 arrays, HDF5": lambda p: hdf5(p, named(MANY)),
    "2,000 columns of 500 rows": lambda p: table(p, MANY, 500),
    "The same, decimal commas": lambda p: table(p, MANY, 500, "0,5", ";"),
    "2,000 series, JSON": lambda p: json_lines(p, MANY, 500),
    "2,000 series, events": lambda p: events(p, MANY, 500),
    "2,000 Monitor files": lambda p: folder(p, MANY, monitor, ".monitor.csv"),
    "2,000 npz files": lambda p: folder(p, MANY, lambda file, _: npz(file, named(1)), ".npz"),
}
READERS = {"dataset's": load_dataset, "draws": read_recording, "config": read_config}


def read(name, path):
    cap_memory()
    before, began = psutil.Process().memory_info().rss, time.process_time()
    try:
        report = READERS.get(name.split()[0], inspect)(path)
        outcome = " ".join([report.verdict, *list(report.not_checked.values())[:1]])
    except InputError as error:
        outcome = str(error).replace(str(path), "")
    seconds = time.process_time() - began
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(
        f"{name:<27}{seconds:>6.2f} s{(peak - before) / 1e6:>6.0f} MB  {outcome[:90]}", flush=True
    )
    sys.exit("limit" not in outcome if name in LIMITS else outcome != "pass")


def main(words):
    failed = []
    for name, write in (LIMITS | LARGE).items():
        if not words or any(word in name for word in words):
            with tempfile.TemporaryDirectory(prefix="fuzz-") as place:
                write(path := Path(place, "file.toml" if name == "config" else "file"))
                reader = multiprocessing.get_context("fork").Process(target=read, args=(name, path))
                reader.start()
                reader.join()
                failed += [name] * bool(reader.exitcode)
    sys.exit(f"Not as stated: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
