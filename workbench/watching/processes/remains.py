"""What a process keeps in a mapped file, where it outlasts an exit from C or a kill.

Writing there costs no more than writing to memory, so it can be done at every step.
"""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

from workbench.watching.context import Clock

ROOM_FOR_POINTS = 1 << 17


class _Head(ctypes.Structure):
    _fields_ = (("clock", Clock), ("is_behind", ctypes.c_bool), ("used", ctypes.c_int64))


_START = ctypes.sizeof(_Head)


class Remains:
    """A process's clock, and the points of its curves that it has not written yet."""

    def __init__(self, memory: bytearray | mmap.mmap | None = None) -> None:
        self._memory = bytearray(_START) if memory is None else memory
        self.head = _Head.from_buffer(self._memory)
        """Its `is_behind` says that the process's latest account did not reach the disk."""
        self.clock = Clock.from_buffer(self._memory)

    @classmethod
    def create(cls, path: Path) -> "Remains":
        with path.open("w+b") as file:
            file.write(bytes(_START + ROOM_FOR_POINTS))  # On a full disk, a hole would be a SIGBUS.
            file.flush()
            with suppress(OSError):  # Some network file systems cannot.
                return cls(mmap.mmap(file.fileno(), 0))
        return cls()

    @classmethod
    def read(cls, path: Path) -> "Remains":
        try:
            return cls(bytearray(path.read_bytes()))
        except (OSError, ValueError):
            lost = cls()
            lost.head.is_behind = True
            return lost

    def keep_point(self, step: int, name: str, value: float) -> None:
        entry = f"{step} {value} {name}\0".encode(errors="replace")
        start = _START + self.head.used
        if start + len(entry) <= len(self._memory):
            self._memory[start : start + len(entry)] = entry
            self.head.used = start + len(entry) - _START

    def forget_points(self) -> None:
        self.head.used = 0

    def points(self) -> list[dict[str, float]]:
        records: list[dict[str, float]] = []
        for entry in bytes(self._memory[_START : _START + self.head.used]).split(b"\0")[:-1]:
            with suppress(ValueError):  # Two threads may have written at once.
                step, value, name = entry.decode().split(" ", 2)
                records.append({name: float(value), "step": int(step)})
        return records
