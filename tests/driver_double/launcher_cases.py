"""What only the double can see. test_launchers.py runs these in a process that has it."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

import workbench
from tests.auditing.kernels.support import USES_THE_LAST_SHARED_WORDS, sampler_for
from tests.driver_double import ILLEGAL_ADDRESS
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.cuda import devices, plain_gpu
from workbench.cuda.driver import choice
from workbench.cuda.driver.library import LAUNCH_OUT_OF_RESOURCES, DriverError
from workbench.doctor.diagnosis import examine

PROBS = torch.ones(300, 3)
ROWS = {"probs": np.full((3, 32, 4), 0.25)}
TORCHS_STREAM = 0x7E00_0000_0077  # more than 32 bits

with_each = pytest.mark.parametrize("launcher", [*choice.PACKAGES, choice.CTYPES], indirect=True)


def one_launch(launcher):
    calls = {"cuCtxGetCurrent": 1, "cuLaunchKernel": 1}
    return calls | {"cuFuncSetBlockShape": 1} if launcher == choice.PYCUDA else calls


def warm_sampler(double, device="cuda"):
    sampler = workbench.Sampler(0, device)
    sampler.sample(PROBS)
    double.calls()
    return sampler


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.fixture
def fresh_cards(monkeypatch):
    monkeypatch.setattr(devices, "_open_gpu", functools.cache(devices._open_gpu.__wrapped__))


@pytest.fixture
def own_kernel():
    source = USES_THE_LAST_SHARED_WORDS.replace("BYTES", "1024")
    with closing(sampler_for(source=source, device="cuda")) as sampler:
        yield sampler


@with_each
@pytest.mark.parametrize("rows", [0, 10, 300])
def test_a_call_is_one_launch_without_a_push_or_a_wait(double, launcher, rows):
    sampler, double.torch.waits, double.torch.synchronizations = warm_sampler(double), [], 0
    sampler.sample(PROBS[:rows])
    assert double.calls() == one_launch(launcher)
    assert double.counter("last_stream").value == double.torch.synchronizations == 0
    assert double.torch.waits == []


@with_each
def test_a_step_of_cartpole_is_one_launch(double, launcher):
    env, actions = workbench.make_env("cartpole", 600, 0, "cuda"), torch.ones(600).int()
    env.reset()
    env.step(actions)
    double.calls()
    env.step(actions)
    assert double.calls() == one_launch(launcher)


@with_each
def test_a_huge_launch_has_few_blocks(double, monkeypatch):
    sampler = warm_sampler(double)
    monkeypatch.setattr(double.counter("idle"), "value", 1)
    sampler.sample(torch.empty(2**24, 3))
    assert double.counter("last_blocks").value == 4096


@with_each
def test_a_side_stream_is_launched_on_or_else_spliced(double, launcher, monkeypatch):
    sampler, used = warm_sampler(double), []
    monkeypatch.setattr(double.torch, "current", double.torch.ExternalStream(TORCHS_STREAM))
    for capturing in (False, True):
        monkeypatch.setattr(double.torch, "capturing", capturing)
        double.torch.waits = []
        sampler.sample(PROBS)
        assert double.calls() == one_launch(launcher)
        used.append(ours := double.counter("last_stream").value)
        spliced = [(ours, TORCHS_STREAM), (TORCHS_STREAM, ours)]
        assert double.torch.waits == (spliced if launcher == choice.PYCUDA else [])
    if launcher == choice.PYCUDA:
        assert len({0, TORCHS_STREAM, *used}) == 4, "a capture must not take in other threads' work"
    else:
        assert used == [TORCHS_STREAM] * 2


@with_each
def test_a_new_thread_takes_the_context_once(double, launcher):
    sampler = warm_sampler(double)

    def twice():
        return [(sampler.sample(PROBS), double.calls())[1] for _ in range(2)]

    first, second = on_a_new_thread(twice)
    assert (first["cuCtxSetCurrent"], "cuCtxPushCurrent" in first) == (1, False)
    assert second == one_launch(launcher)


@with_each
def test_a_launch_on_another_card_leaves_the_threads_card_alone(double):
    first, second = warm_sampler(double), warm_sampler(double, "cuda:1")
    assert torch.equal(first.sample(PROBS), second.sample(PROBS))
    assert (double.library.double_current_card(), double.library.double_stack_depth()) == (0, 1)
    after = on_a_new_thread(lambda: (second.sample(PROBS), double.library.double_stack_depth()))
    assert after[1] == 0


@with_each
def test_threads_that_share_a_sampler_keep_their_own_arguments(double):
    sampler = warm_sampler(double)

    def draws_only(action):
        probs = torch.eye(3)[action].repeat(300, 1)
        return all((sampler.sample(probs) == action).all() for _ in range(300))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(draws_only, range(3)))
    assert sampler.state_dict()["counter"] == 901


@with_each
@pytest.mark.parametrize("code", [1, 2, 100, 201, ILLEGAL_ADDRESS, LAUNCH_OUT_OF_RESOURCES, 999])
def test_a_driver_error_keeps_its_code_and_nothing_falls_back(double, monkeypatch, code):
    sampler = warm_sampler(double, "cuda:1")
    depth = double.library.double_stack_depth()
    monkeypatch.setattr(double.counter("failure"), "value", code)
    with pytest.raises(DriverError, match=f"cuLaunchKernel: the double's trouble {code} ") as error:
        sampler.sample(PROBS)
    assert (error.value.code, double.library.double_stack_depth()) == (code, depth)


@with_each
@pytest.mark.parametrize(
    ("code", "kind"), [(LAUNCH_OUT_OF_RESOURCES, "gpu-refused"), (ILLEGAL_ADDRESS, "gpu")]
)
def test_a_users_kernel_is_judged_by_the_errors_code(double, monkeypatch, own_kernel, code, kind):
    own_kernel.draw(ROWS, 1)
    modules = double.counter("modules").value
    monkeypatch.setattr(double.counter("failure"), "value", code)
    with pytest.raises(KernelFaultError, match=f"CUDA error {code}") as fault:
        own_kernel.draw(ROWS, 1)
    assert fault.value.kind == kind
    own_kernel.close()
    assert double.counter("modules").value == modules - 1


@pytest.mark.parametrize("crashed", [True, False])
def test_an_error_of_torchs_is_the_kernels_only_if_the_driver_says_so(
    double, monkeypatch, own_kernel, crashed
):
    def copy_fails(machine):
        monkeypatch.setattr(double.counter("failure"), "value", ILLEGAL_ADDRESS * crashed)
        raise RuntimeError("any words")

    monkeypatch.setattr(plain_gpu.PlainGpu, "_stray_write", copy_fails)
    expected = (KernelFaultError, "CUDA error 700") if crashed else (RuntimeError, "any words")
    with pytest.raises(expected[0], match=expected[1]):
        own_kernel.draw(ROWS, 1)


@with_each
@pytest.mark.parametrize(("shared", "opts_in"), [("", False), (48_152, False), (48_156, True)])
def test_static_shared_memory_counts_towards_opting_in(double, monkeypatch, shared, opts_in):
    monkeypatch.setattr(double.counter("static_shared"), "value", 1000)
    source = USES_THE_LAST_SHARED_WORDS.replace("BYTES", "1024")
    double.calls()
    with closing(sampler_for(source=source, device="cuda", shared=shared)) as sampler:
        sampler.draw(ROWS, 2)
    assert double.calls().get("cuFuncSetAttribute", 0) == opts_in
    assert double.counter("last_shared").value == (shared or 48_152)


def test_the_cards_limit_holds_without_the_emulator(double):
    source = USES_THE_LAST_SHARED_WORDS.replace("BYTES", "(1024 + clock64() * 0)")
    with closing(sampler_for(source=source, device="cuda", shared=2**33)) as sampler:
        with pytest.raises(KernelFaultError, match="can opt in to at most 101,376"):
            sampler.draw(ROWS, 1)
        assert "clock64" in sampler.why_not_emulated


@pytest.fixture
def without(monkeypatch):
    """Makes packages fail to import, as if they were not installed."""

    def hide(*packages):
        for package in packages:
            monkeypatch.setitem(sys.modules, package, None)
        for module in ("with_pycuda", "with_bindings"):
            monkeypatch.delitem(sys.modules, f"workbench.cuda.driver.{module}", raising=False)
        monkeypatch.setattr(
            choice, "try_launcher", functools.cache(choice.try_launcher.__wrapped__)
        )

    return hide


@pytest.mark.parametrize(
    ("hidden", "serves"), [(["pycuda"], "cuda-bindings"), (["pycuda", "cuda"], "ctypes")]
)
def test_the_first_launcher_that_loads_serves(without, hidden, serves):
    assert examine("cuda").data["launcher"] == "PyCUDA"
    without(*hidden)
    report = examine("cuda")
    assert (report.verdict, report.findings, report.data["launcher"]) == ("pass", [], serves)
    assert report.data["installed"]["Launcher"] == serves
    assert "PyCUDA did not load" in report.data["installed"]["PyCUDA"]


def test_bindings_of_a_later_cuda_than_the_drivers_are_passed_over(double, monkeypatch, without):
    without("pycuda")
    monkeypatch.setattr(double.counter("version"), "value", 11_080)
    assert choice.chosen_launcher().name == "ctypes"


def test_a_launcher_that_was_asked_for_is_never_replaced(monkeypatch, without):
    without("pycuda")
    monkeypatch.setenv(choice.VARIABLE, "pycuda")
    assert [finding.code for finding in examine("cuda").findings] == ["device.no-pycuda"]
    monkeypatch.setenv(choice.VARIABLE, "cupy")
    with pytest.raises(workbench.WorkbenchError, match="auto, pycuda, cuda-bindings, ctypes"):
        workbench.Sampler(0, "auto")


def test_the_gpu_needs_no_host_compiler(monkeypatch, fresh_cards):
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = examine("cuda")
    assert (report.device, list(report.data["self_check"].values())) == ("cuda", ["ok", "ok"])
    assert workbench.audit("workbench", draws=300_000, device="cuda").device == "cuda"


def test_an_old_card_or_driver_is_refused(double, monkeypatch, fresh_cards):
    monkeypatch.setattr(double.counter("capability"), "value", 52)
    with pytest.raises(workbench.DeviceError, match=r"capability 5\.2, and the kernels need 6\.0"):
        workbench.Sampler(0, "cuda")
    monkeypatch.setattr(double.counter("version"), "value", 11_080)
    with pytest.raises(workbench.DeviceError, match="driver is too old for CUDA 12"):
        workbench.Sampler(0, "cuda")


def test_auto_leaves_a_gpu_that_fails_its_self_check(monkeypatch, fresh_cards):
    monkeypatch.setattr(devices, "KNOWN_WORDS", [0, 0, 0, 0])
    assert "wrong random numbers" in workbench.Sampler(0, "auto").why_not_gpu
    with pytest.raises(workbench.DeviceError, match="wrong random numbers"):
        workbench.Sampler(0, "cuda")
