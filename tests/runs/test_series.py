import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SEEDED
from workbench.runs.series import ThinnedSeries


def thin(values, **options):
    series = ThinnedSeries(**options)
    for step, value in enumerate(values):
        series.add(step, value)
    return series


def test_a_long_curve_keeps_its_spikes_and_marks_in_bounded_memory():
    values = np.random.default_rng(0).random(300_000)
    values[[1234, 77_777, 200_001, 250_000]] = 50, -50, math.nan, -math.inf
    series = thin(values.tolist())
    assert len(series.points()) <= 801
    assert {(1234, 50), (77_777, -50), (299_999, values[-1])} <= set(series.points())
    assert str(series.marks()) == "[(200001, nan, 1), (250000, -inf, 1)]"


@SEEDED
@given(st.lists(st.floats(), max_size=200))
def test_no_extreme_and_no_nonfinite_point_is_lost(values):
    series = thin(values, buckets=4)
    finite = [value for value in values if math.isfinite(value)]
    kept = [value for _, value in series.points()]
    assert (min(kept, default=0), max(kept, default=0)) == (
        min(finite, default=0),
        max(finite, default=0),
    )
    assert sum(count for *_, count in series.marks()) == len(values) - len(finite)
    assert all(values[step] == value for step, value in series.points())
