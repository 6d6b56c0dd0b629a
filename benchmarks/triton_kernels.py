"""Draws a second of Triton samplers without a GPU: `python -m benchmarks.triton_kernels`.

Each is run by the audit's emulation, and then by Triton's interpreter in a second process.
"""

import contextlib
import os
import subprocess
import sys
import time

import torch

from tests.auditing.hosted import triton_samplers as samplers
from workbench.auditing.subjects.hosted.host import Host

CASES = [("one_row", 4), ("one_row", 1024), ("tiles", 4), ("tiles", 128), ("walk", 4)]


def rate(function, shape, running):
    probs, calls = torch.full(shape, 1 / shape[-1]), 0
    with running(probs):
        function(probs)
    start = time.process_time()
    while time.process_time() - start < 1:
        with running(probs):
            function(probs)
        calls += 1
    return calls * shape[0] * shape[1] / (time.process_time() - start)


def emulated():
    host = Host(timeout=30)
    host.adopt(samplers.one_row)
    host.careful = False

    def running(probs):
        host.send([probs])
        return host.running()

    return [rate(getattr(samplers, name), (64, 64, k), running) for name, k in CASES]


def interpreted():
    """Launches the kernels directly, since their host code asks for a GPU."""

    def launch(name, probs):
        n, k, seed = probs.shape[1], probs.shape[2], 5
        actions = torch.empty(n, dtype=torch.int32)
        if name == "one_row":
            samplers.row_kernel[(n,)](probs, actions, seed, k, k)
        elif name == "tiles":
            samplers.tile_kernel.fn[(n // 64,)](probs, actions, torch.empty(n), seed, n, k, ROWS=64)
        else:
            samplers.walk_kernel[(n, 1)](probs, actions, seed, n, k, *probs.stride())

    return [
        rate(lambda probs, name=name: launch(name, probs), (1, 64, k), contextlib.nullcontext)
        for name, k in CASES
    ]


def main():
    if os.environ.get("TRITON_INTERPRET") == "1":
        print(*interpreted())
        return
    command = [sys.executable, "-m", __spec__.name]
    theirs = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}).split()
    print("| Sampler | Actions | Draws a second | In Triton's interpreter |\n|---|---|---|---|")
    for (name, k), ours, other in zip(CASES, emulated(), theirs, strict=True):
        print(f"| `{name}` | {k} | {ours:,.0f} | {float(other):,.0f} |")


if __name__ == "__main__":
    main()
