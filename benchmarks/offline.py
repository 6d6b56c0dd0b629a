"""Offline RL's figures, in docs/offline.md and docs/benchmarks.md: python -m benchmarks.offline"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np

import workbench
from tests.learn.offline import families
from tests.learn.offline.logs import GAMMA, catch_logs, exact_values, mostly_optimal

LOAD = """
import sys, time, psutil
from workbench import load_dataset
before, began = psutil.Process().memory_info().rss, time.process_time()
logs = load_dataset(sys.argv[1])
peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
arrays = {id(x): x.nbytes for x in vars(logs).values() if hasattr(x, "nbytes")}
print(f"{len(logs):,} transitions, {time.process_time() - began:.1f} s of CPU, "
      f"peak {(peak - before) / 1e6:.0f} MB for {sum(arrays.values()) / 1e6:.0f} MB of arrays")
"""


def coverage(quick: bool) -> None:
    """How often each interval is given, and holds, in families of logs with known values."""
    count = 5 if quick else 200
    parts = {
        "tuned": families.TUNED,
        "held out": families.HELD_OUT,
        "beyond reach": {"any": families.BEYOND_REACH},
    }
    print(f"{count} datasets each. For each estimator: given, held, and median width over the")
    print("width that 90% of its errors need. Then the warnings.")
    for part, kinds in parts.items():
        for kind, members in kinds.items():
            print(f"\n{part}: {kind}")
            for name, family in members.items():
                warned, found = families.measure(family, name, count)
                cells = [_summary(key, rows, count) for key, rows in found.items()]
                print(f"  {name}: {'; '.join([*cells, f'warned {warned:.0%}'])}", flush=True)


def _summary(key: str, rows: np.ndarray, count: int) -> str:
    held, widths, errors = rows.T
    needed = 2 * np.quantile(np.abs(errors), 0.9)
    width = f"{np.median(widths) / needed:.1f}×" if needed > 1e-9 else "exact"
    return f"{key} {len(rows) / count:.0%} {held.mean():.1%} {width}"


def catch(quick: bool) -> None:
    """The same on Catch, through the public function."""
    found, count = defaultdict(list), 5 if quick else 200
    for seed in range(count):
        logs = catch_logs(500, seed=seed)
        report = workbench.evaluate_offline(
            mostly_optimal, logs, gamma=GAMMA, seed=seed, device="cpu"
        )
        for name, each in report.data["estimates"].items():
            true = exact_values()[each["per"]]
            held, width = each["low"] <= true <= each["high"], each["high"] - each["low"]
            found[name].append((held, width, (each["value"] - true) ** 2))
        print(f"{seed + 1} of {count} datasets", end="\r", file=sys.stderr, flush=True)
    print(
        f"True values: { {per: round(float(value), 4) for per, value in exact_values().items()} }"
    )
    for name, rows in found.items():
        held, widths, errors = np.transpose(rows)
        words = (
            f"{name}: RMS error {errors.mean() ** 0.5:.3g}, {np.isfinite(widths).sum()} intervals"
        )
        if (given := np.isfinite(widths)).any():
            words += f", held {held[given].mean():.1%}, mean width {widths[given].mean():.3g}"
        print(words)


def loading(quick: bool) -> None:
    logs, copies = catch_logs(1112 if quick else 11_112), 10
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        [shard] = logs.save(folder / "one", shards=1)
        for copy in range(copies):
            shutil.copy(shard, folder / f"0_full-{copy:05d}-of-{copies:05d}")
        logs = logs.take(np.tile(np.arange(len(logs)), copies))
        logs.save(folder / "catch.npz")
        columns = {
            "observations": logs.observations,
            "actions": logs.actions,
            "rewards": logs.rewards,
        }
        with h5py.File(folder / "d4rl.hdf5", "w") as file:
            file.update(columns | {"terminals": logs.terminated, "timeouts": logs.truncated})
        for length in (200, 9):
            with h5py.File(folder / f"minari-{length}.hdf5", "w") as file:
                flags = {
                    "terminations": np.arange(length) == length - 1,
                    "truncations": [False] * length,
                }
                for number in range(len(logs) // length):
                    rows = np.arange(length + 1) + number * length
                    episode = {key: values[rows[:-1]] for key, values in columns.items()}
                    episode["observations"] = columns["observations"].take(rows, 0, mode="clip")
                    file.create_group(f"episode_{number}").update(episode | flags)
        for file_name in ("0_full", "catch.npz", "d4rl.hdf5", "minari-200.hdf5", "minari-9.hdf5"):
            print(f"{file_name}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", LOAD, folder / file_name], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (coverage, catch, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    for part in [parts[arguments.part]] if arguments.part else parts.values():
        part(arguments.quick)
