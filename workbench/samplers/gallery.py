"""The built-in samplers, as functions like a user's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from workbench.core.errors import RowError
from workbench.cuda.backend import Backend
from workbench.cuda.launch import Control, Launch
from workbench.cuda.signature import KERNEL_FOLDER, Array, Draws, Kernel, Scalar
from workbench.samplers.catalogue import BROKEN, CONTINUOUS, OURS
from workbench.samplers.categorical import PURPOSE, Sampler
from workbench.samplers.gaussian import SQUASHES, GaussianSampler
from workbench.samplers.settings import DrawSettings


@functools.cache
def gallery_kernel(name: str) -> Kernel:
    broken = BROKEN.get(name)
    return Kernel(
        KERNEL_FOLDER / "gallery.cu",
        "sample",
        (
            Draws(1),
            Scalar("agents", torch.int64),
            Scalar("width", torch.int32),
            *(Scalar(name, torch.int64) for name in ("size", "row_stride", "column_stride")),
            Array("probs", torch.float32, ("size",)),
            Array("actions", torch.int32, writes=True),
            Array("log_probs", torch.float32, writes=True),
        ),
        edit=(broken.right, broken.wrong) if broken else None,
        faults=True,
        work_per_item=16,
    )


class GallerySampler:
    """One of the gallery's kernels. It reads its input where it lies, through the strides."""

    def __init__(self, name: str, backend: Backend, seed: int) -> None:
        self._kernel, self._backend = gallery_kernel(name), backend
        self._control = Control(backend, seed, PURPOSE)
        self._launch = functools.lru_cache(8)(self._bind)

    def sample(self, probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = probs.flatten(0, 1)
        size = 1 + sum(
            (n - 1) * stride for n, stride in zip(rows.shape, rows.stride(), strict=True)
        )
        actions = probs.new_empty(probs.shape[:2], dtype=torch.int32)
        log_probs = probs.new_empty(probs.shape[:2])
        launch = self._launch(probs.shape, size, rows.stride())
        if fault := launch(rows.as_strided([size], [1]), actions, log_probs):
            raise RowError(f"Row {fault.item} is invalid.")
        return actions, log_probs

    def check(self) -> None:
        if fault := self._control.late_fault(wait=True):
            raise RowError(f"Row {fault.item} is invalid.")

    def state_dict(self) -> dict[str, int]:
        return self._control.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._control.load_state_dict(state)

    def _bind(self, shape: torch.Size, size: int, strides: tuple[int, int]) -> Launch:
        sizes = {"agents": shape[1], "width": shape[2], "size": size}
        sizes |= {"row_stride": strides[0], "column_stride": strides[1]}
        return Launch(self._kernel, self._backend, shape[:2], self._control, **sizes)


def built_in(
    settings: DrawSettings, backend: Backend
) -> tuple[Callable[..., Any], Callable[[], None]]:
    """The sampling function, and one that raises the errors which a GPU reports late."""
    name, seed = settings.sampler, settings.seed
    sampler: Sampler | GaussianSampler | GallerySampler
    if name == OURS:
        sampler = Sampler(seed, backend.name)
    elif name in CONTINUOUS:
        options: dict[str, Any] = {}
        if name in SQUASHES:
            low, high = settings.bounds or (-1.0, 1.0)
            options = {"squash": name, "low": low, "high": high}
        elif name == "ou":
            options = {"theta": settings.theta, "dt": settings.dt}
        sampler = GaussianSampler(seed, backend.name, **options)
    else:
        sampler = GallerySampler(name, backend, seed)
    return sampler.sample, sampler.check
