"""What watching costs: four trainers, each plain and watched, in interleaved runs.

    python -m benchmarks.watch [--rounds 3] [--cleanrl PATH/ppo.py] [--python PYTHON] [NAME …]

Each trainer prints a line after every so much work. The time between two such lines, over the last
two thirds of a run, gives the lasting cost. Whatever else the watched run took longer is the cost
that is paid once: starting, the traced opening, and the report. The trainers' `# phase:` comments
are for `benchmarks.profile`.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Trainer(NamedTuple):
    command: list[str]
    progress: str
    """What its lines of progress contain."""


class Timing(NamedTuple):
    whole: float
    steady: float
    """The seconds that the last two thirds of the training took."""
    weights: str


def trainers(cleanrl: str | None, python: str) -> dict[str, Trainer]:
    """Each takes about half a minute on one core."""
    found = {
        "batched-ppo": Trainer([sys.executable, str(HERE / "batched_ppo.py"), "300"], "iteration"),
        "small-dqn": Trainer([sys.executable, str(HERE / "small_dqn.py"), "100000"], "step"),
        "sb3-ppo": Trainer([sys.executable, str(HERE / "sb3_ppo.py"), "36000"], "iterations"),
    }
    if cleanrl:
        command = [python, str(Path(cleanrl).absolute()), "--total-timesteps", "100000"]
        found["cleanrl-ppo"] = Trainer([*command, "--no-cuda"], "SPS")
    return found


def run(command: list[str], progress: str) -> Timing:
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    marks, last, start = [], "", time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        options = {"cwd": folder, "env": variables, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, text=True, **options) as process:
            for last in process.stdout:
                if progress in last:
                    marks.append(time.perf_counter())
        whole = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return Timing(whole, marks[-1] - marks[len(marks) // 3], "" if progress in last else last)


def compare(name: str, trainer: Trainer, rounds: int, ours: Sequence[str] = ("watch",)) -> None:
    """`ours` is the workbench's command, with its options."""
    watched = [sys.executable, "-m", "workbench", *ours, "--", *trainer.command]
    pairs = []
    for number in range(rounds):
        order = [trainer.command, watched][:: -1 if number % 2 else 1]
        timings = {id(command): run(command, trainer.progress) for command in order}
        pairs.append((timings[id(trainer.command)], timings[id(watched)]))
    lasting = [own.steady / plain.steady - 1 for plain, own in pairs]
    once = [own.whole - plain.whole * own.steady / plain.steady for plain, own in pairs]
    plain, own = (statistics.median(t.whole for t in side) for side in zip(*pairs, strict=True))
    weights = {timing.weights for pair in pairs for timing in pair}
    same = "not printed" if weights == {""} else "identical" if len(weights) == 1 else "DIFFERENT"
    print(
        f"{name:12} {plain:5.1f} s plain, {own:5.1f} s under {ours[0]} ({own / plain:.2f}×); "
        f"once {statistics.median(once):.1f} s ({min(once):.1f} to {max(once):.1f}); "
        f"then {statistics.median(lasting):+.1%} ({min(lasting):+.1%} to {max(lasting):+.1%}); "
        f"weights {same}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these trainers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cleanrl", metavar="FILE", help="CleanRL's ppo.py")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that can run it")
    arguments = parser.parse_args()
    known = trainers(arguments.cleanrl, arguments.python)
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"no trainer {min(unknown)}; there are {', '.join(known)}")
    compileall.compile_dir(HERE.parents[1] / "workbench", quiet=1)  # As pip does to a package.
    for name in arguments.names or known:
        compare(name, known[name], arguments.rounds)


if __name__ == "__main__":
    main()
