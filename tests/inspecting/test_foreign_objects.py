"""Checkpoints and archives that hold other things than tensors. No pickled code is ever run."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import pathlib
import pickle
import random

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributed

import workbench
from tests.inspecting.helpers import codes
from tests.inspecting.rollouts import GAMMA, LAMBDA, collect, gae
from workbench.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@dataclasses.dataclass(slots=True)
class Normaliser:
    mean: np.ndarray
    count: int = 1


class Phase(enum.Enum):
    TRAIN = 1


def in_a_circle():
    parent = argparse.Namespace()
    parent.children = [argparse.Namespace(parent=parent)]
    return parent


FOREIGN = {
    "namespace": argparse.Namespace(lr=0.1, best=-np.inf, target_kl=np.nan, name="run"),
    "path": pathlib.Path("runs/a"),
    "date": datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc),
    "enum": Phase.TRAIN,
    "function": functools.partial(max, 1),
    "class": torch.nn.Tanh,
    "set": {1, 2},
    "range": range(3),
    "device": torch.device("cpu"),
    "dtype": torch.float16,
    "texts": np.array(["a", "b"]),
    "records": np.rec.array([(1, 2.0)]),
    "table": pd.DataFrame({"phase": ["a", "b"], "eval": [np.nan, 1.0]}),
    "generator": np.random.default_rng(0),
    "random": random.Random(0),
    "space": gymnasium.spaces.Box(-np.inf, np.inf, (2, 3), seed=0),
    "circle": in_a_circle(),
}


def saved(path, content, old=False):
    torch.save(content, path, _use_new_zipfile_serialization=not old)
    return workbench.inspect(path)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_object_is_listed_and_the_tensors_are_checked(tmp_path, kind, old):
    content = {"w": torch.tensor([1.0, 2.5]), "extra": FOREIGN[kind]}
    report = saved(tmp_path / "a.pt", content, old)
    assert (report.verdict, codes(report)) == ("pass", [])
    assert "extra" in report.not_checked["file.skipped"]
    content["w"][1] = torch.nan
    for report in (saved(tmp_path / "a.pt", content, old), workbench.inspect(tmp_path)):
        assert codes(report) == ["value.nan"]
        assert "extra" in report.not_checked["file.skipped"]


def module_with(value):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2))
    network[0].bias.data[1] = value
    return network


HOLDERS = {
    "deque": lambda value: collections.deque([1.0, value], 5),
    "module": module_with,
    "slots": lambda value: Normaliser(np.array([1, value])),
    "ragged": lambda value: np.array([np.ones(3), np.array([2, value])], dtype=object),
    "many ragged": lambda value: np.array([*map(np.ones, range(200)), [value]], dtype=object),
    "infos": lambda value: np.array([{"cost": 0.5}, {"cost": value}]),
    "one dictionary": lambda value: np.array({"obs": np.array([1, value])}),
    "sparse": lambda value: torch.tensor([0, value]).to_sparse(),
}


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize(("value", "found"), [(0.25, []), (np.nan, ["value.nan"])])
def test_numbers_inside_objects_are_checked(tmp_path, kind, value, found):
    held = HOLDERS[kind](value)
    reports = [saved(tmp_path / "a.pt", {"ok": torch.ones(3), "held": held})]
    if isinstance(held, np.ndarray):
        np.savez(tmp_path / "b.npz", ok=np.ones(3), held=held)
        np.save(tmp_path / "c.npy", held)
        reports += [workbench.inspect(tmp_path / name) for name in ("b.npz", "c.npy")]
    for report in reports:
        assert (report.verdict, codes(report)) == ("fail" if found else "pass", found)


@pytest.mark.parametrize(("value", "found"), [(0.25, []), (np.nan, ["value.nan"])])
def test_a_dtensor_is_judged_by_its_shard(tmp_path, monkeypatch, value, found):
    from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        weight = distribute_tensor(torch.tensor([1, value]), DeviceMesh("cpu", [0]), [Shard(0)])
        report = saved(tmp_path / "a.pt", {"w": weight, "p": torch.nn.Parameter(weight[:1])})
    finally:
        distributed.destroy_process_group()
    assert report.data["arrays"]["w/_local_tensor"]["shape"] == [2]
    assert codes(report) == found


def test_a_namespace_gives_a_rollout_its_discount(tmp_path):
    steps = collect()
    arrays = steps | {"advantages": gae(steps)}
    for gamma, found in ((GAMMA, []), (0.5, ["rollout.returns"])):
        args = argparse.Namespace(gamma=gamma, gae_lambda=LAMBDA)
        assert codes(saved(tmp_path / "a.pt", arrays | {"args": args})) == found


def test_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"agent": Trap()}, tmp_path / "a")
    np.save(tmp_path / "b.npy", np.array([Trap()]))
    np.savez(tmp_path / "c.npz", infos=np.array([Trap()]))
    for name in ("a", "b.npy", "c.npz"):
        report = workbench.inspect(tmp_path / name)
        assert report.verdict == "inconclusive"
        assert "mkdir" in report.not_checked["file.skipped"]
    (tmp_path / "d").write_bytes(pickle.dumps({"agent": Trap()}))
    with pytest.raises(InputError, match=r"could run code.*np\.savez"):
        workbench.inspect(tmp_path / "d")
    assert not (tmp_path / "ran").exists()
