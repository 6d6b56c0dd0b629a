"""How fast PyCUDA's and CuPy's kernels are emulated: `python -m benchmarks.cuda_c_kernels`."""

import time
from pathlib import Path

import psutil
import torch

from workbench.auditing.subjects.hosted.host import Host
from workbench.samplers.loading import load_function

KERNELS = Path(__file__).parents[1] / "tests/auditing/hosted/cuda_c_kernels"
CALLS = 1000


def cpu_seconds() -> float:
    """Of this process and of the kernels' own."""
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def measure(path: Path) -> None:
    """Times whole calls of the host code, with every access checked."""
    host, probs = Host(timeout=5), torch.full((64, 64, 4), 0.25)
    sample = host.run(lambda: load_function(f"{path}:sample"))
    host.run(lambda: sample(probs))
    host.careful, start = False, cpu_seconds()
    for _ in range(CALLS):
        host.run(lambda: sample(probs))
    rate = CALLS * 64 * 64 / (cpu_seconds() - start) / 1e6
    print(f"{path.stem}: {rate:.3g} M draws/s with K = 4")
    host.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for file in sorted(KERNELS.glob("*.py")):
        measure(file)
