"""Every kernel compiles for real GPUs. This needs NVRTC, and no driver."""

import re

import pytest
import torch

from tests.driver_double import architecture_of
from workbench.auditing.counting import TALLY
from workbench.cuda.devices import RANDOM_WORDS
from workbench.cuda.nvrtc import compile_cubin
from workbench.cuda.signature import KERNEL_FOLDER
from workbench.envs import cartpole, catch
from workbench.learn.returns import ADVANTAGES, EPISODE_RETURNS
from workbench.samplers.categorical import categorical_kernel
from workbench.samplers.gallery import gallery_kernel
from workbench.samplers.gaussian import SQUASHES, gaussian_kernel
from workbench.settings.gallery import BROKEN, PLAIN

KERNELS = [
    RANDOM_WORDS,
    TALLY,
    ADVANTAGES,
    EPISODE_RETURNS,
    cartpole.RESET,
    cartpole.step_kernel(torch.int32),
    cartpole.step_kernel(torch.int64),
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
    assert {kernel.source for kernel in KERNELS} == set(KERNEL_FOLDER.rglob("*.cu"))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.source.stem)
def test_compiles_without_warnings_or_spills(kernel, architecture):
    pytest.importorskip("cuda.bindings")
    cubin, log = compile_cubin(kernel, architecture, "--ptxas-options=-v")
    assert architecture_of(cubin) == architecture
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
