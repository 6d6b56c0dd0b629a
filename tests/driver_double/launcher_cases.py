"""What only the double can see. test_pycuda.py runs these in a process that has it."""

import pytest
import torch

import workbench
from tests.driver_double import ILLEGAL_ADDRESS
from workbench.cuda import devices

PROBS = torch.ones(300, 3)


def test_a_call_is_one_launch_and_no_wait_and_leaves_no_context_pushed(double):
    sampler = workbench.Sampler(0, "cuda")
    launches = double.counter("launches").value
    for _ in range(10):
        sampler.sample(PROBS)
    assert double.counter("launches").value == launches + 10
    assert double.counter("synchronizations").value == double.torch.synchronizations == 0
    assert double.counter("last_stream").value == double.library.double_stack_depth() == 0
    assert double.torch.waits == []


def test_a_side_stream_and_ours_wait_for_each_other(double, monkeypatch):
    sampler = workbench.Sampler(0, "cuda")
    monkeypatch.setattr(double.torch, "current", double.torch.ExternalStream(77))
    sampler.sample(PROBS)
    ours = double.counter("last_stream").value
    assert ours not in (0, 77)
    assert double.torch.waits == [(ours, 77), (77, ours)]


def test_a_driver_error_is_named_and_nothing_falls_back(double, monkeypatch):
    sampler = workbench.Sampler(0, "cuda")
    monkeypatch.setattr(double.counter("failure"), "value", ILLEGAL_ADDRESS)
    with pytest.raises(workbench.DeviceError, match="illegal memory access"):
        sampler.sample(PROBS)
    assert double.library.double_stack_depth() == 0


def test_auto_leaves_a_gpu_that_fails_its_self_check(double, monkeypatch):
    monkeypatch.setattr(devices, "_open_gpu", devices._open_gpu.__wrapped__)
    monkeypatch.setattr(devices, "KNOWN_WORDS", [0, 0, 0, 0])
    assert "wrong random numbers" in workbench.Sampler(0, "auto").why_not_gpu
    with pytest.raises(workbench.DeviceError, match="wrong random numbers"):
        workbench.Sampler(0, "cuda")
