"""What is timed, and how contenders are timed side by side.

Every contender goes through its public interface, with its own checks on.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from numpy.typing import NDArray
from torch.distributions import Categorical

from workbench.cuda.backend import Backend
from workbench.cuda.devices import cpu_backend
from workbench.cuda.driver.choice import installed_launchers, using_launcher
from workbench.cuda.gpu import GpuBackend
from workbench.envs.registry import make_env
from workbench.samplers.categorical import Sampler
from workbench.timing import peers
from workbench.timing.results import Timing
from workbench.timing.settings import (
    BY_ACTIONS,
    BY_ENVS,
    BY_THREADS,
    CATEGORICAL,
    GYMNASIUM,
    MULTINOMIAL,
    NUMPY_CUMSUM,
    OURS,
    OURS_THROUGH,
    TORCH_CUMSUM,
    UNVALIDATED,
    TimingSettings,
)

READING = "Only reading the input"
_BYTES_PER_PROBABILITY = 40
_Ours = TypeVar("_Ours")

Rivals = tuple[str, ...]
"""Contenders that do the work in the same way. Ours is compared with the fastest of them."""

BATCH_SECONDS = 0.005
ENV_COUNTS = (16, 256, 4096, 65_536)


@dataclass(frozen=True)
class Contender:
    """One implementation of a piece of work, and the device whose clock times it."""

    name: str
    backend: Backend
    call: Callable[[], object]
    seconds: Callable[[Callable[[], object]], float] | None = None
    """Times a batch of calls, in place of the device's clock."""

    def per_call(self, calls: int) -> float:
        call = self.call

        def batch() -> None:
            for _ in range(calls):
                call()

        return (self.seconds or self.backend.seconds)(batch) / calls


@dataclass(frozen=True)
class Case:
    """A piece of work that several contenders do.

    `sweeps` gives its position in each plot that shows it, and `memory` is in bytes.
    """

    work: str
    contenders: Callable[[], list[Contender]]
    memory: int
    sweeps: dict[str, int] = field(default_factory=dict)
    rivals: tuple[Rivals, ...] = ()


def list_cases(settings: TimingSettings, backend: Backend) -> list[Case]:
    cases = _sampler_cases(settings, backend) if settings.samplers else []
    return cases + (_cartpole_cases(settings, backend) if settings.cartpole else [])


def _sampler_cases(settings: TimingSettings, backend: Backend) -> list[Case]:
    million = (1024, 1024, 4)
    larger = itertools.takewhile(
        lambda shape: shape[0] * 4096 <= settings.max_elements,
        ((1024 * 4**n, 1024, 4) for n in itertools.count(1)),
    )
    by_threads = [*((10**n, 4) for n in range(1, 6)), million, *larger]
    by_actions = [(10_000, width) for width in (2, 4, 5, 18, 64, 256)]
    rivals: dict[tuple[int, ...], tuple[Rivals, ...]] = {
        (2, 5, 3): ((CATEGORICAL,),),
        million: ((CATEGORICAL,), (READING,)),
        **dict.fromkeys(
            itertools.product((10_000, 100_000), (4, 5, 18, 64)),
            ((TORCH_CUMSUM, NUMPY_CUMSUM), (peers.JAX_SEARCH, peers.JAX_COUNT)),
        ),
    }
    cases = []
    for shape in dict.fromkeys([(2, 5, 3), *by_threads, *by_actions, *rivals]):
        size = torch.Size(shape).numel()
        sweeps = {BY_THREADS: size // shape[-1]} if shape in by_threads else {}
        sweeps |= {BY_ACTIONS: shape[-1]} if shape in by_actions else {}
        if size <= settings.max_elements:
            work = "Sample " + "×".join(map(str, shape))
            contenders = partial(categorical_samplers, shape, settings, backend)
            memory = size * _BYTES_PER_PROBABILITY
            cases.append(Case(work, contenders, memory, sweeps, rivals.get(shape, ())))
    return cases


def random_table(shape: tuple[int, ...], seed: int) -> NDArray[Any]:
    table = np.random.default_rng(seed).random(shape, dtype=np.float32) + np.float32(0.01)
    return np.asarray(table / table.sum(-1, keepdims=True))


def categorical_samplers(
    shape: tuple[int, ...],
    settings: TimingSettings,
    backend: Backend,
    logits: bool = False,
    masked: bool = False,
) -> list[Contender]:
    """With `logits` or a mask, each also does the work of turning those into probabilities."""
    seed, device = settings.seed, backend.device
    numpy_random, table = np.random.default_rng([seed, 1]), random_table(shape, seed)
    given = torch.from_numpy(np.log(table) if logits else table).to(device)
    mask = torch.ones_like(given, dtype=torch.bool) if masked else None
    column, form = (*shape[:-1], 1), "logits" if logits else "probs"
    samplers = _by_launcher(backend, lambda: Sampler(seed, backend.name))

    def allowed() -> torch.Tensor:
        return given if mask is None else torch.where(mask, given, -torch.inf if logits else 0.0)

    def probs() -> torch.Tensor:
        return allowed().softmax(-1) if logits else allowed()

    def ours(sampler: Sampler) -> torch.Tensor:
        if logits:
            return sampler.sample(logits=given, mask=mask)
        return sampler.sample(given, mask=mask) if masked else sampler.sample(given)

    def categorical(validate: bool) -> object:
        return Categorical(**{form: allowed()}, validate_args=validate).sample()

    def torch_cumsum() -> torch.Tensor:
        sums, uniform = probs().cumsum(-1), torch.rand(column, dtype=given.dtype, device=device)
        return torch.searchsorted(sums, uniform * sums[..., -1:] if masked else uniform)

    def numpy_cumsum() -> object:
        return (table.cumsum(-1) > numpy_random.random(column, dtype=np.float32)).argmax(-1)

    calls: peers.Calls = {
        **{name: partial(ours, sampler) for name, sampler in samplers.items()},
        CATEGORICAL: partial(categorical, True),
        UNVALIDATED: partial(categorical, False),
        MULTINOMIAL: lambda: torch.multinomial(probs().view(-1, shape[-1]), 1),
        TORCH_CUMSUM: torch_cumsum,
        READING: given.sum,
    }
    on_cpu: peers.Calls = {} if logits or masked else {NUMPY_CUMSUM: numpy_cumsum}
    if settings.peers and not settings.has_a_subject:
        on_cpu |= peers.samplers(table, seed)
    return _on(backend, calls) + _on(cpu_backend(), on_cpu)


def launcher_remark(backend: Backend) -> str:
    """Says which launcher our figures are of, if they are a GPU's."""
    if not isinstance(backend, GpuBackend):
        return ""
    others = [f" `{OURS_THROUGH}{name}` is the same kernel." for name in _others(backend)]
    return f"`{OURS}` launches through {backend.launcher_name}.{''.join(others)}"


def _others(backend: GpuBackend) -> list[str]:
    return [name for name in installed_launchers() if name != backend.launcher_name]


def _by_launcher(backend: Backend, make: Callable[[], _Ours]) -> dict[str, _Ours]:
    """Makes our contender, and on a GPU the same again for each other launcher."""
    made = {OURS: make()}
    for name in _others(backend) if isinstance(backend, GpuBackend) else ():
        with using_launcher(name):
            made[OURS_THROUGH + name] = make()
    return made


def _on(backend: Backend, calls: peers.Calls) -> list[Contender]:
    return [Contender(name, backend, call) for name, call in calls.items()]


def _cartpole_cases(settings: TimingSettings, backend: Backend) -> list[Case]:
    rivals = (GYMNASIUM,), (peers.GYMNAX,), (peers.ENVPOOL,)
    return [
        Case(
            f"CartPole step, {num_envs:,} environments",
            partial(_cartpoles, num_envs, settings, backend),
            num_envs * 1000,
            {BY_ENVS: num_envs},
            rivals if num_envs == 4096 else (),
        )
        for num_envs in ENV_COUNTS
        if 4 * num_envs <= max(settings.max_elements, 64)
    ]


def _cartpoles(num_envs: int, settings: TimingSettings, backend: Backend) -> list[Contender]:
    seed = settings.seed
    # Its NumPy implementation, not a loop over single environments.
    theirs = CartPoleVectorEnv(num_envs)
    theirs.reset(seed=seed)
    actions = np.random.default_rng(seed).integers(2, size=(31, num_envs))
    their_actions = itertools.cycle(list(actions))

    def ours() -> Callable[[], object]:
        env = make_env("cartpole", num_envs, seed, backend.name)
        env.reset()
        our_actions = itertools.cycle(torch.from_numpy(actions).int().to(backend.device).unbind())
        return lambda: env.step(next(our_actions))

    return [
        *_on(backend, _by_launcher(backend, ours)),
        Contender(GYMNASIUM, cpu_backend(), lambda: theirs.step(next(their_actions))),
        *_on(cpu_backend(), peers.cartpoles(actions, seed) if settings.peers else {}),
    ]


def measure(contenders: list[Contender], rounds: int) -> Generator[None, None, tuple[Timing, ...]]:
    """Times the contenders, and yields wherever it may be paused.

    The first call, which compiles and loads, is reported apart. A warm-up then sizes a batch.
    Rounds are interleaved, each starting with another contender, so that drift hits all alike.
    """
    first_calls, batch_sizes = [], []
    for contender in contenders:
        first_calls.append(contender.per_call(1))
        calls = 1
        while contender.per_call(calls) * calls < BATCH_SECONDS:
            calls *= 2
        batch_sizes.append(calls)
        yield
    samples: list[list[float]] = [[] for _ in contenders]
    for round_ in range(rounds):
        for turn in range(len(contenders)):
            index = (round_ + turn) % len(contenders)
            samples[index].append(contenders[index].per_call(batch_sizes[index]))
            yield
    return tuple(
        summarise(contender.name, contender.backend.label, seconds, first)
        for contender, seconds, first in zip(contenders, samples, first_calls, strict=True)
    )


def summarise(name: str, device: str, seconds: Sequence[float], first: float) -> Timing:
    low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
    return Timing(name, device, median, low, high, first)
