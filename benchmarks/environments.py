"""Each multi-agent step kernel beside vectorised NumPy, and with ten times the environments.

    python -m benchmarks.environments [--device cuda] [--threads N] [NAME ...]

A contender's time is the mean step of whole episodes, resets included: the median of five rounds,
in which the contenders take turns. Both sides get the same random actions. NumPy uses one thread,
however many it may.
"""

import argparse
import itertools
import statistics
import time

import numpy as np
import torch

import workbench
from tests.envs import economy_reference, tag_reference
from workbench.core.settings import usable_cores
from workbench.cuda.devices import choose_device
from workbench.learn.presets import PRESETS

# The environments of each preset, and the number with which the games' authors train.
SIZES = {
    "tag-grid": {PRESETS["tag-grid"].num_envs, 2000},
    "tag-continuous": {PRESETS["tag-continuous"].num_envs, 100},
    "rbc-small": {PRESETS["rbc-small"].num_envs},
    "rbc": {PRESETS["rbc"].num_envs},
}
STEPS = {"tag-grid": 200, "tag-continuous": 100, "rbc-small": 200, "rbc": 30}
ROUNDS = 5


def random_actions(env):
    random = np.random.default_rng(0)
    for _ in range(20):
        chosen = {}
        for role, space in env.single_action_space.items():
            sizes = space.nvec if hasattr(space, "nvec") else space.high + 1
            chosen[role] = random.integers(sizes, size=(env.num_envs, *sizes.shape), dtype=np.int32)
        yield chosen


def ours(name, num_envs, device, copy=False):
    env = workbench.make_env(name, num_envs, 0, device, copy=copy)
    moves = [
        {role: torch.from_numpy(part).to(env.device) for role, part in chosen.items()}
        for chosen in random_actions(env)
    ]
    return env, env.reset, env.step, moves


def numpys(name, env):
    moves = list(random_actions(env))
    if name.startswith("rbc"):
        model = economy_reference.Economy(env.num_envs, env.options, np.float32)
        return model.reset, model.step, moves
    moves = [np.concatenate(list(chosen.values()), 1) for chosen in moves]
    if name == "tag-grid":
        model = tag_reference.Grid(env.num_envs, env.options)
    else:
        layout = (env.state["is_tagger"].cpu().numpy() == 1, env.state["start"].cpu().numpy())
        model = tag_reference.Continuous(env.num_envs, env.options, *layout)
        moves = [chosen[:, np.argsort(np.argsort(~layout[0], kind="stable"))] for chosen in moves]
    return lambda: model.reset(slice(None)), model.step, moves


def seconds_per_step(contenders, steps, wait):
    times = [[] for _ in contenders]
    for _ in range(ROUNDS + 1):
        for taken, (reset, step, moves) in zip(times, contenders, strict=True):
            reset()
            wait()
            start = time.perf_counter()
            for actions in itertools.islice(itertools.cycle(moves), steps):
                step(actions)
            wait()
            taken.append((time.perf_counter() - start) / steps)
    return [statistics.median(taken[1:]) for taken in times]


def bytes_held(env):
    return sum(array.nbytes for array in env._arrays.values())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    asked = parser.parse_args()
    torch.set_num_threads(asked.threads)
    backend = choose_device(asked.device).backend
    print(f"Ours on {backend.label}, with {asked.threads} CPU threads; NumPy on the CPU.")
    for name in asked.names:
        for num_envs in sorted(SIZES[name]):
            env, *reusing = ours(name, num_envs, asked.device)
            larger, *tenfold = ours(name, 10 * num_envs, asked.device)
            copying = ours(name, num_envs, asked.device, copy=True)[1:]
            contenders = [reusing, copying, tenfold, numpys(name, env)]
            step, copied, large, numpy = seconds_per_step(
                contenders, STEPS[name], backend.synchronize
            )
            print(
                f"{name}, {num_envs:,} environments: {step * 1e6:,.0f} µs; "
                f"NumPy {numpy * 1e6:,.0f} µs, "
                f"{numpy / step:.1f}× ({numpy / copied:.1f}× with copy=True). "
                f"Ten times as many: {large / step:.1f}× the time, "
                f"{bytes_held(larger) / bytes_held(env):.1f}× the memory.",
                flush=True,
            )


if __name__ == "__main__":
    main()
