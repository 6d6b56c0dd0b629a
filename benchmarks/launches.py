"""The host's side of a GPU call, on the driver double: `python -m benchmarks.launches`.

No GPU is involved, and the kernels do not run. A real driver's own time comes on top, and so does
what torch's CUDA allocator takes beyond its CPU one.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import workbench
from tests import driver_double
from workbench.cuda.devices import RANDOM_WORDS, choose_device
from workbench.cuda.driver import choice

ROUNDS, CALLS = 21, 2000


def work_of(launcher):
    with choice.using_launcher(launcher):
        sampler, env = workbench.Sampler(0, "cuda"), workbench.make_env("cartpole", 4096, 0, "cuda")
        run = choose_device("cuda").backend.runner(RANDOM_WORDS, 10)
    probs, actions = torch.ones(2, 5, 3), torch.ones(4096, dtype=torch.int32)
    env.reset()
    return {
        "The launch alone": lambda: run(10, 0, 0),
        "Sample 2×5×3": lambda: sampler.sample(probs),
        "CartPole step": lambda: env.step(actions),
    }


def microseconds(call):
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.thread_time() - start) / CALLS


def driver_calls(double, call, stream):
    double.torch.current, double.torch.waits = double.torch.ExternalStream(stream), []
    double.calls()
    call()
    double.torch.current = double.torch.ExternalStream(0)
    counts = double.calls() | {"waits between streams": len(double.torch.waits)}
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def main(double):
    launchers = dict.fromkeys([*choice.installed_launchers(), choice.CTYPES])
    calls = {(name, work): call for name in launchers for work, call in work_of(name).items()}
    double.counter("idle").value = 1
    times = {key: [] for key in calls}
    for _ in range(ROUNDS):
        for key, call in calls.items():
            times[key].append(microseconds(call))
    print("No GPU figure: the host's CPU time for a call, on a double of the driver.")
    for (name, work), call in calls.items():
        print(f"{name:<14} {work:<17} {statistics.median(times[name, work]):5.1f} µs", end="  ")
        print(driver_calls(double, call, stream=0))
    for name in launchers:
        print(
            f"{name:<14} On a side stream: {driver_calls(double, calls[name, 'Sample 2×5×3'], 7)}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        driver_double.build(Path(folder))
        os.environ[driver_double.FOLDER_VARIABLE] = folder
        main(driver_double.Double())
