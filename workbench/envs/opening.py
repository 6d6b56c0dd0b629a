"""Turns a name, a class, a function or an environment into a factory of environments."""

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


def factory_for(subject: Any, num_envs: int, device: str) -> Factory:
    """Returns a function without arguments that makes the environment.

    `subject` is a name, a function or class that makes an environment, or an environment, which is
    then returned at every call. A factory is given `num_envs` and `device` if it takes them.
    """
    if isinstance(subject, str):
        subject = named_factory(subject)
    if _is_environment(subject):
        return lambda: subject
    if not callable(subject):
        raise InputError(f"Expected an environment or its factory, not a {type(subject).__name__}.")
    offered = {"num_envs": num_envs, "n_envs": num_envs, "seed": 0, "device": device}
    return partial(_make, subject, offered)


def named_factory(name: str) -> Any:
    """Finds the factory behind a built-in name, a Gymnasium id, or file.py:factory."""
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


def _from_gymnasium(name: str) -> Any:
    try:
        return gymnasium.make(name, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from error


def _is_environment(thing: Any) -> bool:
    calls = ("step", "reset"), ("step", "get_observations"), ("send", "recv", "async_reset")
    return not inspect.isclass(thing) and any(
        all(hasattr(thing, n) for n in each) for each in calls
    )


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
    # These are passed even if they have defaults, except "auto", which only our code understands.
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
