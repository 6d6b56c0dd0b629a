"""Our PPO against Stable-Baselines3's defaults: seconds until the last 100 episodes average 475."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from workbench.cuda.backend import Backend
from workbench.cuda.devices import cpu_backend
from workbench.learn.ppo.rollout import RECENT_EPISODES
from workbench.learn.ppo.settings import SOLVED_RETURN, TrainSettings
from workbench.learn.ppo.trainer import PPO
from workbench.timing.cases import summarise
from workbench.timing.results import Timing
from workbench.timing.settings import OURS

WORK = f"PPO to {SOLVED_RETURN} on CartPole"
RIVAL = "Stable-Baselines3"
MAX_STEPS = 1_000_000

Learner = Iterator[bool]
"""Does one update at a time, and yields whether it has solved the task."""


class UnsolvedError(Exception):
    """A learner used up its steps without solving the task."""


def rival_is_installed() -> bool:
    return importlib.util.find_spec("stable_baselines3") is not None


def race(seeds: list[int], backend: Backend) -> Generator[None, None, tuple[Timing, ...]]:
    """Times both learners on each seed. Set-up is on the clock; imports and compiling are not."""
    # Stable-Baselines3 itself advises the CPU for so small a network.
    learners: list[tuple[str, Backend, Callable[[int], Learner]]] = [
        (OURS, backend, lambda seed: _ours(seed, backend)),
        (RIVAL, cpu_backend(), _theirs),
    ]
    first_calls = []
    for _, _, learner in learners:
        start = time.perf_counter()
        next(learner(0))
        first_calls.append(time.perf_counter() - start)
        yield
    seconds: dict[str, list[float]] = {OURS: [], RIVAL: []}
    for seed in seeds:
        for name, _, learner in learners:
            seconds[name].append((yield from _time_to_solve(learner(seed), name, seed)))
    return tuple(
        summarise(name, device.label, seconds[name], first)
        for (name, device, _), first in zip(learners, first_calls, strict=True)
    )


def _time_to_solve(learner: Learner, name: str, seed: int) -> Generator[None, None, float]:
    seconds, start = 0.0, time.perf_counter()
    for solved in learner:
        seconds += time.perf_counter() - start
        if solved:
            return seconds
        yield
        start = time.perf_counter()
    raise UnsolvedError(f"{name} did not reach {SOLVED_RETURN} on seed {seed}.")


def _is_solved(returns: list[float]) -> bool:
    return len(returns) >= RECENT_EPISODES and statistics.fmean(returns) >= SOLVED_RETURN


def _ours(seed: int, backend: Backend) -> Learner:
    agent = PPO(TrainSettings.from_values({"seed": seed, "device": backend.kind}))
    while agent.step < agent.settings.total_steps:
        agent.iterate()
        yield _is_solved(list(agent.recent_returns))


def _theirs(seed: int) -> Learner:
    import stable_baselines3

    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=seed % 2**32, device="cpu")
    just_ended = False

    def solved() -> bool:
        return _is_solved([episode["r"] for episode in model.ep_info_buffer or ()])

    def carry_on(step: dict[str, Any], _: object) -> bool:
        # Stops on the step that follows the deciding episode, not at the rollout's end.
        nonlocal just_ended
        check, just_ended = just_ended, bool(step["dones"][0])
        return not (check and solved())

    while model.num_timesteps < MAX_STEPS:
        model.learn(model.n_steps, carry_on, reset_num_timesteps=False)
        yield solved()
