import ctypes
import dataclasses
import time

import numpy as np
import pytest
import torch

import workbench
from tests.support import wait_until
from workbench.auditing.counting import TALLY
from workbench.cuda import cpu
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


def test_a_kernel_leaves_threads_that_keep_it_waiting_and_tries_them_again_later(monkeypatch):
    tiles_type = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    loops = []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3, tiles_type, ctypes.c_void_p)
    def late_threads(begin, end, _, tiles, context):
        loops.append(time.sleep(0.02))
        tiles(begin, end, context)
        return 0

    address = ctypes.cast(late_threads, ctypes.c_void_p).value
    monkeypatch.setattr(cpu, "_torch_parallel_for", lambda: address)
    sampler, probs = workbench.Sampler(0, "cpu"), torch.ones(100_000, 4)
    drawn = []
    wait_until(lambda: drawn.extend(sampler.sample(probs) for _ in range(9)) or len(loops) > 1)
    assert len(loops) < len(drawn) / 2
    monkeypatch.undo()
    plain = workbench.Sampler(0, "cpu")
    assert all(torch.equal(actions, plain.sample(probs)) for actions in drawn)


def test_joined_launches_decline_before_any_runs_and_follow_a_shared_tensor():
    actions, counts = torch.zeros(2, 6, dtype=torch.int32), torch.zeros(6, 4, dtype=torch.int64)
    both = Launch.in_turn([Launch(TALLY, cpu_backend(), [6], counts=counts, **SIZES)] * 2)
    for wrong in (actions.long(), actions[:1], actions.T.contiguous().T, actions.numpy(), None):
        assert both(actions, wrong) is None
    assert not counts.any()
    counts.share_memory_()
    assert both(actions, actions + 1) == (None,)
    assert counts.tolist() == [[2, 2, 0, 0]] * 6
