"""What the audit catches, and how fast it counts: `python -m benchmarks.power`."""

import torch

import workbench
from workbench.samplers.catalogue import BROKEN

SEEDS = 20


def rarely_impossible(probs: torch.Tensor) -> torch.Tensor:
    actions = torch.distributions.Categorical(probs).sample()
    return torch.where(torch.rand(actions.shape) < 1e-5, probs.argmin(-1), actions)


def main() -> None:
    torch.set_num_threads(1)
    for subject in ("workbench", "slight-bias", rarely_impossible):
        report = workbench.audit(subject, device="cpu")
        rate, power = report.data["draws_per_second"], report.data["power"]
        print(f"{report.target}: {report.findings[0].code}, {rate / 1e6:.0f} M draws/s, {power}")
    for name, broken in BROKEN.items():
        draws = 10**8 if name == "slight-bias" else 400_000
        reports = (workbench.audit(name, draws=draws, seed=n, device="cpu") for n in range(SEEDS))
        right = sum(report.findings[0].code == broken.code for report in reports)
        print(f"{name}: {broken.code} first on {right} of {SEEDS} seeds, with {draws:,} draws")


if __name__ == "__main__":
    main()
