"""From a Gymnasium id, or file.py:factory, to something that makes single environments."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from workbench.errors import InputError, SettingError, suggest
from workbench.samplers.loading import describe_with_line, load_function
from workbench.settings.sac import WALL


def single_env_factory(name: str) -> Callable[[], Any]:
    if name in gymnasium.registry or re.fullmatch(r"([\w.]+:)?[\w/.-]+-v\d+", name):
        return partial(_make, name, partial(gymnasium.make, name, disable_env_checker=True))
    if ":" not in name and not name.endswith(".py"):
        hint = suggest(name, [WALL, *gymnasium.registry])
        raise SettingError(
            "env",
            f"there is no environment {name!r}.{f' {hint}' * hint.startswith('Did')} Give "
            f"{WALL}, a Gymnasium id, or file.py:factory.",
        )
    # A class is a factory too. Its __call__ is what makes an instance.
    try:
        found = load_function(f"{name}.__call__" if ":" in name else name)
    except InputError as error:
        raise SettingError("env", str(error).replace(".__call__", "")) from error
    return partial(_make, name, getattr(found, "__self__", found))


def _make(name: str, factory: Callable[[], Any]) -> Any:
    try:
        env = factory()
    except (Exception, SystemExit) as error:
        raise SettingError("env", f"making {name} raised {describe_with_line(error)}.") from error
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "num_envs"):
        raise SettingError(
            "env",
            f"{name} must make one environment, with reset() and step(); it gave a "
            f"{type(env).__name__}. Drive a vector of them from your own loop, with workbench.SAC.",
        )
    return env
