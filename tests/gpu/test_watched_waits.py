"""The resting hooks on a real GPU: how often they wait for it, and what they still catch."""

import warnings
from collections import Counter
from itertools import pairwise

import pytest
import torch

import workbench
from tests.watching.conftest import strict_watcher, watched  # noqa: F401
from tests.watching.test_resting import (  # noqa: F401
    LATE,
    drive,
    short_opening,
    test_a_nan_is_kept_from_the_weights,
    test_a_simulators_nan_gets_its_step_row_and_column,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def device():
    with torch.device("cuda"):
        yield "cuda"


def waits_in(run):
    """Counts by phase what torch itself knows to be a wait."""
    marks = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(drive, None, lambda *place: marks.append((place, len(heard))))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return Counter({place: end - start for (place, start), (_, end) in pairwise(marks)})


def test_it_adds_one_wait_to_an_update_and_none_to_a_rollout():
    def watching(function, *arguments):
        with workbench.watch():
            function(*arguments)

    plain, own = waits_in(lambda function, *arguments: function(*arguments)), waits_in(watching)
    rested = range(70, LATE + 27)
    assert {own["rollout", at] - plain["rollout", at] for at in rested} == {0}
    assert {own["update", at] - plain["update", at] for at in rested} == {1}
