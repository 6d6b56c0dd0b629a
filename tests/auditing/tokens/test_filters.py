"""The target of a sampler of tokens, against a plain version of the filters."""

import itertools

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SEEDED
from workbench.auditing.tokens.filters import Filters, Ranked, Target


def plainly(logits, filters, order):
    """Applies the filters one after another, and renormalises after each."""
    probs = scipy.special.softmax(logits / filters.temperature)
    for name in order:
        keep = {
            "top-k": np.arange(len(probs)) < (filters.top_k or len(probs)),
            "top-p": (probs.cumsum() - probs < filters.top_p) | (filters.top_p == 1),
            "min-p": probs >= filters.min_p * probs[0],
        }[name]
        probs = probs * keep / (probs * keep).sum()
    return probs


def target_of(logits, eps=0.0, **options):
    return Target(Ranked(np.array([logits], dtype=float), eps), Filters(**options))


@SEEDED
@given(
    logits=st.lists(st.integers(-60, 60).map(lambda n: n / 10), min_size=2, max_size=12),
    filters=st.builds(
        Filters,
        st.sampled_from([0.3, 1.0, 2.0]),
        st.integers(0, 6),
        st.sampled_from([0.2, 0.5, 0.9, 1.0]),
        st.sampled_from([0.0, 0.05, 0.5]),
    ),
    order=st.sampled_from(list(itertools.permutations(["top-k", "top-p", "min-p"]))),
)
def test_every_order_of_the_filters_lies_within_a_sound_target(logits, filters, order):
    row, ranks = np.sort(logits)[::-1], np.arange(len(logits))
    probs = plainly(row, filters, order)
    ranges = (Target(Ranked(row[None], 0), o).shares(ranks, ranks + 1) for o in filters.orders())
    assert any(((low - 1e-12 <= probs) & (probs <= high + 1e-12)).all() for low, high in ranges)


def test_a_target_without_ties_is_exact():
    target, ranks = target_of(np.log([0.5, 0.3, 0.15, 0.05]), top_p=0.7), np.arange(4)
    for bound in target.shares(ranks, ranks + 1):
        assert bound[0] == pytest.approx([0.625, 0.375, 0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("logits", "options", "counts"),
    [
        ([2, 1, 1, 1, 0], {"top_k": 2}, (1, 2, 4)),
        ([2, 1, 1, 1, 0], {"top_k": 4}, (4, 4, 4)),
        ([0, -1, -np.inf], {"top_k": 3}, (2, 2, 2)),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.8}, (2, 2, 3)),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.795}, (2, 2, 2)),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.795, "eps": 2**-7}, (2, 2, 3)),
        (np.log([0.5, 0.25, 0.2]), {"min_p": 0.5}, (1, 1, 2)),
    ],
)
def test_only_ties_and_rounding_leave_a_cut_off_open(logits, options, counts):
    target = target_of(logits, **options)
    assert (target.sure.item(), target.least.item(), target.most.item()) == counts
