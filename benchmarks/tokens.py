"""Time and memory of an audit of Hugging Face's processors: `python -m benchmarks.tokens`."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import workbench
from tests.auditing.tokens.zoo import hugging_face

VOCABULARY = 262_144
FILTERS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


def of_one_vocabulary(logits: torch.Tensor) -> torch.Tensor:
    assert logits.shape[-1] == VOCABULARY
    return hugging_face(logits)


def measure(sampler: Any, dtype: str, shape: str) -> str:
    hugging_face(torch.zeros(1, 1, 2))  # Importing transformers is no part of the audit.
    start = time.perf_counter()
    report = workbench.audit(
        sampler, logits=True, dtype=dtype, shape=shape, device="cpu", **FILTERS
    )
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seen = next(found.evidence for found in report.findings if found.code == "sampler.tokens")
    return (
        f"{sampler.__name__}, {dtype}, shape {shape or 'free'}: {report.verdict} "
        f"in {seconds:.1f} s and {peak * 1024 / 1e6:,.0f} MB; {report.data['draws']:,} draws, "
        f"{seen['draws']:,} of them from {seen['vocabulary']:,} tokens; "
        f"bias {report.data['power']['bias']:.2g}. {report.reason}"
    )


def main() -> None:
    few, many = f"1,4,{VOCABULARY}", f"4,8,{VOCABULARY}"
    for case in [
        (hugging_face, "float32", ""),
        (hugging_face, "bfloat16", ""),
        (hugging_face, "bfloat16", few),
        (hugging_face, "float32", many),
        (of_one_vocabulary, "bfloat16", few),
    ]:
        # A process for each, since its peak never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, *case).result(), flush=True)


if __name__ == "__main__":
    main()
