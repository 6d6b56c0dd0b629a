"""The ranks of a training job under `torchrun`. A process that runs alone is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from workbench.core.errors import InputError

Value = TypeVar("Value")
TIMEOUT = timedelta(minutes=10)


class RankLostError(Exception):
    """Another process of the job has died, or has not answered in time."""


class Ranks:
    """This process's place among the ranks. All must call the same methods in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0

    def share_of(self, count: int) -> int:
        return count // self.size + (self.rank < count % self.size)

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _communicating():
                distributed.all_gather_object(values, value)
        return values

    def average(self, tensors: list[torch.Tensor], samples: int) -> None:
        """Turns means over this rank's `samples` into means over all ranks' samples, in place."""
        if self.size == 1:
            return
        flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_ones(1)])
        flat = flat * samples if samples else torch.zeros_like(flat)
        with _communicating():
            distributed.all_reduce(flat)
        means = (flat[:-1] / flat[-1].clamp(min=1)).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))


_current = Ranks()


def current_ranks() -> Ranks:
    return _current


@contextmanager
def joined_ranks(device: str) -> Iterator[Ranks]:
    """Joins the process group, if torchrun's environment variables describe one."""
    global _current
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield _current
        return
    try:
        distributed.init_process_group(_backend(device), timeout=TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The ranks could not meet: {str(error).splitlines()[0]}") from error
    _current = Ranks(distributed.get_rank(), distributed.get_world_size())
    try:
        yield _current
    finally:
        _current = Ranks()
        distributed.destroy_process_group()


def _backend(device: str) -> str:
    """Chooses the backend and this rank's GPU. Ranks that share a GPU need Gloo, not NCCL."""
    gpus = torch.cuda.device_count() if device != "cpu" else 0
    if not gpus:
        return "gloo"
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > gpus
    return "gloo" if shared else "cpu:gloo,cuda:nccl"


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(str(error).split("] ")[-1].split(". ")[0]) from error
