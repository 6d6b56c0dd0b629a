"""How fast kernels in Python are emulated: `python -m benchmarks.python_kernels`.

Each rate is of whole calls of the host code on 64 × 64 rows of four actions, in CPU time.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from workbench.auditing.subjects.hosted.host import Host
from workbench.samplers.loading import load_function

HOSTED = Path(__file__).parents[1] / "tests/auditing/hosted"
SAMPLERS = {
    "Numba, a thread for each row": "numba_kernels/row_per_thread.py:sample",
    "Numba, a block of 8 for each row": "numba_kernels/block_per_row.py:sample",
    "Numba, a warp for each row": "numba_kernels/warp_per_row.py:sample",
    "Triton, a program for each row": "triton_samplers.py:one_row",
    "Triton, 64 rows to a program": "triton_samplers.py:tiles",
    "PyCUDA, with cuRAND's states": "cuda_c_kernels/state_array.py:sample",
    "CuPy, with a barrier": "cuda_c_kernels/staged_race.py:sample",
}
SECONDS, K = 2, 4


def cpu_seconds() -> float:
    """Of this process and of the emulator's."""
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def calls_a_second(call: Callable[[], object]) -> float:
    start, until, calls = cpu_seconds(), time.monotonic() + SECONDS, 0
    while time.monotonic() < until:
        call()
        calls += 1
    return calls / (cpu_seconds() - start)


def emulated(sampler: str) -> tuple[float, float]:
    """Returns the draws a second, and the seconds of the first call, which compiles."""
    host, probs = Host(timeout=5), torch.full((64, 64, K), 1 / K)
    sample = host.run(partial(load_function, str(HOSTED / sampler)))
    host.send([probs])
    call, start = partial(host.run, partial(sample, probs)), time.monotonic()
    call()
    first, host.careful = time.monotonic() - start, False
    rate = 64 * 64 * calls_a_second(call)
    host.close()
    return rate, first


def in_tritons_interpreter() -> float:
    """Launches the kernel with a program for each row directly: its host code asks for a GPU."""
    from tests.auditing.hosted.triton_samplers import row_kernel

    probs, actions = torch.full((64, K), 1 / K), torch.empty(64, dtype=torch.int32)
    return 64 * calls_a_second(lambda: row_kernel[(64,)](probs, actions, 5, K, K))


def main() -> None:
    torch.set_num_threads(1)
    if os.environ.get("TRITON_INTERPRET") == "1":
        print(f"The same in Triton's interpreter: {in_tritons_interpreter():,.0f} draws a second")
        return
    for name, sampler in SAMPLERS.items():
        rate, first = emulated(sampler)
        print(f"{name}: {rate:,.0f} draws a second; the first call took {first:.1f} s", flush=True)
        if sampler.endswith("one_row"):
            command = [sys.executable, "-m", __spec__.name]
            subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":
    main()
