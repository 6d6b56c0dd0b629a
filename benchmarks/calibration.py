"""How often the audit accuses healthy samplers: `python -m benchmarks.calibration [AUDITS]`."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from scipy import stats

import workbench
from tests.auditing import zoo

HEALTHY = ["workbench", zoo.categorical, zoo.multinomial, zoo.gumbel_max, zoo.with_numpy]
DRAWS = 500_000


def count_alarms(seeds: Iterable[int], alpha: float, draws: int = DRAWS) -> int:
    audit = partial(workbench.audit, alpha=alpha, draws=draws, device="cpu")
    reports = (audit(HEALTHY[seed % len(HEALTHY)], seed=seed) for seed in seeds)
    return sum(report.verdict == "fail" for report in reports)


def alarm_limit(audits: int, alpha: float) -> int:
    """An audit that alarms with probability alpha stays within this 99 times in 100."""
    return int(stats.binom.ppf(0.99, audits, alpha))


def main(audits: int) -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    status = 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for first, alpha in ((0, 0.05), (audits, 0.01)):
            seeds = ([seed] for seed in range(first, first + audits))
            alarms = sum(pool.map(partial(count_alarms, alpha=alpha), seeds))
            limit = alarm_limit(audits, alpha)
            print(f"alpha {alpha}: {alarms} alarms in {audits} audits; the bound is {limit}")
            status |= alarms > limit
    return status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
