"""`workbench.make_env`, and the list of built-in environments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from workbench.core.errors import InputError, InputTypeError, suggest
from workbench.envs.cartpole import CartPole
from workbench.envs.catch import Catch
from workbench.envs.economy import Economy, SmallEconomy
from workbench.envs.tag import TagContinuous, TagGrid
from workbench.envs.wall import Wall

ENVIRONMENTS: dict[str, Callable[..., Any]] = {
    "cartpole": CartPole,
    "catch": Catch,
    "tag-grid": TagGrid,
    "tag-continuous": TagContinuous,
    "rbc": Economy,
    "rbc-small": SmallEconomy,
    "wall": Wall,
}


def make_env(
    name: str,
    num_envs: int = 1,
    seed: int | None = None,
    device: str | torch.device = "auto",
    **options: Any,
) -> Any:
    """A built-in environment with Gymnasium's vector API, on torch tensors."""
    if name not in ENVIRONMENTS:
        raise InputError(f"There is no environment {name!r}. {suggest(str(name), ENVIRONMENTS)}")
    accepted = inspect.signature(ENVIRONMENTS[name]).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):  # Else EnvOptions checks them.
        for option in options.keys() - accepted.keys():
            raise InputTypeError(f"{name} has no option {option!r}. {suggest(option, accepted)}")
    return ENVIRONMENTS[name](num_envs=num_envs, seed=seed, device=device, **options)
