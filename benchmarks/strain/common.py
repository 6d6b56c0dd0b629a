"""What the parts share: small runs of each learner, and running a list of cases."""

import argparse
import re
import sys
import tempfile
import traceback
from pathlib import Path

_BRIEF = {"device": "cpu", "checkpoint_seconds": 0, "eval_episodes": 4, "hidden": 8}
SMALL = {
    "cartpole": _BRIEF | {"total_steps": 1536, "num_envs": 8, "rollout_steps": 16, "epochs": 1},
    "rbc-small": _BRIEF
    | {"total_steps": 160, "num_envs": 2, "consumers": 3, "networks_every": 3, "log_every": 3},
    "wall-sac": _BRIEF
    | {"total_steps": 1280, "num_envs": 8, "buffer_size": 64, "min_buffer_size": 16}
    | {"batch_size": 16, "warm_up_steps": 2, "updates_per_step": 1, "watch": False},
    "catch-offline": _BRIEF
    | {"total_steps": 60, "episodes": 20, "batch_size": 16, "evaluate_every": 5},
}


def train_arguments(preset, **changes):
    values = SMALL.get(preset, {}) | changes
    return ["train", preset, *(f"--set={name}={value}" for name, value in values.items())]


def require_works(done, statuses=(0,)):
    said = done.stdout[-1500:] + done.stderr[-3000:]
    assert done.returncode in statuses, f"exit status {done.returncode}:\n{said}"
    assert "Traceback" not in done.stderr, said
    return done


def require_refusal(done, pattern):
    require_works(done, [2])
    assert done.stderr.count("Error:") == 1, done.stderr[-3000:]
    message = done.stderr.partition("Error:")[2].strip()
    assert re.search(pattern, message), f"expected {pattern!r} in: {message}"
    return message


def run_cases(cases, description):
    """Each takes an empty folder, raises if it fails, and may return a remark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the cases' names")
    pattern, failed = parser.parse_args().only, 0
    chosen = {name: case for name, case in cases.items() if re.search(pattern, name)}
    for name, case in chosen.items():
        with tempfile.TemporaryDirectory(prefix="strain-") as folder:
            try:
                print(f"ok      {name}: {case(Path(folder)) or ''}"[:230], flush=True)
            except Exception as error:
                failed += 1
                why = str(error) if isinstance(error, AssertionError) else ""
                print(f"FAILED  {name}: {why or traceback.format_exc()}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} cases passed.")
    sys.exit(int(failed > 0 or not chosen))
