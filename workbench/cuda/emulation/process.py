"""The workbench's end of an emulated kernel's process. runtime/main.cpp is the other."""

import contextlib
import functools
import json
import re
import struct
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import DeviceError
from workbench.core.findings import Where
from workbench.cuda.emulation.build import ENTRY_FILE, HERE
from workbench.cuda.machine import MAX_SHARED_BYTES, CType, Launches, Outcome, Use
from workbench.cuda.source.compiler import limited, run_tool

_DESCRIBE, _ALLOCATE, _UPLOAD, _DOWNLOAD, _LAUNCH, _MEASURE, _LIST, _JOIN, _LEND = range(9)
_QUESTION = 2**64 - 1


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable in the process."""

    address: int
    size: int
    type: CType
    """That of one element."""
    is_const: bool


class Lender(Protocol):
    """The arrays of host code that one launch may reach. See runtime/loans.h for the terms."""

    def offer(self) -> list[int]:
        """Returns how many are lent at first, and then each one's number and terms."""

    def extend(self, address: int, size: int) -> list[int]:
        """Copies more of the array that a thread has reached, and returns its new terms."""


class Emulator:
    """The `Machine` that runs the user's kernel on the CPU, in a process of its own.

    A new one has fresh `__device__` variables. After a fault it can launch no more.
    `shared_limit` is the most shared memory that a block can opt in to. `files` are inherited.
    """

    def __init__(self, program: Path, shared_limit: int, files: Sequence[int] = ()) -> None:
        self._program, self._shared_limit = program, shared_limit
        self._sizes: dict[int, int] = {}
        self._process = subprocess.Popen(
            limited([program]), stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=files
        )
        self._finalizer = weakref.finalize(self, _end, self._process)

    def signature(self, entry: int) -> list[CType]:
        return CType.listed_in(np.frombuffer(self._require(_DESCRIBE, entry), np.int32).tolist())

    def allocate(self, name: str, use: Use, size: int, element: int) -> int:
        label = struct.pack("64s", name.encode()[:63])
        reply = self._require(_ALLOCATE, get_args(Use).index(use), size, element, data=label)
        self._sizes[address := int.from_bytes(reply, "little")] = size
        return address

    def upload(self, address: int, values: NDArray[Any]) -> None:
        self._require(_UPLOAD, address, values.nbytes, data=values.tobytes())

    def download(self, address: int) -> bytes:
        return self._require(_DOWNLOAD, address, self._sizes[address])

    def launch(self, launches: Launches) -> Outcome:
        return self._launch(launches)

    def locate(self, calls: Sequence[int]) -> Where:
        return _locate(self._program, tuple(calls))

    def close(self) -> None:
        self._finalizer()

    def _launch(self, launches: Launches, *before: int) -> Outcome:
        geometry = launches.geometry
        events, data = self._ask(
            *before,
            *(_LAUNCH, launches.entry, *geometry.grid, *geometry.block),
            *(geometry.shared_bytes is not None, geometry.shared_bytes or 0, self._shared_limit),
            *(geometry.working_threads, round(1000 * launches.timeout), launches.careful),
            *launches.words.shape,
            data=launches.words.tobytes(),
        )
        if any(event["fatal"] for event in events.values()):
            return Outcome(None, events)
        outputs = np.frombuffer(data, np.uint8)[:-8].reshape(len(launches.words), -1)
        return Outcome(outputs, events, int.from_bytes(data[-8:], "little"))

    def _require(self, *words: int, data: bytes = b"") -> bytes:
        events, reply = self._ask(*words, data=data)
        if any(event["fatal"] for event in events.values()):
            raise DeviceError(
                f"The emulated kernel's process failed to start ({', '.join(events)}). Its arrays "
                "may be too large; or, if the cache's disk forbids running programs, set "
                "WORKBENCH_CACHE to a folder on another."
            )
        return reply

    def _ask(self, *words: int, data: bytes) -> tuple[dict[str, dict[str, Any]], bytes]:
        try:
            self._send(words, data)
            text, size = self._await_reply()
            events = [json.loads(line) for line in self._read(text).splitlines()]
            return {event["kind"]: event for event in events}, self._read(size)
        except (struct.error, ValueError):
            self.close()
            name = f"exit status {self._process.returncode}"
            return {"signal": {"kind": "signal", "fatal": True, "name": name}}, b""
        except BaseException:  # Its reply would be taken for that of the next request.
            self.close()
            raise

    def _await_reply(self) -> tuple[int, int]:
        """Returns the lengths of the events and of the data that follow."""
        return struct.unpack("2Q", self._read(16))

    def _send(self, words: Sequence[int], data: bytes = b"") -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(struct.pack(f"{len(words)}Q", *words) + data)
            self._process.stdin.flush()

    def _read(self, size: int) -> bytes:
        assert self._process.stdout
        return self._process.stdout.read(size)


class HostedEmulator(Emulator):
    """An emulator whose arrays belong to host code, and lie in the file `card` with the heap."""

    def __init__(self, program: Path, card: int) -> None:
        super().__init__(program, MAX_SHARED_BYTES, [card])
        self._lender: Lender | None = None
        self._require(_JOIN, card)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def parameter_sizes(self, entry: int) -> list[int]:
        return list(memoryview(self._require(_MEASURE, entry)).cast("i"))

    def variables(self, count: int) -> list[Variable]:
        """Describes the program's variables, which can then be uploaded and downloaded."""
        found = [
            Variable(address, size, CType(chr(kind), number_bytes, -1), bool(is_const))
            for address, size, kind, number_bytes, is_const in struct.iter_unpack(
                "5Q", self._require(_LIST, count)
            )
        ]
        self._sizes |= {variable.address: variable.size for variable in found}
        return found

    def launch_with(self, lender: Lender, heap_limit: int, launches: Launches) -> Outcome:
        self._lender = lender
        try:
            return self._launch(launches, _LEND, heap_limit, *lender.offer())
        finally:
            self._lender = None

    def _await_reply(self) -> tuple[int, int]:
        while (lengths := super()._await_reply())[0] == _QUESTION:
            assert self._lender
            self._send(self._lender.extend(*struct.unpack("2Q", self._read(16))))
        return lengths


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:
        pass


@functools.lru_cache(256)
def _locate(program: Path, calls: tuple[int, ...]) -> Where:
    if not calls:
        return Where()
    # A return address lies just after its call, perhaps on the next line.
    command = [
        "addr2line",
        "--inlines",
        "-e",
        str(program),
        *(hex(call - 1) for call in calls if call),
    ]
    for file, line in re.findall(r"(?m)^(.*):([1-9]\d*)", run_tool(command, HERE).stdout):
        file = re.sub(r"^.*/workbench-build-[^/]*/", "", file)
        ours = file.startswith((str(HERE), "/usr/include/", "??")) or bool(
            re.search(r"/include/curand\w*\.h$", file)
        )
        if not ours and file.isprintable() and ENTRY_FILE not in file:
            return Where(file, int(line))
    return Where()
