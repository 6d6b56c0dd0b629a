"""The PTX that NVRTC makes of each built-in kernel gives the CPU build's results, bit for bit."""

import contextlib
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench
from tests.cuda import ptx
from tests.cuda.test_gpu_builds import KERNELS
from tests.envs.episodes import KERNEL_ENVS, episodes
from tests.envs.own import doors
from workbench.auditing.counting import ActionCounts
from workbench.cuda import devices
from workbench.cuda.backend import NO_FAULT
from workbench.cuda.cpu import CpuBackend
from workbench.cuda.entry import ENTRY
from workbench.cuda.gpu_layout import gpu_layout
from workbench.cuda.launch import Control, Launch
from workbench.cuda.nvrtc import compile_kernel
from workbench.envs.kernel.guards import take_kernel
from workbench.learn.returns import advantages, finished_returns
from workbench.samplers.catalogue import BROKEN, PLAIN
from workbench.samplers.categorical import categorical_kernel
from workbench.samplers.gallery import GallerySampler
from workbench.samplers.gaussian import SQUASHES

BLOCK, ROWS = 32, 150  # several blocks, and the last is not full
MOST_BLOCKS = 3  # so that they take several turns
# Each width of a piece, with and without padding, and with one row for a thread or four.
SHORT_ROWS = [
    *((width, torch.float32, False) for width in (1, 4, 64)),
    *((width, torch.float32, True) for width in (2, 8, 18)),
    (3, torch.float64, False),
    (20, torch.float64, True),
]
TYPES = {"q": np.int64, "P": np.int64, "i": np.int32, "f": np.float32}


@functools.cache
def entries_of(kernel):
    pytest.importorskip("cuda.bindings")
    return ptx.parse(compile_kernel(kernel, "sm_75").ptx)


class InterpretedBackend(CpuBackend):
    """Launches as the GPU backend does. It reports faults at once, as the CPU does."""

    thread_per_item = True

    def __init__(self):
        super().__init__()
        self.tensors, self.executed, self.accesses = {}, set(), []
        self._mailbox = torch.full((2,), NO_FAULT)

    def runner(self, kernel, count):
        def run(count, control, *values):
            self.executed.add(kernel)
            layout = gpu_layout(kernel)
            layout = layout if layout.is_staged else layout._replace(block=BLOCK)
            values = (count, control, *values)
            arguments = [TYPES[c](value) for c, value in zip(kernel.format, values, strict=True)]
            spans = [(at, self.tensors[at].nbytes) for at in values if at in self.tensors]
            spans.append((self._mailbox.data_ptr(), self._mailbox.nbytes))
            grid = ptx.Grid(min(layout.blocks(count), MOST_BLOCKS), layout.block, arguments, spans)
            grid.run(*entries_of(kernel)[ENTRY])
            self.accesses += grid.accesses
            fault, self._mailbox[0] = int(self._mailbox[0]), NO_FAULT
            return fault

        return run

    def new_mailbox(self):
        return self._mailbox


@contextlib.contextmanager
def interpreted():
    backend, address_of = InterpretedBackend(), torch.Tensor.data_ptr

    def remembered(tensor):
        backend.tensors[address_of(tensor)] = tensor
        return address_of(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "cpu_backend", lambda: backend)
        patch.setattr(torch.Tensor, "data_ptr", remembered)
        yield backend


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def categorical(backend):
    sampler = workbench.Sampler(2**63 + 5, "cpu")
    yield from (sampler.sample(uniform(ROWS, width)) for width in (1, 64, 1200))
    for width in (5, 70):
        rows = uniform(ROWS, width)
        mask = rows >= rows.median(-1, keepdim=True).values
        yield sampler.sample(rows**8)
        yield sampler.sample(logits=30 * rows, mask=mask)
        yield sampler.sample(rows, temperature=0.7)
        yield sampler.sample(rows, argmax=True)
        yield sampler.sample(rows.double(), temperature=2.0, mask=mask)
        yield sampler.sample(logits=rows.double())


def gaussian(backend):
    mean, log_std = 6 * uniform(2, ROWS, 3) - 4
    for squash in SQUASHES:
        for theta in (None, 0.15):
            sampler = workbench.GaussianSampler(3, "cpu", squash=squash, theta=theta)
            yield from (*sampler.sample(mean, log_std), *sampler.sample(mean, log_std))


def gallery(backend):
    for name in (PLAIN, *BROKEN):
        sampler = GallerySampler(name, backend, 4)
        yield from (*sampler.sample(uniform(5, 30, 4) / 4), *sampler.sample(uniform(5, 30, 4)))


def catch(backend):
    env = workbench.make_env("catch", ROWS, 2, "cpu", noise=0.3)
    yield env.reset()[0]
    for step, noise in enumerate(uniform(11, ROWS)):
        *results, info = env.step((3 * noise).to(torch.int32 if step % 2 else torch.int64))
        yield from (*results, info["final_obs"])


def cartpole(backend):
    env = workbench.make_env("cartpole", ROWS, 2, "cpu")
    yield env.reset()[0]
    for step, noise in enumerate(uniform(30, ROWS)):
        yield from env.step((noise > 0.3).to(torch.int32 if step % 2 else torch.int64))[:4]


def wall(backend):
    env = workbench.make_env("wall", ROWS, 2, "cpu", max_episode_steps=3)
    yield env.reset()[0]
    for noise in uniform(4, ROWS, 1):
        *results, info = env.step(0.8 + 0.4 * noise)
        yield from (*results, info["final_obs"])


def actions(backend):
    for dtype, shape in ((torch.int32, (1,)), (torch.int64, (12,))):
        taken, control = torch.empty(shape, dtype=torch.int32), Control(backend, 0, 0)
        sizes = torch.full(shape, 7, dtype=torch.int32)
        launch = Launch(take_kernel(dtype, shape[0], shape), backend, [1], control)
        yield torch.tensor(launch((9 * uniform(*shape)).to(dtype), sizes, taken) or ())
        yield taken


def many_agents(backend):
    """A GPU runs each of their functions as a launch of its own."""
    for name, options in KERNEL_ENVS.items():
        yield from episodes(workbench.make_env(name, 3, 0, "cpu", **options), steps=4)
    with tempfile.TemporaryDirectory() as folder:
        yield from episodes(doors(Path(folder))(), steps=6)


def reductions(backend):
    rewards, values, following, ends = uniform(4, 16, ROWS)
    yield advantages(backend, rewards, values, following, ends < 0.1, ends > 0.9, 0.99, 0.95)
    yield finished_returns(backend, rewards, ends < 0.2, torch.ones(ROWS))
    counts = ActionCounts(backend, 5, 30, 4)
    counts.add((7 * uniform(9, 5, 30)).int() - 1)
    yield from map(torch.tensor, counts.read())
    yield torch.tensor(devices.random_words(backend, ROWS, seed=7, counter=2**32 + 1))


SCENARIOS = [
    categorical,
    gaussian,
    gallery,
    cartpole,
    catch,
    wall,
    actions,
    many_agents,
    reductions,
]


def test_every_kernel_gives_the_cpus_results():
    """A kernel that joins KERNELS needs a scenario here."""
    expected = [list(scenario(devices.cpu_backend())) for scenario in SCENARIOS]
    with interpreted() as backend:
        for scenario, results in zip(SCENARIOS, expected, strict=True):
            for number, pair in enumerate(zip(scenario(backend), results, strict=True)):
                got, wanted = (tensor.numpy().tobytes() for tensor in pair)
                assert got == wanted, f"result {number} of {scenario.__name__}"
    assert [kernel for kernel in KERNELS if kernel not in backend.executed] == []


def shifted(tensor, by):
    """A copy that begins so many elements past an aligned address."""
    return torch.cat([tensor.new_zeros(by), tensor.flatten()])[by:].view_as(tensor)


@pytest.mark.parametrize(("width", "dtype", "masked"), SHORT_ROWS)
def test_short_rows_draw_as_on_the_cpu(width, dtype, masked):
    """In several turns, and in tiles that are whole, ragged, and not aligned."""

    def draws():
        sampler = workbench.Sampler(7, "cpu")
        for count, by, mask_by in ((1, 0, 0), (turn + 161, 0, 0), (161, 1, 0), (128, 0, 3)):
            rows = uniform(count, width).to(dtype)
            mask = shifted(rows >= rows.median(-1, keepdim=True).values, mask_by)
            yield sampler.sample(shifted(rows, by), mask=mask if masked else None).tolist()

    layout = gpu_layout(categorical_kernel(width, dtype, masked=masked))
    turn = MOST_BLOCKS * layout.block // layout.team * layout.tile
    expected = list(draws())
    with interpreted():
        assert list(draws()) == expected


@pytest.mark.parametrize("barrier", [0, 1])
def test_staged_rows_need_both_of_their_barriers(monkeypatch, barrier):
    entries = entries_of(categorical_kernel(64))
    code, labels = entries[ENTRY]
    place = [at for at, line in enumerate(code) if line[1] == "bar.warp.sync"][barrier]
    without = [*code[:place], (None, "membar.gl", []), *code[place + 1 :]]
    monkeypatch.setitem(entries, ENTRY, (without, labels))
    with pytest.raises(ptx.PtxError, match="race"):
        test_short_rows_draw_as_on_the_cpu(64, torch.float32, False)


def test_the_first_invalid_row_is_reported():
    rows = uniform(ROWS, 5)
    rows[[70, 102, 140], 2] = torch.nan  # One thread has the first two.
    with interpreted(), pytest.raises(workbench.WorkbenchError, match=r"\b70\b"):
        workbench.Sampler(0, "cpu").sample(rows)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("setp.ge.s64", "setp.gt.s64", "outside every tensor"), ("add.s64", "addc.s64", "unknown")],
)
def test_the_interpreter_notices_a_stray_store_and_an_unknown_opcode(
    monkeypatch, old, new, message
):
    entries = entries_of(devices.RANDOM_WORDS)
    code, labels = entries[ENTRY]
    changed = [(guard, new if op == old else op, rest) for guard, op, rest in code]
    monkeypatch.setitem(entries, ENTRY, (changed, labels))
    with interpreted() as backend, pytest.raises(ptx.PtxError, match=message):
        devices.random_words(backend, ROWS)
