"""The false alarms of the audit: `python -m benchmarks.calibration [AUDITS] [ALPHA]`."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from scipy import stats

import workbench
from tests.auditing import rare_faults, zoo
from tests.auditing.tokens.zoo import hugging_face
from workbench.auditing.subjects.hosted.host import Host
from workbench.samplers.loading import load_function

HEALTHY = ["workbench", zoo.categorical, zoo.multinomial, zoo.gumbel_max, zoo.with_numpy]
HOSTED = Path(__file__).parents[1] / "tests/auditing/hosted"
SUBJECTS: list[tuple[Any, dict[str, Any]]] = [
    (HOSTED / "numba_kernels/row_per_thread.py:sample", {}),
    (HOSTED / "triton_samplers.py:one_row", {}),
    (HOSTED / "cuda_c_kernels/state_array.py:sample", {}),
    (HOSTED / "cuda_c_kernels/staged_race.py:sample", {}),
    (hugging_face, {"logits": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}),
    (rare_faults.box_muller_without_zero, {"kind": "gaussian"}),
    ("tanh", {}),
    *((subject, {}) for subject in HEALTHY),
]
DRAWS = 400_000


def count_alarms(subject: Any, seeds: range, **options: Any) -> int:
    """Host code is loaded once. Its generators go on from one audit to the next."""
    if isinstance(subject, Path):
        subject = Host(timeout=5).run(partial(load_function, str(subject)))
    reports = (workbench.audit(subject, seed=seed, device="cpu", **options) for seed in seeds)
    return sum(report.verdict == "fail" for report in reports)


def alarm_limit(audits: int, alpha: float) -> int:
    """An audit that alarms with probability alpha stays within this 99 times in 100."""
    return int(stats.binom.ppf(0.99, audits, alpha))


def name_of(subject: str | Path | Callable[..., Any]) -> str:
    return subject.name if isinstance(subject, Path) else getattr(subject, "__name__", subject)


def main(audits: int = 1000, alpha: float = 0.05) -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    alarms = 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        shares = [range(first, audits, len(SUBJECTS)) for first in range(len(SUBJECTS))]
        counts = [
            pool.submit(count_alarms, subject, seeds, alpha=alpha, draws=DRAWS, **options)
            for (subject, options), seeds in zip(SUBJECTS, shares, strict=True)
        ]
        for (subject, _), seeds, count in zip(SUBJECTS, shares, counts, strict=True):
            print(f"{name_of(subject)}: {count.result()} in {len(seeds)}", flush=True)
            alarms += count.result()
    limit = alarm_limit(audits, alpha)
    print(f"alpha {alpha}: {alarms} alarms in {audits} audits; the bound is {limit}")
    return int(alarms > limit)


if __name__ == "__main__":
    sys.exit(main(*(kind(word) for kind, word in zip((int, float), sys.argv[1:], strict=False))))
