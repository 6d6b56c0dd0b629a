"""Seeds in device memory. One that the user did not choose is taken anew in each worker process."""

import ctypes
import multiprocessing
import operator
import os
import random
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, InputTypeError

_WORD = 2**64
_seeds: "weakref.WeakSet[Seed]" = weakref.WeakSet()
_process = secrets.token_hex(8)
"""Tells this process from every other, also on other machines, as its id would not."""


def require_seed(seed: Any) -> int:
    try:
        number = operator.index(seed)
    except TypeError:
        raise InputTypeError(f"seed must be a whole number, not {seed!r}.") from None
    if not 0 <= number < _WORD:
        raise InputError(f"seed must be from 0 to 2**64 - 1, not {number}.")
    return number


def system_seed() -> int:
    return secrets.randbits(63)


def seed_global_generators(seed: int) -> None:
    """Seeds the generators of Python, NumPy and torch, which a user's code may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators inside, and puts them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        seed_global_generators(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def this_process() -> str:
    return _process


def sent_to_worker(sender: str) -> bool:
    """Whether a pickle from the process `sender` is being loaded by a multiprocessing worker.

    Many workers get the same pickle. A main process that loads one is resuming, and must carry on.
    """
    # A spawned worker reads its arguments before it learns of its parent.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return sender != _process and (starting or multiprocessing.parent_process() is not None)


class Seed:
    """The seed that kernels read from the first element of `words`, an int64 tensor."""

    def __init__(self, words: torch.Tensor, seed: int | None) -> None:
        self._words = words
        self.use(seed)
        _seeds.add(self)

    def use(self, seed: int | None) -> None:
        """Sets the seed. Without one, it is taken from the system."""
        number = system_seed() if seed is None else require_seed(seed)
        self._words[0] = (number + _WORD // 2) % _WORD - _WORD // 2
        self.unseeded = seed is None
        """Whether the system chose it, so that a worker process takes another."""

    def __getstate__(self) -> dict[str, Any]:
        return {"words": self._words, "unseeded": self.unseeded, "process": _process}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._words, self.unseeded = state["words"], state["unseeded"]
        if self.unseeded and sent_to_worker(state["process"]):
            self.use(None)
        _seeds.add(self)

    def renew_after_fork(self) -> None:
        """Writes without torch, whose locks another thread of the parent may have held.

        A forked process cannot use its parent's GPU at all, so a seed there is left alone.
        """
        if self.unseeded and self._words.is_cpu:
            ctypes.c_int64.from_address(self._words.data_ptr()).value = system_seed()


def _after_fork() -> None:
    global _process
    _process = secrets.token_hex(8)
    for seed in _seeds:
        seed.renew_after_fork()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
