"""The heavy peers of the extra `peers`, always on the CPU: JAX, gymnax and EnvPool."""

import importlib
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

JAX_SEARCH, JAX_COUNT = "JAX cumsum, argmax", "JAX cumsum, count"
GYMNAX, ENVPOOL = "gymnax", "EnvPool"
PACKAGES = "envpool gymnax jax six"  # gymnax forgets to ask for six
Calls = dict[str, Callable[[], object]]


def missing() -> list[str]:
    return [name for name in ("jax", "gymnax", "envpool") if not _installed(name)]


def samplers(table: NDArray[Any], seed: int) -> Calls:
    """Returns two JAX samplers, because which is faster depends on the number of actions."""
    if not _installed("jax"):
        return {}
    jax = _import_jax()
    probs, column = jax.numpy.asarray(table), (*table.shape[:-1], 1)

    def search(key: Any, probs: Any) -> Any:
        return (probs.cumsum(-1) > jax.random.uniform(key, column)).argmax(-1)

    def count(key: Any, probs: Any) -> Any:
        return (probs.cumsum(-1) <= jax.random.uniform(key, column)).sum(-1)

    def call(draw: Callable[[Any, Any], Any]) -> Callable[[], object]:
        jitted = _with_fresh_keys(draw, seed)
        return lambda: jitted(probs)

    return {JAX_SEARCH: call(search), JAX_COUNT: call(count)}


def cartpoles(actions: NDArray[Any], seed: int) -> Calls:
    """Returns a step of each installed peer. Steps cycle through `actions`, [steps, num_envs]."""
    makers = {GYMNAX: _gymnax, ENVPOOL: _envpool}
    return {name: make(actions, seed) for name, make in makers.items() if _installed(name.lower())}


def _gymnax(actions: NDArray[Any], seed: int) -> Callable[[], object]:
    jax, num_envs = _import_jax(), actions.shape[1]
    env, rules = importlib.import_module("gymnax").make("CartPole-v1")
    keys = jax.random.split(jax.random.key(seed % 2**32), num_envs)
    _, state = jax.vmap(env.reset, (0, None))(keys, rules)
    upcoming = itertools.cycle([jax.numpy.asarray(row) for row in actions])

    def step_all(key: Any, state: Any, actions: Any) -> Any:
        keys = jax.random.split(key, num_envs)
        return jax.vmap(env.step, (0, 0, 0, None))(keys, state, actions, rules)

    jitted = _with_fresh_keys(step_all, seed)

    def step() -> object:
        nonlocal state
        obs, state, *_ = jitted(state, next(upcoming))
        return obs

    step()  # The state's types settle after one step, which would compile it a second time.
    return step


def _envpool(actions: NDArray[Any], seed: int) -> Callable[[], object]:
    pool = importlib.import_module("envpool").make(
        "CartPole-v1",
        env_type="gymnasium",
        num_envs=actions.shape[1],
        num_threads=torch.get_num_threads(),
        seed=seed % 2**30,
    )
    pool.reset()
    upcoming = itertools.cycle(list(actions.astype("int32")))
    return lambda: pool.step(next(upcoming))


def _with_fresh_keys(function: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """Compiles the function together with the split of its key. A call waits for its result."""
    jax = _import_jax()
    key = jax.random.key(seed % 2**32)

    def split_and_call(key: Any, *arguments: Any) -> tuple[Any, Any]:
        kept, used = jax.random.split(key)
        return kept, function(used, *arguments)

    jitted = jax.jit(split_and_call)

    def call(*arguments: Any) -> Any:
        nonlocal key
        key, result = jitted(key, *arguments)
        return jax.block_until_ready(result)

    return call


def _installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _import_jax() -> Any:
    os.environ["JAX_PLATFORMS"] = "cpu"  # On a GPU it would take most of the memory.
    return importlib.import_module("jax")
