"""SAC's race with Stable-Baselines3 to −200 on Pendulum-v1.

python -m benchmarks.sac [--quick]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch

from workbench.learn.job import TrainingJob
from workbench.learn.sac.settings import PENDULUM, SacSettings

SEEDS = (0, 1, 2)
SOLVED_RETURN, EPISODES = -200, 50
EVALUATE_EVERY, MOST_STEPS = 480, 24_000
SETTINGS = {
    "pendulum-sac's settings": {},
    "Stable-Baselines3's defaults": {
        "hidden": 256,
        "learning_rate": 3e-4,
        "rho": 0.995,
        "alpha": 1.0,
        "min_buffer_size": 100,
    },
}


def ours(settings, folder):
    """As `workbench train` runs it: with its checkpoints, pictures and watcher."""
    job = TrainingJob(settings, root=Path(folder))
    try:
        for steps in range(EVALUATE_EVERY, MOST_STEPS + 1, EVALUATE_EVERY):
            while job.snapshot().step < steps:
                job.advance()
            yield steps, job._agent.agent.predict
    finally:
        job.close()


def theirs(settings, folder):
    from stable_baselines3 import SAC

    model = SAC(
        "MlpPolicy",
        PENDULUM,
        learning_rate=settings.learning_rate,
        learning_starts=max(settings.warm_up_steps, settings.min_buffer_size),
        batch_size=settings.batch_size,
        tau=1 - settings.rho,
        gamma=settings.gamma,
        ent_coef=f"auto_{settings.alpha}",
        policy_kwargs={"net_arch": [settings.hidden] * settings.layers},
        seed=settings.seed,
        device="cpu",
    )
    for steps in range(EVALUATE_EVERY, MOST_STEPS + 1, EVALUATE_EVERY):
        model.learn(EVALUATE_EVERY, reset_num_timesteps=False)
        yield steps, lambda obs: model.predict(obs, deterministic=True)[0]


def mean_return(predict):
    """Over the same episodes for everyone."""
    envs = gymnasium.make_vec(PENDULUM, EPISODES)
    obs, total = envs.reset(seed=10**6)[0], np.zeros(EPISODES)
    for _ in range(envs.spec.max_episode_steps):
        obs, rewards, *_ = envs.step(predict(obs))
        total += rewards
    return total.mean()


def race(training):
    """Steps, wall and CPU seconds until it is solved. The clocks stop for evaluations."""
    spent, start = np.zeros(2), np.array([time.perf_counter(), time.process_time()])
    for steps, predict in training:
        spent += [time.perf_counter(), time.process_time()] - start
        if (reached := mean_return(predict)) >= SOLVED_RETURN or steps == MOST_STEPS:
            break
        start = np.array([time.perf_counter(), time.process_time()])
    training.close()
    return steps, *spent, reached


def pendulum(seeds, folder, quick):
    import stable_baselines3  # noqa: F401  (so that no clock runs while it loads)

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first one imports much of torch.
    for name, changes in list(SETTINGS.items())[: 1 if quick else None]:
        print(f"Both with {name}:")
        results = {"workbench": [], "Stable-Baselines3": []}
        for seed in seeds:
            values = {"seed": seed, "device": "cpu", "total_steps": MOST_STEPS, **changes}
            values["eval_episodes"] = 1  # Evaluation is timed for neither.
            for who, train in zip(results, (ours, theirs), strict=True):
                steps, seconds, cpu, reached = race(train(SacSettings.from_values(values), folder))
                results[who].append((steps, seconds, 1000 * seconds / steps))
                print(
                    f"  {who:17} seed {seed}: {reached:.0f} after {steps:,} steps, "
                    f"{seconds:.1f} s ({cpu:.1f} s of CPU)",
                    flush=True,
                )
        for who, rows in results.items():
            steps, seconds, each = map(statistics.median, zip(*rows, strict=True))
            print(f"  {who:17} median: {steps:,.0f} steps, {seconds:.1f} s, {each:.1f} ms a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only our settings")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as runs:
        pendulum(SEEDS, runs, asked.quick)
