"""How fast Numba's kernels are emulated: `python -m benchmarks.numba_kernels`."""

import time
from pathlib import Path

import torch

from workbench.auditing.subjects.hosted.host import Host
from workbench.samplers.loading import load_function

KERNELS = Path(__file__).parents[1] / "tests/auditing/hosted/numba_kernels"
SECONDS = 2


def measure(path: Path) -> None:
    """Times whole calls of the host code, in CPU time, with every index checked."""
    host, probs = Host(timeout=5), torch.full((64, 64, 4), 0.25)
    with host.running():
        sample = load_function(f"{path}:sample")

    def call() -> None:
        with host.running():
            sample(probs)

    start = time.process_time()
    call()
    compiling, host.careful = time.process_time() - start, False
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < SECONDS:
        call()
        calls += 1
    rate = calls * 64 * 64 / spent / 1e6
    print(f"{path.stem}: {rate:.2f} M draws/s with K = 4, after {compiling:.1f} s of compiling")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in ("row_per_thread", "block_per_row", "warp_per_row"):
        measure(KERNELS / f"{name}.py")
