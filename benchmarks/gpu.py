"""A GPU's three figures, each beside its baselines: a small call, many short rows, and training.

    python -m benchmarks.gpu [calls] [rows] [training] [--shrink N]

`--shrink` divides the sizes, for a small card. `--device cpu` only tries the command out.
"""

import argparse
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import workbench
from workbench.core.snapshots import duration
from workbench.cuda.devices import choose_device
from workbench.cuda.driver.choice import installed_launchers, using_launcher
from workbench.learn.job import TrainingJob
from workbench.learn.ppo.settings import TrainSettings
from workbench.timing.cases import Contender, measure
from workbench.timing.settings import TORCH_CUMSUM

ROWS, ROUNDS = 2**24, 9
TRAINING = {"num_envs": 32_768, "total_steps": 2**26, "epochs": 1, "minibatches": 8}


def medians(backend, calls):
    """Seconds for each call, by name, with the warm-up and the turns of `workbench bench`."""
    work = measure([Contender(name, backend, call) for name, call in calls.items()], ROUNDS)
    while True:
        try:
            next(work)
        except StopIteration as done:
            return {timing.contender: timing.median for timing in done.value}


def table(backend, *shape):
    probs = torch.rand(shape, device=backend.device).add_(0.01)
    return probs.div_(probs.sum(-1, keepdim=True))


def cumulative_sum(probs):
    column = (*probs.shape[:-1], 1)
    return lambda: torch.searchsorted(probs.cumsum(-1), torch.rand(column, device=probs.device))


def ours(backend, probs):
    sampler = workbench.Sampler(0, backend.name)
    return lambda: sampler.sample(probs)


def calls(backend, shrink):
    probs, contenders = table(backend, 2, 5, 3), {}
    for launcher in installed_launchers():
        with using_launcher(launcher):
            contenders[launcher] = ours(backend, probs)
    seconds = medians(backend, contenders | {TORCH_CUMSUM: cumulative_sum(probs)})
    theirs = seconds.pop(TORCH_CUMSUM)
    for launcher, own in seconds.items():
        yield (
            f"Sample 2×5×3 through {launcher}: {duration(own)}, {theirs / own:.1f}× as fast as "
            f"torch's cumulative sum ({duration(theirs)}). The target is 12 µs, and 4×."
        )


def rows(backend, shrink):
    count = ROWS // shrink
    for width in (4, 64):
        probs = table(backend, count, width)
        copy = torch.empty_like(probs)
        contenders = {"ours": ours(backend, probs), "copy": partial(copy.copy_, probs)}
        own, copying, theirs = medians(
            backend, contenders | {TORCH_CUMSUM: cumulative_sum(probs)}
        ).values()
        # Each side's bytes are those that it reads and those that it writes.
        moved, copied = (probs.nbytes + 4 * count) / own, 2 * probs.nbytes / copying
        yield (
            f"Sample {count:,} rows of {width}: {duration(own)}, or {moved / 1e9:,.0f} GB/s, which "
            f"is {moved / copied:.0%} of a copy's {copied / 1e9:,.0f} GB/s; torch's cumulative sum "
            f"takes {duration(theirs)}. The target is 60%."
        )


def train(values):
    """Returns the run's results, and the seconds from its set-up to its last checkpoint."""
    with tempfile.TemporaryDirectory() as runs:
        start = time.perf_counter()
        with closing(TrainingJob(TrainSettings.from_values(values), root=Path(runs))) as job:
            while not job.finished:
                job.advance()
        return job.snapshot().report.data, time.perf_counter() - start


def training(backend, shrink):
    values = TRAINING | {name: TRAINING[name] // shrink for name in ("num_envs", "total_steps")}
    values |= {"device": backend.kind}
    train(values | {"total_steps": 3 * 32 * values["num_envs"]})  # builds and loads the kernels
    for cuda_graph in (True, False):
        data, seconds = train(values | {"cuda_graph": cuda_graph})
        how = f"{data['graph_replays']} replays of a graph"
        yield (
            f"CartPole PPO, {values['num_envs']:,} environments, {data['why_no_graph'] or how}: "
            f"{data['step'] / seconds / 1e6:.3g} million steps a second, or "
            f"{data['step'] / data['seconds'] / 1e6:.3g} million without set-up, evaluation and "
            f"checkpoints. The return ends at {data['final_return']:.0f}. The target is 10 million."
        )


def main():
    parts = {part.__name__: part for part in (calls, rows, training)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1)
    asked = parser.parse_args()
    backend = choose_device(asked.device).backend
    for name in asked.parts or parts:
        for line in parts[name](backend, asked.shrink):
            print(f"{backend.label}: {line}", flush=True)


if __name__ == "__main__":
    main()
