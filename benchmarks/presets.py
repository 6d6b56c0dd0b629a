"""Trains presets with the real command, one run at a time, and prints what each reached.

    python -m benchmarks.presets tag-grid rbc-small [--seeds 3] [--device cuda] [--set KEY=VALUE]

The wall time is that of the whole command: imports, both evaluations and the checkpoints included.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    asked, passed_on = parser.parse_known_args()
    for preset in asked.presets:
        for seed in range(asked.seeds):
            with tempfile.TemporaryDirectory() as runs:
                command = [sys.executable, "-m", "workbench", "train", preset, "--seed", str(seed)]
                start = time.perf_counter()
                done = subprocess.run(
                    [*command, "--runs", runs, "--json", "-", *passed_on], capture_output=True
                )
                wall = time.perf_counter() - start
            if not done.stdout:
                sys.exit(done.stderr.decode())
            report = json.loads(done.stdout)
            data = report["data"]
            found = [item["code"] for item in report["findings"] if item["severity"] != "note"]
            print(
                f"{preset}, seed {seed}, on {report['device']}: {data['initial_return']:.4g} to "
                f"{data['final_return']:.4g} in {wall:.1f} s, of which {data['seconds']:.1f} s "
                f"training {data['step']:,} steps. Findings: {', '.join(found) or 'none'}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
