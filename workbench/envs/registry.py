"""`workbench.make_env`, and the list of built-in environments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from workbench.envs.cartpole import CartPole
from workbench.envs.catch import Catch
from workbench.envs.discrete import DiscreteEnv
from workbench.errors import InputError, InputTypeError, suggest

ENVIRONMENTS: dict[str, Callable[..., DiscreteEnv]] = {"cartpole": CartPole, "catch": Catch}


def make_env(
    name: str,
    num_envs: int = 1,
    seed: int | None = None,
    device: str | torch.device = "auto",
    **options: Any,
) -> DiscreteEnv:
    """A built-in environment with Gymnasium's vector API, on torch tensors."""
    if name not in ENVIRONMENTS:
        raise InputError(f"There is no environment {name!r}. {suggest(str(name), ENVIRONMENTS)}")
    accepted = inspect.signature(ENVIRONMENTS[name]).parameters
    for option in options.keys() - accepted.keys():
        raise InputTypeError(f"{name} has no option {option!r}. {suggest(option, accepted)}")
    return ENVIRONMENTS[name](num_envs=num_envs, seed=seed, device=device, **options)
