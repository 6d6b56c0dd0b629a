"""Runs a trainer with a stopwatch of its own, and writes the share of each phase as JSON.

    python stopwatch.py OUT TRAINER [ARGS]

Each comment `# phase: NAME` becomes a lap. Stable-Baselines3 gets its laps around its methods.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from time import perf_counter

_WARMUP_SECONDS = 1.0

spent: Counter[str] = Counter()
phase, since, began = "other", perf_counter(), 0.0


def lap(name: str) -> str:
    """Starts a phase, and returns the one before."""
    global phase, since, began
    before, now = phase, perf_counter()
    began = began or now
    if since > began + _WARMUP_SECONDS:
        spent[before] += now - since
    phase, since = name, now
    return before


def time_method(owner: type, method: str, name: str) -> None:
    original = getattr(owner, method)

    def timed(*args, **kwargs):
        before = lap(name)
        result = original(*args, **kwargs)
        lap(before)
        return result

    setattr(owner, method, timed)


def time_stable_baselines3() -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common import buffers, on_policy_algorithm, policies, vec_env

    time_method(vec_env.VecEnv, "step", "environment")
    time_method(on_policy_algorithm, "obs_as_tensor", "policy")
    time_method(policies.ActorCriticPolicy, "__call__", "policy")
    time_method(buffers.RolloutBuffer, "compute_returns_and_advantage", "update")
    time_method(PPO, "train", "update")


if __name__ == "__main__":
    _, out, *sys.argv = sys.argv
    source = Path(sys.argv[0]).read_text()
    if "stable_baselines3" in source:
        time_stable_baselines3()
    exec(re.sub(r"# phase: (\w+)", r"lap('\1')", source), {"__name__": "__main__", "lap": lap})
    Path(out).write_text(json.dumps({name: s / spent.total() for name, s in spent.items()}))
