"""What profiling costs, and how far its split is from a stopwatch in the script itself.

    python -m benchmarks.profile [--rounds 3] [--scale 0.5] [NAME …]

The trainers and the interleaved rounds are those of `benchmarks.watch`. One more run of each, with
a stopwatch and without the profiler, gives the true split.
"""

import argparse
import compileall
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.watch.__main__ import Trainer, compare, run, trainers

HERE = Path(__file__).parent


def measure(name: str, trainer: Trainer, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report, laps = Path(folder, "report.json"), Path(folder, "laps.json")
        compare(name, trainer, rounds, ["profile", "--json", str(report)])
        python, *script = trainer.command
        run([python, str(HERE / "stopwatch.py"), str(laps), *script], trainer.progress)
        data, true = json.loads(report.read_text())["data"], json.loads(laps.read_text())
    shares = {phase: seconds / data["steady_seconds"] for phase, seconds in data["phases"].items()}
    error = max(abs(share - true.get(phase, 0)) for phase, share in shares.items())
    pairs = (f"{phase} {share:.1%} ({true.get(phase, 0):.1%})" for phase, share in shares.items())
    print(f"{'':12} {', '.join(pairs)}; largest error {100 * error:.1f} points", flush=True)


def main() -> None:
    known = trainers(None, sys.executable)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these trainers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=0.5, help="of the trainers' lengths")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"no trainer {min(unknown)}; there are {', '.join(known)}")
    compileall.compile_dir(HERE.parents[1] / "workbench", quiet=1)  # As pip does to a package.
    print("Each share is the profile's, with the stopwatch's in brackets.")
    for name in arguments.names or known:
        *command, length = known[name].command
        scaled = [*command, str(int(int(length) * arguments.scale))]
        measure(name, known[name]._replace(command=scaled), arguments.rounds)


if __name__ == "__main__":
    main()
