"""Samplers by name: ours, and the deliberately broken kernels."""

from collections.abc import Callable

import torch

from workbench.cuda.launch import Control, Launch
from workbench.cuda.signature import KERNEL_FOLDER, Array, Draws, Kernel, Rows, Scalar
from workbench.cuda.target import Target
from workbench.samplers.categorical import PURPOSE, Sampler
from workbench.settings.gallery import OURS

Draw = Callable[[torch.Tensor], object]
"""Writes one round of actions into an int32 tensor [envs, agents]."""


def gallery_kernel(name: str) -> Kernel:
    return Kernel(
        KERNEL_FOLDER / "gallery" / f"{name}.cu",
        "sample",
        (
            Draws(1),
            Scalar("agents", torch.int64),
            Scalar("width", torch.int32),
            Rows("probs", torch.float32, "width"),
            Array("actions", torch.int32, writes=True),
        ),
        work_per_item=16,
    )


def bind_sampler(name: str, target: Target, seed: int, probs: torch.Tensor) -> Draw:
    """`probs` is float32 [envs, agents, K], on the target."""
    if name == OURS:
        sampler = Sampler(seed, target.name)
        return lambda out: sampler.sample(probs, out=out)
    envs, agents, width = probs.shape
    control = Control(target, seed, PURPOSE)
    kernel = gallery_kernel(name)
    return Launch(kernel, target, [envs, agents], control, agents=agents, width=width, probs=probs)
