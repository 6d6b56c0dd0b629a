"""What each role learns in rbc-curriculum, and how much each gains by a best response.

python -m benchmarks.economy [SEED ...] [--iterations 200]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from workbench.envs.options import ROLES
from workbench.learn.job import TrainingJob
from workbench.learn.presets import settings_from
from workbench.runs.folder import METRICS
from workbench.runs.lines import LineReader

MARKETS = ("price", "wage", "income_tax", "corporate_tax", "consumption", "hours")
WINDOW = 50


def train(settings, root):
    job = TrainingJob(settings, root=root)
    while not job.finished:
        job.advance()
    job.close()
    return job.snapshot().report.data


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--iterations", type=int, default=200, help="of each best response")
    asked = parser.parse_args()
    for seed in asked.seeds:
        with tempfile.TemporaryDirectory() as root:
            settings = settings_from({"preset": "rbc-curriculum", "seed": seed, "device": "cpu"})
            data = train(settings, Path(root))
            reader, records = LineReader(Path(data["run"]) / METRICS), []
            while more := reader.read():
                records += more
            print(f"Seed {seed}: {data['seconds']:.0f} s. Means of {WINDOW} iterations, up to:")
            span = settings.curriculum_span
            for end in (span, 2 * span, len(records)):
                names = (*(f"{role}/return" for role in ROLES), *MARKETS)
                means = (statistics.fmean(r[n] for r in records[end - WINDOW : end]) for n in names)
                print(f"  {end}:", ", ".join(map("{} {:.4g}".format, names, means)), flush=True)
            for role in ROLES:
                steps = asked.iterations * settings.batch_size
                changes = {"best_response": role, "start_from": data["run"], "total_steps": steps}
                response = train(settings.changed(changes), Path(root))
                gain, error = (response["best_response"][key] for key in ("gain", "error"))
                before = response["initial_return"]
                print(f"  {role} gains {gain:.4g} ± {error:.2g} on {before:.4g}", flush=True)


if __name__ == "__main__":
    main()
