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
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import DeviceError
from workbench.core.findings import Where
from workbench.cuda.emulation.build import ENTRY_FILE, HERE
from workbench.cuda.machine import CType, Launches, Outcome, Use
from workbench.cuda.source.compiler import limited, run_tool

_DESCRIBE, _ALLOCATE, _UPLOAD, _DOWNLOAD, _LAUNCH = range(5)


class Emulator:
    """The `Machine` that runs the user's kernel on the CPU, in a process of its own.

    A new one has fresh `__device__` variables. After a fault it can only locate lines.
    `shared_limit` is the most shared memory that a block can opt in to.
    """

    def __init__(self, program: Path, shared_limit: int) -> None:
        self._program, self._shared_limit = program, shared_limit
        self._process = subprocess.Popen(
            limited([program]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._finalizer = weakref.finalize(self, _end, self._process)

    def signature(self, entry: int) -> list[CType]:
        return CType.listed_in(np.frombuffer(self._require(_DESCRIBE, entry), np.int32).tolist())

    def allocate(self, name: str, use: Use, size: int, element: int) -> int:
        label = struct.pack("64s", name.encode()[:63])
        reply = self._require(_ALLOCATE, get_args(Use).index(use), size, element, data=label)
        return int.from_bytes(reply, "little")

    def upload(self, address: int, values: NDArray[Any]) -> None:
        self._require(_UPLOAD, address, data=values.tobytes())

    def download(self, address: int) -> bytes:
        return self._require(_DOWNLOAD, address)

    def launch(self, launches: Launches) -> Outcome:
        geometry = launches.geometry
        events, data = self._ask(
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

    def locate(self, calls: Sequence[int]) -> Where:
        return _locate(self._program, tuple(calls))

    def close(self) -> None:
        self._finalizer()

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
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            requests.write(struct.pack(f"{len(words)}Q", *words) + data)
            requests.flush()
        try:
            text, size = struct.unpack("2Q", replies.read(16))
            events = [json.loads(line) for line in replies.read(text).splitlines()]
        except (struct.error, ValueError):
            self.close()
            name = f"exit status {self._process.returncode}"
            return {"signal": {"kind": "signal", "fatal": True, "name": name}}, b""
        return {event["kind"]: event for event in events}, replies.read(size)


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
