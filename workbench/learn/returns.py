"""Computes a rollout's advantages and its episodes' returns, each in one kernel launch."""

import torch

from workbench.cuda.backend import Backend
from workbench.cuda.launch import Launch
from workbench.cuda.signature import ITEMS, KERNEL_FOLDER, Array, Kernel, Scalar

_SIZES = (Scalar("steps", torch.int64), Scalar("num_envs", torch.int64))
_ROLLOUT = ("steps", ITEMS)
_OUT = Array("out", torch.float32, _ROLLOUT, writes=True)

ADVANTAGES = Kernel(
    KERNEL_FOLDER / "rollout.cu",
    "advantages",
    (
        *_SIZES,
        *(Array(name, torch.float32, _ROLLOUT) for name in ("rewards", "values", "next_values")),
        *(Array(name, torch.bool, _ROLLOUT) for name in ("terminated", "truncated")),
        Scalar("gamma", torch.float32),
        Scalar("gae_lambda", torch.float32),
        _OUT,
    ),
    work_per_item=64,
)
EPISODE_RETURNS = Kernel(
    KERNEL_FOLDER / "rollout.cu",
    "episode_returns",
    (
        *_SIZES,
        Array("rewards", torch.float32, _ROLLOUT),
        Array("ended", torch.bool, _ROLLOUT),
        Array("running", torch.float32, writes=True),
        _OUT,
    ),
    work_per_item=32,
)


def advantages(
    backend: Backend,
    rewards: torch.Tensor,
    values: torch.Tensor,
    next_values: torch.Tensor,
    terminated: torch.Tensor,
    truncated: torch.Tensor,
    gamma: float,
    gae_lambda: float,
) -> torch.Tensor:
    """Generalised advantage estimation, over tensors [steps, envs]."""
    out = torch.empty_like(rewards)
    _launch(ADVANTAGES, backend, rewards)(
        rewards, values, next_values, terminated, truncated, gamma, gae_lambda, out
    )
    return out


def finished_returns(
    backend: Backend, rewards: torch.Tensor, ended: torch.Tensor, running: torch.Tensor
) -> torch.Tensor:
    """Returns of the episodes that ended, oldest first. Updates `running` in place."""
    out = torch.empty_like(rewards)
    _launch(EPISODE_RETURNS, backend, rewards)(rewards, ended, running, out)
    return out[ended]


def _launch(kernel: Kernel, backend: Backend, rewards: torch.Tensor) -> Launch:
    steps, num_envs = rewards.shape
    return Launch(kernel, backend, [num_envs], steps=steps, num_envs=num_envs)
