import gc
import weakref

import numpy as np
import pytest

from workbench.engine import worker
from workbench.engine.messages import Request
from workbench.learn.ppo.settings import TrainSettings
from workbench.samplers.settings import RandomnessSettings, SamplerSettings


@pytest.mark.parametrize("kind", [SamplerSettings, RandomnessSettings, TrainSettings])
def test_a_worker_keeps_nothing_of_a_job_that_was_replaced_or_dropped(kind):
    jobs, remains = {}, []
    for seed in range(2):
        settings = kind(seed=seed, device="cpu")
        worker._answer(jobs, Request(0, settings=settings))
        snapshot = worker._answer(jobs, Request(0, advance=True)).snapshot
        parts = [settings, snapshot, jobs[0].job, *vars(jobs[0].job).values()]
        remains += [weakref.ref(part) for part in parts if is_the_jobs_own(part)]
    worker._answer(jobs, Request(0, drop=True))
    del settings, snapshot, parts
    gc.collect()
    assert len(remains) >= 8
    assert [part() for part in remains if part() is not None] == []


def is_the_jobs_own(part):
    """All jobs share the compiled kernels and their device."""
    home = type(part).__module__
    ours = home.startswith("workbench.") and not home.startswith("workbench.cuda")
    return (ours and hasattr(part, "__weakref__")) or isinstance(part, np.ndarray)
