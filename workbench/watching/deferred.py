"""Puts off reading a GPU's tensors until the next update, which then waits once for them all."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from workbench.watching.arrays import as_numpy, on_gpu

MOST_WAITING = 4096
"""With so many reads waiting and still no update, they are done at once."""


class Deferred:
    """Reads that are waiting. A value on the CPU waits for nothing, so it is read at once."""

    def __init__(self, guard: Callable[[str], AbstractContextManager[object]]) -> None:
        self._guard = guard("reading the GPU's results")
        self._reads: list[tuple[Any, Callable[[Any], object]]] = []
        self._preparations: dict[Callable[[], object], None] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._reads or self._preparations)

    def read(self, value: Any, then: Callable[[Any], object]) -> None:
        """Calls `then` with the value as a NumPy array. Nothing may write into it meanwhile."""
        if not on_gpu(value):
            then(as_numpy(value))
            return
        with self._lock:
            self._reads.append((value.detach(), then))
        if len(self._reads) >= MOST_WAITING:
            self.flush()

    def prepare(self, preparation: Callable[[], object]) -> None:
        """Has it called once before the next wait, to turn what it has gathered into few reads."""
        with self._lock:
            self._preparations[preparation] = None

    def flush(self) -> None:
        """Does all the reads, with one wait for each device. Call it unobserved."""
        with self._lock:
            preparations, self._preparations = self._preparations, {}
            later, self._reads = self._reads, []  # An environment's NaN is the cause of a loss's.
        for preparation in preparations:
            with self._guard:
                preparation()
        with self._lock:
            reads, self._reads = self._reads + later, []
        arrays = _to_host([tensor for tensor, _ in reads])
        for (_, then), array in zip(reads, arrays, strict=True):
            with self._guard:
                then(array)


def _to_host(tensors: list[Any]) -> list[Any]:
    arrays: list[Any] = [None] * len(tensors)
    for device in {tensor.device for tensor in tensors}:
        places = [i for i, tensor in enumerate(tensors) if tensor.device == device]
        parts = [tensors[i].reshape(-1) for i in places]
        # Joining promotes them to one type. An empty float32 keeps that from being float16.
        flat = as_numpy(sys.modules["torch"].cat([*parts, parts[0][:0].float()]))
        start = 0
        for i, part in zip(places, parts, strict=True):
            arrays[i] = flat[start : (start := start + len(part))].reshape(tensors[i].shape)
    return arrays
