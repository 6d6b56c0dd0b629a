"""A few seconds of the fuzzer, and the smallest input for each kind of thing that it has found."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch

import workbench
from benchmarks.fuzz import parsers, seeds
from benchmarks.fuzz.runner import problem_in
from tests.inspecting.helpers import inspect_text
from tests.inspecting.rollouts import collect
from tests.learn.offline.logs import walk
from workbench.core.errors import InputError
from workbench.formats.blame import UnforeseenError, blaming
from workbench.formats.draws import read_recording
from workbench.formats.readers.examples import example_bytes
from workbench.formats.readers.tfrecord import framed
from workbench.runs.record import read_run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PLANTED = """
import os, warnings
from benchmarks.fuzz import __main__, runner
from benchmarks.fuzz.mutations import Seed
from workbench.formats.blame import blaming

def hang():
    runner.signal.setitimer(runner.signal.ITIMER_PROF, 0.01)
    while True: pass

FAULTS = [lambda: [][0], lambda: bytearray(2 * runner.CASE_BYTES), os.abort, hang]
FAULTS.append(lambda: warnings.warn("overflow", RuntimeWarning))

def parse(path):
    with blaming("it"):
        return path.read_bytes() and FAULTS[path.read_bytes()[0]]()

seed = Seed(b"", lambda chance, _: bytes([chance.randrange(len(FAULTS))]))
planted = runner.fuzz("planted", runner.Parser(lambda: [seed], parse), 0, 25, 60)
print(*sorted(kind.split(" at ")[0] for kind in planted.finds), sep=", ")
__main__.main(["--cases", "5"])
"""


def test_the_fuzzer_finds_each_planted_fault_and_nothing_in_the_parsers():
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", PLANTED], capture_output=True, text=True, cwd=seeds.ROOT, env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    planted, _, *rows = done.stdout.splitlines()
    assert planted == "Hang, IndexError, MemoryError, RuntimeWarning, killed by SIGABRT"
    assert [row.split()[:2] for row in rows] == [[name, "5"] for name in parsers.PARSERS]


def test_a_mistake_of_ours_is_not_called_a_corrupt_file(tmp_path):
    with pytest.raises(UnforeseenError, match=r"a bug in the workbench \(KeyError"), blaming("a"):
        workbench.Report.from_dict({})
    (tmp_path / "a").write_text("no archive")
    with pytest.raises(InputError, match="a: it is corrupt"), blaming("a"):
        zipfile.ZipFile(tmp_path / "a")


def refused(parse, path, words):
    with pytest.raises(InputError, match=words) as caught:
        parse(path)
    assert problem_in(caught.value) is None


WHERE = dict.fromkeys(("file", "line", "step", "index"))
DAMAGED_RUN = {
    "manifest.json": {"format": 1, "command": "train", "settings": {}},
    "findings.jsonl": [{"code": "a", "severity": "note", "message": 7, "where": WHERE}],
}


def shard(**changes):
    pair = {"observation": [0.5, 1.5], "action": [0, 1], "step_type": [1, 1], "reward": [0.5]}
    return framed(example_bytes({n: np.array(v) for n, v in (pair | changes).items()}))


def npy(header):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header


@pytest.mark.parametrize(
    ("parser", "content", "words"),
    [
        ("npy", npy(b"-" * 9000 + b"1"), "corrupt"),
        ("npy", b"\x93NUMPY\2\0\xff\xff\xff\xff{", "header has 4,294,967,295 bytes"),
        ("json", b'{"a": [' + b"9" * 5000 + b"]}", "thousands of digits"),
        ("json", json.dumps({n: [1] for n in range(20_001)}).encode(), "20,001 arrays"),
        ("csv", b"," * 45_000 + b"0,1\n0,0.5,1\n1,2,3\n", "first row has more"),
        ("examples", shard() + shard(step_type=[1.0, 1.0]), "needs whole numbers"),
        ("examples", shard(observation=[]), "record 0 has"),
        *(
            ("metadata", json.dumps({"action_space": space}).encode(), "action_space")
            for space in ("{", "[]", '{"n": -1}', '{"n": "x"}', '{"start": 1e999}')
        ),
        ("draws", b"action,p0\n" + b"1" * 200_000, "line 2 lacks a number"),
        ("table", b"a b\n" + b"\n" * 30_000 + b"1 x", "'x' is not a number"),
        ("runs", json.dumps(DAMAGED_RUN).encode(), "is damaged"),
        ("config", b'{"": "cartpole"}', "no such setting"),
        ("roles", b"shape=1,1," + b"9" * 5000, "must be ENVS,AGENTS,K"),
        ("outline", b"namespace a {" * 2000 + b"}" * 2000, "256 brackets"),
        ("outline", b'char* a = "#line b";\n)', "a.cu:2: error"),
        ("preprocess", b'#line 1 "/dev/zero"\n)', "closes nothing"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_input_is_refused_with_its_cause(tmp_path, parser, content, words):
    (tmp_path / "a").write_bytes(content)
    refused(parsers.PARSERS[parser].parse, tmp_path / "a", words)


@pytest.mark.parametrize(
    "content",
    [
        shard(action_count=[np.inf], observation_shape=[np.nan]),
        shard(action_count=[], action_probability=[]),
        shard(observation_shape=[-1, -1]),
    ],
    ids=range(3),
)
def test_a_shard_does_without_its_damaged_extras(tmp_path, content):
    facts = inspect_text(tmp_path, content).data["dataset"]
    assert (facts["action_count"], facts["observation_shape"]) == (1, [1])


def test_thousands_of_columns_of_text_are_read_together(tmp_path):
    lines = ([f"a{n}" for n in range(3000)], ["0,5"] * 3000, ["1,5"] * 3000)
    series = inspect_text(tmp_path, "\n".join(map(";".join, lines))).data["series"]
    assert [facts["last"] for facts in series.values()] == [1.5] * 3000


def test_a_json_column_without_a_name(tmp_path):
    assert "file" in inspect_text(tmp_path, '{"step": [1, 2], "": [3, 4]}').data["series"]


def test_a_run_with_an_absurd_step_and_a_number_for_a_code(tmp_path):
    report = workbench.Report("train", "a", "cpu", not_checked={7: 8}).to_dict()
    rows = [{"step": step, "return": 1} for step in (1, 2**64)]
    files = DAMAGED_RUN | {"report.json": report, "metrics.jsonl": rows}
    (tmp_path / "a").write_text(json.dumps(files))
    parsers.runs(tmp_path / "a")
    assert read_run(tmp_path / "folder").series["return"].count == 1


def test_an_endless_episode_in_a_monitor_file(tmp_path):
    assert inspect_text(tmp_path, "r,l,t\n1,2,3\ninf,inf,4\n").data["series"]["r"]["nonfinite"] == 1


def test_numbers_whose_sums_overflow(tmp_path):
    huge = {"rewards": np.full(124, 1e308), "actions": np.full(124, 1e308)}
    np.savez(tmp_path / "a.npz", **walk() | huge)
    assert workbench.inspect(tmp_path / "a.npz").data["dataset"]["transitions"] == 124


def test_a_signalling_nan_is_drawn(tmp_path):
    np.save(tmp_path / "a.npy", np.array([0x7F800001, 0], "u4").view("f4"))
    parsers.inspect(tmp_path / "a.npy")


def test_arrays_of_shapes_that_nothing_fits(tmp_path):
    with pytest.raises(InputError, match="actions are empty"):
        workbench.load_dataset(walk() | {"actions": np.zeros((124, 0))})
    steps = collect(steps=10, copies=2)
    with pytest.raises(InputError, match="values has shape"):
        workbench.check_rollout(steps, rewards=np.ones((2, 10, 2)), returns=steps["values"])
    draws = {"actions": np.zeros(4), "probs": np.ones(2)}
    for name in ("mask", "log_probs"):
        np.savez(tmp_path / "a.npz", **draws, **{name: np.ones(3)})
        refused(read_recording, tmp_path / "a.npz", rf"{name} is \[3\]")
    torch.save({"actions": torch.zeros(1).expand(2**40)}, tmp_path / "a.pt")
    refused(read_recording, tmp_path / "a.pt", "the limit is")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("episode_0/rewards", np.ones((3, 3)), r"rewards are \[3, 3\]; expected \[3\]"),
        ("episode_1/rewards", np.dtype("f4"), "rewards is not an array"),
        ("episode_1/infos", np.ones(3), "infos is not a group"),
        ("episode_0/observations", np.ones((4, 0)), "observations are empty"),
    ],
)
def test_a_minari_episode_of_another_form(tmp_path, name, value, words):
    (tmp_path / "a").write_bytes(seeds.minari()[0].content)
    with h5py.File(tmp_path / "a", "a") as file:
        del file[name]
        file[name], file[b"z\xff"] = value, 0
    refused(workbench.load_dataset, tmp_path / "a", words)


@pytest.mark.parametrize("part", ["chunk index", "base address"])
def test_a_damaged_minari_file_is_refused(tmp_path, part):
    content = bytearray(seeds.minari()[1].content)
    bound = content.rindex(struct.pack("<3Q", 4, 3, 4))  # Of the last episode's observations.
    content[bound + 16 if part == "chunk index" else 24] += 127
    (tmp_path / "a").write_bytes(content)
    refused(workbench.load_dataset, tmp_path / "a", "Cannot read")
