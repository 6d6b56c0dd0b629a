"""CUDA 12 and 13: each torch gets its own NVRTC and headers, and each card what it can run."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from workbench.core.errors import DeviceError
from workbench.cuda import nvidia_files, nvrtc
from workbench.cuda.devices import RANDOM_WORDS

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def wheels_of_both(tmp_path, monkeypatch):
    for file in ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    for folder in ("cu13", "curand"):
        (tmp_path / folder / "include").mkdir(parents=True)
    monkeypatch.setattr(nvidia_files, "_wheels", lambda: sorted(tmp_path.iterdir()))
    return tmp_path


@pytest.mark.parametrize(
    ("major", "library", "headers"), [(12, "cuda_nvrtc", "curand"), (13, "cu13", "cu13")]
)
def test_torchs_own_cuda_comes_first(wheels_of_both, major, library, headers):
    candidates = list(nvidia_files.nvrtc_candidates(wheels_of_both / "torch", major, 13))
    assert candidates[0] == wheels_of_both / library / "lib" / f"libnvrtc.so.{major}"
    assert nvidia_files.include_folders(major)[0] == wheels_of_both / headers / "include"


@pytest.mark.parametrize(
    ("torchs", "drivers", "offered"), [(12, 12, {12}), (11, 13, {12, 13}), (0, 12, {12})]
)
def test_no_nvrtc_is_offered_that_the_driver_refuses(wheels_of_both, torchs, drivers, offered):
    candidates = nvidia_files.nvrtc_candidates(wheels_of_both / "torch", torchs, drivers)
    assert {int(path.suffix[1:]) for path in candidates} == offered


@pytest.mark.parametrize(
    ("cuda", "message"), [("11.8", "nvrtc-cu12`"), ("12.8", "nvrtc-cu12`"), ("13.0", "nvrtc`")]
)
def test_a_missing_nvrtc_is_named_for_torchs_cuda(monkeypatch, cuda, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(nvrtc, "nvrtc_candidates", lambda *_: [Path("libnvrtc-absent.so")])
    with pytest.raises(DeviceError, match=message):
        nvrtc.find_nvrtc.__wrapped__()


def test_a_card_gets_code_that_it_runs_or_a_reason():
    pytest.importorskip("cuda.bindings")
    assert nvrtc.architecture_for("It", (8, 6)) == "sm_86"
    assert nvrtc.architecture_for("It", (9, 5)) == "sm_90"
    with pytest.raises(DeviceError, match=r"It has compute capability 99\.0, which is too new"):
        nvrtc.architecture_for("It", (99, 0))
    if nvrtc.find_nvrtc().major == 12:
        assert nvrtc.architecture_for("It", (6, 0)) == "sm_60"
    else:
        with pytest.raises(DeviceError, match=r"too old for CUDA 13.* torch for CUDA 12"):
            nvrtc.architecture_for("It", (7, 0))


def test_the_cache_keeps_toolchains_and_cards_apart(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    built = {nvrtc.build_cubin(RANDOM_WORDS, name) for name in ("sm_75", "sm_80", "sm_75")}
    other = nvrtc.find_nvrtc()._replace(minor=99)
    monkeypatch.setattr(nvrtc, "find_nvrtc", lambda: other)
    assert len({*built, nvrtc.build_cubin(RANDOM_WORDS, "sm_75")}) == 3


@pytest.mark.parametrize(
    ("listed", "needs_12"),
    [
        ("580.65.06, 9.0", False),
        ("550.54.15, 8.6", True),
        ("580.65.06, 7.0", True),
        ("570.86.10, 12.0", False),
        ("NVIDIA-SMI has failed", False),
    ],
)
def test_make_serve_compiles_nothing_and_installs_for_the_cards_cuda(tmp_path, listed, needs_12):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    planned = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "serve"],
        cwd=PROJECT,
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        text=True,
    )
    assert "pycuda" not in planned
    assert [word in planned for word in ("+cu126", "cccl-cu12")] == [needs_12] * 2
    assert [word in planned for word in ("curand", "--constraint constraints")] == [
        not needs_12
    ] * 2
