"""What makes a GPU fast, as far as it shows without one. Spills are in test_gpu_builds.py."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import workbench
from tests.cuda import ptx
from tests.cuda.test_ptx import interpreted, uniform
from workbench.learn.learner import learner_type
from workbench.learn.presets import settings_from
from workbench.learn.returns import advantages

SECTOR, WARP = 32, 32


def sectors_fetched(monkeypatch, work):
    """Over the fewest that could hold the bytes: summed by instruction, and by warp."""
    access, loads = ptx.Grid._access, []

    def recorded(grid, operand, kind, value=None):
        addresses = grid._address(operand)
        for warp in np.unique(grid._on // WARP) if value is None else ():
            own = np.unique(addresses[grid._on // WARP == warp])
            if len(own) > 1:  # Else it is one broadcast.
                loads.append((warp, own, kind.itemsize))
        return access(grid, operand, kind, value)

    def ratio(groups):
        fetched = least = 0
        for group in groups:
            read = np.unique([b for _, at, size in group for b in (at[:, None] + range(size)).flat])
            fetched, least = fetched + len(np.unique(read // SECTOR)), least + len(read) / SECTOR
        return fetched / least

    monkeypatch.setattr(ptx.Grid, "_access", recorded)
    with interpreted() as backend:
        work(backend)
    by_warp = [[load for load in loads if load[0] == warp] for warp in {load[0] for load in loads}]
    return ratio([load] for load in loads), ratio(by_warp)


def sample(rows, width):
    return lambda _: workbench.Sampler(0, "cpu").sample(uniform(rows, width))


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
def test_each_load_is_coalesced(monkeypatch, work):
    assert sectors_fetched(monkeypatch, work) == (1, 1)


@pytest.mark.parametrize(("width", "each"), [(5, 5), (64, 8)])
def test_narrow_rows_are_strided_but_a_warp_uses_all_that_it_fetches(monkeypatch, width, each):
    assert sectors_fetched(monkeypatch, sample(64, width)) == (each, 1)


class HostWaits(TorchFunctionMode):
    """Calls that would make the host wait for a GPU, and so could not be captured in a graph."""

    READS = ("tolist", "numpy", "cpu", "__array__")
    OPERATIONS = ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")
    UPLOADS = ("lift_fresh",)

    def __init__(self):
        super().__init__()
        self.seen = seen = set()

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                indices = args[1] if name in ("index", "index_put_") else ()
                by_mask = any(i is not None and i.dtype is torch.bool for i in indices)
                if by_mask or name in HostWaits.OPERATIONS + HostWaits.UPLOADS:
                    seen.add(name)
                return func(*args, **(kwargs or {}))

        self.operations = Operations()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen |= {getattr(func, "__name__", "")} & {*self.READS}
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
    assert waits_in_a_rollout(preset=preset, normalise=True) == set()


def test_the_checks_of_another_sampler_do_wait():
    assert waits_in_a_rollout(sampler="plain")
