"""What makes a GPU fast, as far as it shows without one. Spills are in test_gpu_builds.py."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import workbench
from tests.cuda import ptx
from tests.cuda.test_ptx import SHORT_ROWS, interpreted, shifted, uniform
from tests.learn import card_double
from workbench.cuda.gpu_layout import gpu_layout
from workbench.cuda.nvrtc import compile_cubin
from workbench.learn.learner import learner_type
from workbench.learn.presets import settings_from
from workbench.learn.returns import advantages
from workbench.samplers.categorical import categorical_kernel

SECTOR, WARP, BANKS = 32, 32, 32


def accesses_in(work, *actions):
    """Each warp's part of each such instruction, as its addresses by thread, and their width."""
    with interpreted() as backend:
        work(backend)
    for action, threads, addresses, width in backend.accesses:
        for warp in np.unique(threads // WARP) if action in actions else ():
            own = threads // WARP == warp
            yield (
                dict(zip((threads[own] % WARP).tolist(), addresses[own].tolist(), strict=True)),
                width,
            )


def sectors_fetched(work):
    """Over the fewest that could hold the bytes, with each instruction counted on its own."""
    fetched = least = 0
    for addresses, width in accesses_in(work, "ld.global"):
        if len(distinct := set(addresses.values())) > 1:  # Else it is one broadcast.
            fetched += len({address // SECTOR for address in distinct})
            least += len(distinct) * width / SECTOR
    return fetched / least


def bank_passes(work):
    """Over those that shared memory needs without conflicts. One pass serves 128 bytes."""
    passes = []
    for addresses, width in accesses_in(work, "ld.shared", "st.shared"):
        together = WARP // max(1, width // 4)
        for first in range(0, WARP, together):
            served = [addresses[n] for n in range(first, first + together) if n in addresses]
            words = {(address + byte) // 4 for address in served for byte in range(0, width, 4)}
            passes += [max(Counter(word % BANKS for word in words).values())] if words else []
    return sum(passes) / len(passes)


def sample(rows, width, dtype=torch.float32, masked=False, by=0):
    probs = shifted(uniform(rows, width).to(dtype), by)
    return lambda _: workbench.Sampler(0, "cpu").sample(probs, mask=probs >= 0 if masked else None)


def step(name, actions):
    def work(_):
        env = workbench.make_env(name, 64, 0, "cpu")
        env.reset()
        env.step(actions)

    return work


@pytest.mark.parametrize(
    "work",
    [
        sample(3, 1024),
        step("cartpole", torch.ones(64, dtype=torch.int32)),
        step("catch", torch.ones(64, dtype=torch.int32)),
        step("wall", torch.ones(64, 1)),
        lambda backend: advantages(backend, *uniform(3, 4, 64), *uniform(2, 4, 64) < 0, 0.9, 0.9),
    ],
)
def test_each_load_is_coalesced(work):
    assert sectors_fetched(work) == 1


@pytest.mark.parametrize(("width", "dtype", "masked"), SHORT_ROWS)
def test_short_rows_are_coalesced_and_meet_in_no_bank(width, dtype, masked):
    assert sectors_fetched(work := sample(128, width, dtype, masked)) == 1
    # A mask whose width is no multiple of 4 is read by the byte, and some of those do meet.
    assert bank_passes(work) <= (1.3 if masked and width % 4 else 1)


def test_rows_that_are_ragged_or_not_aligned_are_coalesced_too():
    assert sectors_fetched(sample(31, 64)) == 1
    assert sectors_fetched(sample(128, 4, by=1)) == 5 / 4


def test_the_measures_notice_strided_rows_and_conflicts():
    def unpadded(backend):
        threads = np.arange(WARP)
        backend.accesses.append(ptx.Access("ld.shared", threads, 256 * threads, 16))
        backend.accesses.append(ptx.Access("ld.global", threads, 256 * threads, 4))

    assert (sectors_fetched(unpadded), bank_passes(unpadded)) == (8, 8)


@pytest.mark.parametrize("width", [4, 64])
def test_a_multiprocessor_can_have_enough_rows_under_way(width):
    """At 4.8 TB/s and 0.8 µs for a load, each of an H200's 132 needs 29 KB. Thrice that fits."""
    pytest.importorskip("cuda.bindings")
    kernel = categorical_kernel(width)
    layout, (_, log) = gpu_layout(kernel), compile_cubin(kernel, "sm_90", "--ptxas-options=-v")
    registers, shared = (int(re.search(rf"(\d+) {x}", log)[1]) for x in ("registers", "bytes smem"))
    by_registers = 65_536 // (-(-registers // 8) * 8 * layout.block)
    blocks = min(by_registers, 228 * 1024 // (shared + 1024), 2048 // layout.block)
    assert blocks * layout.block // WARP * layout.tile * width * 4 >= 3 * 29_000


class HostWaits(TorchFunctionMode):
    """Calls that would make the host wait for a GPU, and so could not be captured in a graph."""

    READS = ("tolist", "numpy", "cpu", "__array__")
    OPERATIONS = ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")
    UPLOADS = ("lift_fresh",)

    def __init__(self):
        super().__init__()
        self.seen = seen = []

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                indices = args[1] if name in ("index", "index_put_") else ()
                by_mask = any(i is not None and i.dtype is torch.bool for i in indices)
                if by_mask or name in HostWaits.OPERATIONS + HostWaits.UPLOADS:
                    seen.append(name)
                return func(*args, **(kwargs or {}))

        self.operations = Operations()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += {getattr(func, "__name__", "")} & {*self.READS}
        return func(*args, **(kwargs or {}))


def waits_in_a_rollout(**values):
    settings = settings_from({"device": "cpu", "num_envs": 4, **values})
    learner = learner_type(type(settings))(settings)
    learner.play()
    with HostWaits() as waits, waits.operations:
        assert len(list(learner.runner.unchecked_steps(8))) == 8
    return waits.seen


@pytest.mark.parametrize("preset", ["cartpole", "tag-grid", "tag-continuous", "rbc-curriculum"])
def test_the_host_waits_for_nothing_inside_a_rollout(preset):
    assert waits_in_a_rollout(preset=preset, normalise=True) == []


def test_the_checks_of_another_sampler_do_wait():
    assert waits_in_a_rollout(sampler="plain")


def test_an_iteration_launches_and_waits_as_seldom_however_long_it_is(monkeypatch):
    card = card_double.install(monkeypatch)
    for values in ({}, {"rollout_steps": 5, "epochs": 1}):
        settings = settings_from({"device": "cpu", "num_envs": 4, **values})
        learner = learner_type(type(settings))(settings)
        learner.iterate(), learner.iterate()
        card.launches = card.waits = 0
        with HostWaits() as waits, waits.operations:
            learner.iterate()
        # The ended episodes and their returns, the audit's sums, finiteness, and the metrics.
        reads = ["index", "cpu", "numpy", "tolist", "_local_scalar_dense", "tolist"]
        assert sorted(waits.seen) == sorted(reads)
        assert (card.launches, card.waits) == (2, 2)  # returns and advantages; two checks of faults
