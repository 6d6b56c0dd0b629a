"""From a target to something that makes environments."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from workbench.core.errors import InputError, WorkbenchError, suggest
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.registry import ENVIRONMENTS, make_env
from workbench.samplers.loading import describe_with_line, load_function

Factory = Callable[[], Any]


def factory_for(target: Any, num_envs: int, device: str) -> Factory:
    """`target` is a name, a function or class that makes an environment, or an environment."""
    if isinstance(target, str):
        target = named_factory(target)
    if _is_environment(target):
        return lambda: target
    if not callable(target):
        raise InputError(f"Expected an environment or its factory, not a {type(target).__name__}.")
    offered = {"num_envs": num_envs, "n_envs": num_envs, "seed": 0, "device": device}
    return partial(_make, target, offered)


def named_factory(name: str) -> Any:
    if name in ENVIRONMENTS:
        return lambda num_envs, seed, device: make_env(name, num_envs, seed, device)
    if name in gymnasium.registry or re.fullmatch(r"([\w.]+:)?[\w/.-]+-v\d+", name):
        return partial(_from_gymnasium, name)
    if ":" not in name and not name.endswith(".py"):
        hint = suggest(name, [*ENVIRONMENTS, *gymnasium.registry])
        raise InputError(
            f"There is no environment {name!r}.{f' {hint}' * hint.startswith('Did')} Give a "
            f"built-in name ({', '.join(ENVIRONMENTS)}), a Gymnasium id, or file.py:factory."
        )
    # A class is a factory too. Its __call__ is what makes an instance.
    try:
        found = load_function(f"{name}.__call__" if ":" in name else name)
    except InputError as error:
        raise InputError(str(error).replace(".__call__", "")) from error
    return getattr(found, "__self__", found)


def batched_layer(env: Any) -> Any:
    """The environment itself, or the one inside its wrappers, that has `num_envs`; else None.

    `gymnasium.make` puts a simulator that steps many environments, as Isaac Lab's does, in wrappers
    that hide this. A wrapper that takes the batch's axis off the actions makes it a single one.
    """
    layer = env
    while not hasattr(layer, "num_envs"):
        if not isinstance(layer, gymnasium.Wrapper):
            return None
        layer = layer.env
    outer, inner = (getattr(each, "action_space", None) for each in (env, layer))
    has_axis = (getattr(outer, "shape", None) or ())[:1] == (layer.num_envs,)
    is_batch = hasattr(layer, "single_action_space") or layer.num_envs > 1
    return layer if layer is env or (is_batch and (outer is inner or has_axis)) else None


def _from_gymnasium(name: str) -> Any:
    try:
        return gymnasium.make(name, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from error


def _is_environment(thing: Any) -> bool:
    return not inspect.isclass(thing) and hasattr(thing, "step") and hasattr(thing, "reset")


def _make(factory: Callable[..., Any], offered: dict[str, Any]) -> Any:
    name = getattr(factory, "__name__", "the factory")
    try:
        parameters = list(inspect.signature(factory).parameters.values())
    except ValueError:
        parameters = []
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    if unknown := [argument for argument in needed if argument not in offered]:
        raise InputError(
            f"{name} needs the argument {unknown[0]!r}. Name a function that takes none, or only "
            "num_envs, seed and device, and returns the environment."
        )
    # Also where they have defaults. "auto" is ours alone, so there another's default stays.
    optional = ["num_envs", "n_envs"] + ["device"] * (offered["device"] != "auto")
    needed += [parameter.name for parameter in parameters if parameter.name in optional]
    try:
        env = factory(**{argument: offered[argument] for argument in needed})
        env = env() if callable(env) and not _is_environment(env) else env  # As CleanRL's do.
    except WorkbenchError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Calling {name} raised {describe_with_line(error)}.") from error
    if not _is_environment(env):
        raise InputError(f"{name} returned {type(env).__name__}, which has no reset() and step().")
    if isinstance(env, KernelEnv) and not hasattr(env, "state"):
        raise InputError(f"The __init__ of {type(env).__name__} must call super().__init__(...).")
    return env
