"""An environment in a contest. It and its rivals are all played alike, with random actions."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import psutil
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector.utils import batch_space

from workbench.cuda.backend import Backend
from workbench.cuda.devices import cpu_backend
from workbench.cuda.memory import memory_limit
from workbench.envs.foreign import ForeignEnv
from workbench.envs.masks import allowed_actions
from workbench.envs.opening import factory_for
from workbench.envs.registry import make_env
from workbench.timing.cases import ENV_COUNTS, Contender
from workbench.timing.contest.entrant import Entrant, UntimedError
from workbench.timing.contest.standing import Size, Standing
from workbench.timing.settings import GYMNASIUM, OURS, TimingSettings

_COUNTS = {"num_envs", "n_envs"}
_OFFERED = {*_COUNTS, "seed", "device"}
_MAKING_SECONDS = 20


def makes_an_environment(found: Callable[..., Any]) -> bool:
    """Whether it is a factory. A sampler needs an argument that no factory is given."""
    if inspect.isclass(found):
        return hasattr(found, "step")
    try:
        parameters = inspect.signature(found).parameters.values()
    except (TypeError, ValueError):
        return False
    return all(
        each.name in _OFFERED or each.default is not each.empty or each.kind is each.VAR_KEYWORD
        for each in parameters
    )


class Player:
    """Steps an environment. Only its `step()` is on the clock, not our reading of the result."""

    def __init__(self, env: Any, seed: int) -> None:
        self.foreign = foreign = ForeignEnv(env, strict_masks=False)
        space = deepcopy(foreign.action_space)
        self._actions = batch_space(space, foreign.num_envs) if foreign.is_vector else space
        self._actions.seed(seed)
        self._masks = foreign.reset(seed % 2**32).masks
        self._untranslated_seconds = 0.0
        if foreign.translation and hasattr(env, "step"):
            with contextlib.suppress(AttributeError):
                env.step = self._timed(env.step)

    def contender(self, name: str, backend: Backend) -> Contender:
        on_gpu = self.foreign.device is not None and self.foreign.device.type == "cuda"
        return Contender(name, backend if on_gpu else cpu_backend(), self.step, self.seconds)

    def step(self) -> None:
        foreign, actions = self.foreign, self._actions.sample()
        if self._masks is not None:
            actions = allowed_actions(foreign.action_space, actions, self._masks)
        result = foreign.step(actions)
        self._masks = result.masks
        if foreign.autoreset == "disabled" and (result.terminated | result.truncated).any():
            self._masks = foreign.reset().masks

    def seconds(self, work: Callable[[], object]) -> float:
        before = self._clock()
        work()
        return self._clock() - before

    def _clock(self) -> float:
        foreign = self.foreign
        return self._untranslated_seconds or foreign.seconds + foreign.first_seconds.get("step", 0)

    def _timed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Times the library's own call, inside our translation of it to Gymnasium's API."""

        def timed(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = step(*arguments, **options)
            self._untranslated_seconds += self.foreign.seconds_since(began)
            return result

        return timed


class EnvEntrant(Entrant):
    """An environment at its own size or, if its factory takes `num_envs`, at several."""

    def __init__(self, settings: TimingSettings, backend: Backend, factory: Any) -> None:
        self._settings, self._backend, self._factory = settings, backend, factory
        self._player: Player | None = None
        self._count = self._make(ENV_COUNTS[0]).foreign.num_envs
        takes_a_count = callable(factory) and _COUNTS & inspect.signature(factory).parameters.keys()
        counts = [count for count in ENV_COUNTS if 4 * count <= max(settings.max_elements, 64)]
        scales = takes_a_count and self._count == counts[0]
        self.sizes = [(count,) for count in (counts if scales else [self._count])]

    def qualify(self, standing: Standing) -> Iterator[None]:
        standing.remarks.append(
            "Only `step()` is timed, with random actions. CartPole is a yardstick: "
            "another task does other work in a step."
        )
        yield

    def enter(self, size: Size, name: str) -> tuple[Contender, float]:
        player = self._player or self._make_larger(size[0])
        return player.contender(name, self._backend), player.seconds(player.step)

    def leave(self) -> None:
        player, self._player = self._player, None
        if player:
            with contextlib.suppress(Exception):
                player.foreign.close()

    close = leave

    def _make_larger(self, count: int) -> Player:
        """It may start a process for each environment, so the last size must vouch for this."""
        growth = count / self._count
        if self._making_seconds * growth > _MAKING_SECONDS and self._count > ENV_COUNTS[0]:
            raise UntimedError(f"making {self._count:,} already took {self._making_seconds:.1f} s")
        if self._bytes * growth > memory_limit(cpu_backend()):
            raise UntimedError(f"{self._count:,} already took {self._bytes / 1e6:,.0f} MB")
        player, self._count = self._make(count), count
        if player.foreign.num_envs != count:
            raise UntimedError(f"its factory made {player.foreign.num_envs:,} instead")
        return player

    def _make(self, count: int) -> Player:
        began, used = time.perf_counter(), _bytes_in_use()
        env = factory_for(self._factory, count, self._settings.device)()
        self._player = Player(env, self._settings.seed)
        self._making_seconds, self._bytes = time.perf_counter() - began, _bytes_in_use() - used
        return self._player


def env_rivals(size: Size, settings: TimingSettings, backend: Backend) -> list[Contender]:
    (count,), seed = size, settings.seed
    rivals = {
        OURS: make_env("cartpole", count, seed, backend.name),
        GYMNASIUM: CartPoleVectorEnv(count) if count > 1 else CartPoleEnv(),
    }
    return [Player(env, seed).contender(name, backend) for name, env in rivals.items()]


def _bytes_in_use() -> int:
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
