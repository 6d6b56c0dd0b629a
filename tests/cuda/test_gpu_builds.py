"""Every kernel compiles for real GPUs. This needs NVRTC, and no driver."""

import contextlib
import re

import pytest
import torch

import workbench
from tests.auditing.kernels.support import sampler_for
from tests.driver_double import architecture_of
from tests.envs.episodes import KERNEL_ENVS
from workbench.auditing.counting import TALLY
from workbench.auditing.subjects.kernel.arguments import LaunchShape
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
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_the_longest_row_that_a_thread_holds_spills_nothing():
    kernel = categorical_kernel(63, torch.float64, logits=True, masked=True)
    test_compiles_without_warnings_or_spills(kernel, "sm_90")


@pytest.mark.parametrize("name", KERNEL_ENVS)
def test_each_launch_of_an_environments_step_compiles_without_warnings_or_spills(name):
    for kernel, _ in workbench.make_env(name, device="cpu")._program.kernels(True, spread=True):
        for architecture in architectures()[:-1]:
            test_compiles_without_warnings_or_spills(kernel, architecture)


@pytest.mark.parametrize("architecture", architectures()[:-1])
def test_a_users_kernel_with_curand_compiles(architecture):
    pytest.importorskip("cuda.bindings")
    file = sampler_for(source=example_source()).file
    program = file.program(LaunchShape(2, 5, 3), int(architecture.removeprefix("sm_")))
    assert program.uses_curand
    assert architecture_of(build_module(program, architecture)[0].read_bytes()) == architecture
