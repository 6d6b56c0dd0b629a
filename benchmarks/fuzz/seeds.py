"""Healthy inputs for each parser, written by the formats' own libraries where there are any."""

import contextlib
import gzip
import io
import json
import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
import torch
from scipy.io import FortranFile
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import summary

import workbench
from benchmarks.fuzz import mutations as m
from benchmarks.fuzz.mutations import Seed
from tests.inspecting.dumps import GDB_DUMP
from tests.inspecting.rollouts import collect, gae
from tests.learn.offline.logs import walk
from workbench.cli.main import workbench as command
from workbench.cuda.source.compiler import Source, preprocess
from workbench.formats.readers.examples import example_bytes
from workbench.formats.readers.tfrecord import framed
from workbench.samplers.catalogue import example_source

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "tests/auditing/kernels/sources"

_TABLE = np.random.default_rng(0).normal(size=(12, 3))
_STEPS = collect(steps=10, copies=2)
_ROLLOUT = _STEPS | {"advantages": gae(_STEPS)}
_ROWS = walk((3, 4, 3, 2))
_ARRAYS = (
    {"weights": _TABLE.astype("f4"), "counts": np.arange(20), "best": np.array(0.5)},
    _ROLLOUT,
    _ROWS,
    {name: array for name, array in _ROWS.items() if name != "next_observations"},
    {"timesteps": np.arange(12), "results": _TABLE},
)


def _saved(save, **options):
    def write(value):
        save(file := io.BytesIO(), value, **options)
        return file.getvalue()

    return write


def _of_arrays(write, damage, each=_ARRAYS):
    return [Seed(arrays, damage, write, m.change_arrays) for arrays in each]


def _of_json(*trees, write=m.as_json, damage=m.damage_text):
    return [Seed(tree, damage, write, m.change_json) for tree in trees]


@_saved
def _npz(file, arrays):
    np.savez(file, **arrays)


def _torch(file, arrays, **options):
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, file, **options)


def _hdf5(file, arrays, libver=None, **options):
    with h5py.File(file, "w", libver=libver) as root:
        root.attrs.update(dt=0.1, action_space='{"type": "Discrete", "n": 3, "start": 0}')
        for name, array in arrays.items():
            root.create_dataset(name, data=array, **options if array.ndim else {})


def npy():
    records = np.zeros(5, [("x", "f4", (2,)), ("inner", [("y", ">f8")])])
    write = _saved(lambda file, arrays: np.save(file, next(iter(arrays.values()))))
    each = [{"a": array} for array in (_TABLE, _TABLE.T, records)]
    packed = Seed(gzip.compress(write(each[0]), mtime=0), m.damage_bytes)
    return [*_of_arrays(write, m.damage_npy, each), packed]


def npz():
    return _of_arrays(_npz, m.damage_zip)


def pt():
    table = torch.tensor(_TABLE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it is in beta.
        compressed = table.to_sparse_csr()
    mixed = {
        "views": [table.T, table[::2], table.bfloat16(), torch.nn.Parameter(table)],
        "sparse": [table.to_sparse(), compressed],
        "numpy": (_TABLE, np.float32(1), [1, 2.5]),
    }
    content = _saved(lambda file, tree: torch.save(tree, file))(mixed)
    return [
        *_of_arrays(_saved(_torch), m.damage_zip, _ARRAYS[:3]),
        *[Seed(content, m.damage_zip)] * 3,
        Seed(m.zipped({"data": b"{}", "policy.pth": content}), m.damage_zip),
        Seed(_saved(_torch, _use_new_zipfile_serialization=False)(_ARRAYS[0]), m.damage_bytes),
    ]


def safe():
    content = safetensors.numpy.save(_ARRAYS[0])
    end = 8 + int.from_bytes(content[:8], "little")

    def write(tree):
        return len(header := m.as_json(tree)).to_bytes(8, "little") + header + content[end:]

    headers = _of_json(json.loads(content[8:end]), write=write, damage=m.damage_bytes)
    return [*_of_arrays(safetensors.numpy.save, m.damage_bytes, _ARRAYS[:3]), *headers * 3]


def hdf5():
    nested = {"a/b": np.zeros(4, [("x", "f4", (2,)), ("y", "i8")]), "a/c": _TABLE}
    styles = ({}, {"compression": "gzip", "shuffle": True}, {"libver": "latest"})
    each = [nested, *_ARRAYS[:3:2]]
    return [s for style in styles for s in _of_arrays(_saved(_hdf5, **style), m.damage_bytes, each)]


def minari():
    """Episodes of one length, so that their headers repeat."""
    arrays = {}
    for number in range(4):
        episode = {
            "observations": _TABLE[number:][:4].astype("f4"),
            "actions": np.arange(3),
            "rewards": _TABLE[number],
            "terminations": np.arange(3) == 2,
            "truncations": np.zeros(3, bool),
            "infos/action_prob": np.full(4, 1 / 3),
        }
        arrays |= {f"episode_{number}/{name}": array for name, array in episode.items()}
    writers = (_saved(_hdf5), _saved(_hdf5, chunks=True))
    return [seed for write in writers for seed in _of_arrays(write, m.damage_bytes, [arrays])]


def minari_metadata():
    def write(tree):
        space = tree["action_space"]
        return m.as_json(tree | {"action_space": json.dumps(space)} if space else tree)

    space = {"type": "Discrete", "n": 3, "start": 0, "dtype": "int64"}
    return _of_json({"total_steps": 12, "data_format": "hdf5", "action_space": space}, write=write)


def events():
    written = [Event(wall_time=1, file_version="brain.Event:2")]
    for step in range(4):
        for each in (
            summary.scalar("train/loss", 1 / (step + 1)),
            summary.scalar("entropy", 1.0, new_style=True, double_precision=step % 2),
            summary.text("note", "words"),
        ):
            written.append(Event(wall_time=2, step=step, summary=each))
        half = {"tag": "kl", "tensor": {"dtype": 19, "half_val": [0x2C00]}}
        written.append(Event(wall_time=2, step=step, summary={"value": [half]}))
    return [Seed(b"".join(framed(e.SerializeToString()) for e in written), m.damage_records)]


def examples():
    def write(arrays):
        rows = zip(*arrays.values(), strict=False)
        return b"".join(framed(example_bytes(dict(zip(arrays, row, strict=True)))) for row in rows)

    pairs = {
        "observation": np.stack([_ROWS["observations"], _ROWS["next_observations"]], 1),
        "action": np.stack([_ROWS["actions"]] * 2, 1),
        "step_type": np.stack([np.ones(12, int), 1 + _ROWS["terminals"]], 1),
        "reward": _ROWS["rewards"],
        "discount": 1.0 - _ROWS["terminals"],
        "action_probability": _ROWS["action_probs"],
        "action_mask": np.ones((12, 3), int),
        "action_count": np.full(12, 3),
        "observation_shape": np.full(12, 3),
    }
    return _of_arrays(write, m.damage_records, [pairs, pairs, _ROWS, {"x": _TABLE}])


def fortran():
    seeds = []
    for marker in ("<u4", ">u4", "<u8"):
        with tempfile.TemporaryDirectory() as folder:
            with FortranFile(path := Path(folder, "fort.10"), "w", marker) as file:
                for record in (np.arange(3), _TABLE, _TABLE.T):
                    file.write_record(record.astype(record.dtype.newbyteorder(marker[0])))
            seeds.append(Seed(path.read_bytes(), m.damage_bytes))
    return seeds


def raw():
    return [Seed((_TABLE * 9).astype(t).tobytes(), m.damage_bytes) for t in ("f8", ">f4", "i4")]


def gdb():
    texts = (
        GDB_DUMP,
        "(gdb) x/8xw a\n0x10 <a>:\t0x3f800000\t0x40000000\n0x18 <a+8>:\t0x40400000\t0x40800000\n",
        "(gdb) x/4dh a\n0x10: 1 -2 3 4",
        "$1 = {{1.5, -nan(0x400000)}, {0 <repeats 11 times>, 2}}",
        "$2 = std::vector of length 2, capacity 2 = {{x = 1, n = 2}, {x = 3, n = 4}}",
    )
    return list(map(Seed, texts))


def console():
    texts = (
        "---------\n| time/ | |\n|    total_timesteps | 64 |\n|    loss | 0.5 |\n---------\n",
        "########\n Learning iteration 1/9\n Mean value loss: 0.5\n Time: 0.1s\n ETA: 0:00:01\n",
        "step=1, value loss: tensor(0.5)\nEpoch 2 step=2,000 value loss: nan r=[1.]\n",
    )
    return list(map(Seed, texts))


def parquet_and_xlsx():
    import pandas as pd

    frame = pd.DataFrame({"step": [1, 2], "loss": [0.5, None], "note": ["a", "1,5"]})
    lists = frame.assign(obs=[[1.5], [2, 3]], info=[{"kl": 0.5}, None])
    frame.to_excel(book := io.BytesIO())
    return [
        Seed(lists.to_parquet(compression=None), m.damage_bytes),
        Seed(book.getvalue(), m.damage_zip),
    ]


def csv():
    names = ("rewards", "values", "advantages", "terminated")
    steps = [",".join(f"{_ROLLOUT[n][t, 0]:.6f}" for n in names) + ",0" for t in range(10)]
    texts = (
        'Title\nstep;loss;kl\n1;0,5;5%\n2;"1.000,25";(2)\n3;nan;\nTotal;2;\n',
        "# a b c\n1.5 2D0 3\n4 5 6\n7 8 9\n",
        '#{"t_start": 1}\nr,l,t\n1,2,3\n4,5,6\n',
        'step,tag,value\n1,loss,0.5\n1,kl,"tensor(0.1)"\n2,loss,[0.4]\n',
        ",0,1\n0,0.5,1\n1,2,3\n",
        "| epoch | entropy |\n|---|---|\n| 1 | 0.7 |\n| 2 | 0.6 |\n",
        "\n".join([",".join([*names, "env"]), *steps]),
    )
    return list(map(Seed, texts))


def _json_lines(rows):
    return b"".join(m.as_json(row) + b"\n" for row in rows)


def json_files():
    rows = [{"step": n, "a": {"kl": 0.1, "loss": "0,5"}, "config": {"lr": 1}} for n in range(3)]
    columns = {"step": [1, 2, 3], "loss": [0.5, None, 0.25]}
    rollout = {name: (array + 0).tolist() for name, array in _ROLLOUT.items()}
    return [*_of_json(rows, write=_json_lines), *_of_json({"log": rows}, columns, rollout)]


def draws():
    arrays = {
        "actions": np.arange(24).reshape(4, 2, 3) % 2,
        "probs": np.full((2, 3, 2), 0.5),
        "log_probs": np.full((4, 2, 3), np.log(0.5)),
    }
    text = "env,agent,step,action,p0,p1,logp\n0,0,0,1,.5,.5,-.69\n1,0,0,0,.25,.75,-1.39\n"
    archives = [_of_arrays(write, m.damage_zip, [arrays])[0] for write in (_npz, _saved(_torch))]
    return [*archives, Seed(text), Seed(text.replace(",", ";").replace(".", "0,"))]


def table():
    texts = (
        "(.2, .5, .3) (1/3, 1/3, 1/3) / (0, 1, 0) (50%, 50%, 0)",
        "p = tensor([[[0.5, 0.5]],\n\n  [[0.1, 0.9]]], device='cuda:0')  # two",
        "env;agent;left;right\n0;0;0,5;0,5\n1;0;0,1;0,9\n",
        "   0  1  2\n0  0.2  0.3  0.5\n1  0.1  0.1  0.8\n",
    )
    return list(map(Seed, texts))


def config():
    toml = 'preset = "cartpole"\nseed = 1_000\nlearning_rate = 3e-4 # low\n'
    yaml = "---\npreset: &name cartpole\nSeed: 010\ngamma: '0.9'\n"
    return [Seed(toml), Seed(yaml), *_of_json({"preset": "cartpole", "seed": 1, "gamma": 0.9})]


def lessons():
    def damage(chance, content):
        end = content.index(b"\n---", 3) if chance.random() < 0.7 else len(content)
        return m.damage_text(chance, content[:end]) + content[end:]

    return [Seed(path.read_bytes(), damage) for path in sorted(ROOT.glob("assets/lessons/*.md"))]


def assignments(kinds, first):
    """`KEY=VALUE` on each line: some of a class's settings, under a first line that names it."""
    seeds = []
    for name, kind in kinds.items():
        lines = [f"{key}={value}".replace("\n", " ") for key, value in kind().values().items()]
        lines = [line for line in lines if not line.endswith("=")]
        seeds.append(Seed("\n".join([f"{first}={name}", *lines])))
    return seeds


def options():
    texts = (
        "dtype=float32\nshape=4,-1,3\norder=F little\nselection=0, :, 1:3\ngamma=0.9",
        "dtype=bf16\nshape=(2x3x24)\norder=row-major\nselection=[..., ::-2, -1]",
    )
    return list(map(Seed, texts))


def roles():
    texts = (
        "args=state,probs,actions,threads,k,0.5f,2*{k}\nblock=32,2\ngrid={threads}/2\nshared=4*{k}",
        "args=state logits actions envs seed 1 -1\nblock=8x2\nshape=2,3,4",
    )
    return list(map(Seed, texts))


def cuda():
    names = ("block_scan", "features", "staged", "warp_rows", "pointer_table", "flat")
    return [Seed(example_source()), *(Seed((KERNELS / f"{n}.cu").read_text()) for n in names)]


def expanded_cuda():
    sources = (Source("a.cu", seed.value, (KERNELS / "include",)) for seed in cuda())
    return [Seed(preprocess(source, [], 80).text) for source in sources]


def runs():
    """A folder as one object, by file name."""
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        brief = ("--set=total_steps=1024", "--set=num_envs=4", "--device=cpu")
        command(["train", "cartpole", "--runs", folder, *brief], standalone_mode=False)
        [run] = Path(folder).iterdir()
        files = {path.name: json.loads(path.read_text()) for path in sorted(run.glob("*.json"))}
    report = workbench.check_rollout(_ROLLOUT | {"advantages": -gae(_STEPS)}).to_dict()
    report = json.loads(json.dumps(report))
    files["metrics.jsonl"] = [{"step": n, "return": 9.5 * n, "loss": "nan"} for n in range(3)]
    files["findings.jsonl"] = report["findings"]
    return _of_json(files, files | {"report.json": report}, damage=None)
