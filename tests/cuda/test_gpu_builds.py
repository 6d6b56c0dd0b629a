"""Every kernel compiles for real GPUs. This needs NVRTC, and no driver."""

import contextlib
import re

import pytest
import torch

import workbench
from tests.auditing.kernels.support import sampler_for
from tests.auditing.kernels.zoo import SOURCES
from tests.driver_double import architecture_of
from tests.envs.episodes import KERNEL_ENVS
from workbench.auditing.counting import TALLY
from workbench.auditing.subjects.kernel.arguments import LaunchShape
from workbench.cuda import nvidia_files
from workbench.cuda.devices import RANDOM_WORDS
from workbench.cuda.nvrtc import compile_cubin, find_nvrtc
from workbench.cuda.plain_gpu import build_module
from workbench.cuda.signature import KERNEL_FOLDER
from workbench.envs import cartpole, catch, wall
from workbench.envs.kernel.guards import take_kernel
from workbench.envs.registry import ENVIRONMENTS
from workbench.learn.returns import ADVANTAGES, EPISODE_RETURNS
from workbench.samplers.catalogue import BROKEN, PLAIN, example_source
from workbench.samplers.categorical import categorical_kernel
from workbench.samplers.gallery import gallery_kernel
from workbench.samplers.gaussian import SQUASHES, gaussian_kernel

KERNELS = [
    take_kernel(torch.int32, 1, (1,)),
    take_kernel(torch.int64, 12, (12,)),
    RANDOM_WORDS,
    TALLY,
    ADVANTAGES,
    EPISODE_RETURNS,
    cartpole.RESET,
    cartpole.step_kernel(torch.int32),
    cartpole.step_kernel(torch.int64),
    wall.RESET,
    wall.STEP,
    catch.RESET,
    catch.step_kernel(torch.int32),
    catch.step_kernel(torch.int64),
    *(gallery_kernel(name) for name in (PLAIN, *BROKEN)),
    *(gaussian_kernel(squash, drifts) for squash in SQUASHES for drifts in (False, True)),
    categorical_kernel(1),
    categorical_kernel(64),
    *(
        categorical_kernel(width, **variant)
        for width in (5, 1000)
        for variant in (
            {},
            {"logits": True, "masked": True},
            {"tempered": True},
            {"argmax": True},
            {"dtype": torch.float64, "tempered": True, "masked": True},
            {"dtype": torch.float64, "logits": True},
        )
    ),
]


def test_the_list_misses_no_source_file():
    assert {kernel.source for kernel in KERNELS} == set(KERNEL_FOLDER.rglob("*.cu")) - {
        ENVIRONMENTS[name].source for name in KERNEL_ENVS
    }


def architectures():
    """The oldest and the newest cards of this CUDA. `make test-cuda-12` runs the other list."""
    with contextlib.suppress(workbench.DeviceError):
        if find_nvrtc().major == 12:
            return ["sm_60", "sm_70", "sm_90"]
    return ["sm_75", "sm_90", "sm_120"]


@pytest.mark.parametrize("architecture", architectures())
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.source.stem)
def test_compiles_without_warnings_or_spills(kernel, architecture):
    pytest.importorskip("cuda.bindings")
    cubin, log = compile_cubin(kernel, architecture, "--ptxas-options=-v")
    assert architecture_of(cubin) == architecture
    assert "warning" not in log.replace("warning: Architectures prior to", "")  # of CUDA 12.8
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_the_longest_row_that_a_thread_holds_spills_nothing():
    kernel = categorical_kernel(63, torch.float64, logits=True, masked=True)
    test_compiles_without_warnings_or_spills(kernel, "sm_90")


@pytest.mark.parametrize("name", KERNEL_ENVS)
def test_each_launch_of_an_environments_step_compiles_without_warnings_or_spills(name):
    for kernel, _ in workbench.make_env(name, device="cpu")._program.kernels(True, spread=True):
        for architecture in architectures()[:-1]:
            test_compiles_without_warnings_or_spills(kernel, architecture)


def build_users(source, architecture):
    pytest.importorskip("cuda.bindings")
    number = int(architecture.removeprefix("sm_"))
    program = sampler_for(source=source).file.program(LaunchShape(2, 5, 3), number)
    return architecture_of(build_module(program, architecture)[0].read_bytes())


@pytest.mark.parametrize("architecture", architectures()[:-1])
def test_a_users_kernel_with_curand_compiles_without_a_toolkit(monkeypatch, architecture):
    monkeypatch.setattr(nvidia_files, "_toolkits", list)
    assert "curand_init" in example_source()
    assert build_users(example_source(), architecture) == architecture


@pytest.mark.parametrize("real", ["__half", "__nv_bfloat16"])
def test_a_kernel_of_16_bit_floats_compiles_without_a_toolkit(monkeypatch, real):
    monkeypatch.setattr(nvidia_files, "_toolkits", list)
    source = f"#define REAL {real}\n" + (SOURCES / "narrow.cu").read_text()
    assert build_users(source, "sm_80") == "sm_80"


def test_a_kernel_that_includes_cccl_gets_it_or_is_told_its_package(monkeypatch):
    source = "#include <cuda/std/type_traits>\n" + example_source()
    source += "static_assert(cuda::std::is_integral<int>::value);"
    assert build_users(source, "sm_90") == "sm_90"
    monkeypatch.setattr(nvidia_files, "include_folders", lambda _: [])
    with pytest.raises(workbench.DeviceError, match="pip install nvidia-cuda-cccl"):
        build_users(source.replace("curand", "own"), "sm_90")
