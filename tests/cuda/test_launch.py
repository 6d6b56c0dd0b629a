import dataclasses

import numpy as np
import pytest
import torch

import workbench
from workbench.auditing.counting import TALLY
from workbench.cuda.devices import choose_device, cpu_backend
from workbench.cuda.launch import Launch
from workbench.cuda.signature import Scalar

SIZES = {"rounds": 2, "threads": 6, "bins": 4}


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (torch.zeros(2, 2, 3, dtype=torch.int64), "actions is torch.int64; expected torch.int32"),
        (torch.zeros(2, 3, 2, dtype=torch.int32), r"shape \[2, 3, 2\]; expected \[2, 2, 3\]"),
        (torch.zeros(2, 2, 6, dtype=torch.int32)[..., ::2], "strided view"),
        (torch.zeros(2, 2, 3, dtype=torch.int32, device="meta"), "on meta; expected cpu"),
    ],
)
def test_every_argument_is_checked_whether_bound_or_passed(actions, message):
    counts = torch.zeros(2, 3, 4, dtype=torch.int64)
    with pytest.raises(ValueError, match=message):
        Launch(TALLY, cpu_backend(), [2, 3], **SIZES)(actions, counts)
    with pytest.raises(ValueError, match=message):
        Launch(TALLY, cpu_backend(), [2, 3], actions=actions, **SIZES)
    assert not counts.any()


def test_tally_counts_strays_apart():
    actions = torch.tensor([[0, 1, 2, 3, -1, 99], [0, 2, 2, 1, -5, 0]], dtype=torch.int32)
    counts = torch.zeros(6, 4, dtype=torch.int64)
    Launch(TALLY, cpu_backend(), [6], **SIZES)(actions, counts)
    assert counts.T.tolist() == [
        [2, 0, 0, 0, 0, 1],
        [0, 1, 0, 1, 0, 0],
        [0, 1, 2, 0, 0, 0],
        [0, 0, 0, 1, 2, 1],
    ]


def test_a_declaration_that_disagrees_with_the_source_does_not_build():
    arguments = (*TALLY.arguments[:2], Scalar("bins", torch.float32), *TALLY.arguments[3:])
    wrong = dataclasses.replace(TALLY, arguments=arguments)
    with pytest.raises(workbench.DeviceError, match="tally does not have its declared signature"):
        Launch(wrong, cpu_backend(), [6], **SIZES)


def test_too_many_items_are_refused():
    with pytest.raises(ValueError, match="the limit is 2,147,483,647"):
        Launch(TALLY, cpu_backend(), [2**16, 2**16], **SIZES)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:", "auto:0", "mps", None])
def test_an_unknown_device_lists_the_known_ones(name):
    with pytest.raises(ValueError, match='"auto", "cpu", "cuda"'):
        choose_device(name)


@pytest.mark.parametrize("bins", [2, 8, 9])
def test_tally_agrees_with_numpy_over_more_rounds_than_a_byte_holds(bins):
    actions = torch.randint(-1, bins + 1, (600, 150), generator=torch.Generator().manual_seed(0))
    actions[:, 0] = 0
    counts = torch.ones(150, bins, dtype=torch.int64)
    Launch(TALLY, cpu_backend(), [150], rounds=600, threads=150, bins=bins)(actions.int(), counts)
    binned = np.where(actions < 0, bins - 1, np.minimum(actions.numpy(), bins - 1))
    assert (counts - 1).tolist() == [np.bincount(own, minlength=bins).tolist() for own in binned.T]
