"""Every kernel compiles for real GPUs. This needs NVRTC, and no driver."""

import re

import pytest
import torch

import workbench
from tests.driver_double import architecture_of
from tests.envs.episodes import KERNEL_ENVS
from workbench.auditing.counting import TALLY
from workbench.cuda.devices import RANDOM_WORDS
from workbench.cuda.nvrtc import compile_cubin
from workbench.cuda.signature import KERNEL_FOLDER
from workbench.envs import cartpole, catch, wall
from workbench.envs.kernel.guards import take_kernel
from workbench.envs.registry import ENVIRONMENTS
from workbench.learn.returns import ADVANTAGES, EPISODE_RETURNS
from workbench.samplers.catalogue import BROKEN, PLAIN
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


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.source.stem)
def test_compiles_without_warnings_or_spills(kernel, architecture):
    pytest.importorskip("cuda.bindings")
    cubin, log = compile_cubin(kernel, architecture, "--ptxas-options=-v")
    assert architecture_of(cubin) == architecture
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@pytest.mark.parametrize("name", KERNEL_ENVS)
def test_each_launch_of_an_environments_step_compiles_without_warnings_or_spills(name):
    for kernel, _ in workbench.make_env(name, device="cpu")._program.kernels(True, spread=True):
        test_compiles_without_warnings_or_spills(kernel, "sm_90")
