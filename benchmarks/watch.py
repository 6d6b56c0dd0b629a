"""What watching costs: stock Stable-Baselines3 PPO, plain and watched, in interleaved runs.

python -m benchmarks.watch [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import hashlib, torch
from stable_baselines3 import PPO
model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(30_000)
weights = torch.nn.utils.parameters_to_vector(model.policy.parameters())
print(hashlib.sha256(weights.detach().numpy().tobytes()).hexdigest())
"""
WATCH = ["-m", "workbench", "watch"]
WAYS = {"plain": [], "watch": WATCH, "watch --trace": [*WATCH, "--trace"]}


def main(rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    weights = set()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for _ in range(rounds):
            for name, words in WAYS.items():
                start = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, *words, "train.py"],
                    cwd=folder,
                    capture_output=True,
                    check=True,
                )
                seconds[name].append(time.perf_counter() - start)
                print(f"{name}: {seconds[name][-1]:.1f} s", file=sys.stderr, flush=True)
                weights.add(done.stdout)
    for name, words in WAYS.items():
        ratios = [own / plain for own, plain in zip(seconds[name], seconds["plain"], strict=True)]
        line = f"{name:14} {statistics.median(seconds[name]):5.1f} s"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{line}  {statistics.median(ratios):.2f}× ({spread})" if words else line)
    print("The final weights are", "identical." if len(weights) == 1 else "NOT identical.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
