"""`workbench.inspect`, `workbench.check_rollout` and `workbench.check_env`."""

import difflib
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from workbench.core.errors import InputTypeError
from workbench.core.findings import Report
from workbench.engine.isolation import run_isolated
from workbench.inspecting.files import Inspection
from workbench.inspecting.rollouts import check as rollout
from workbench.inspecting.rollouts.arrays import ROLES, factor_of, role_of
from workbench.inspecting.settings import EnvSettings, InspectSettings


def inspect(path: str | os.PathLike[str], **options: Any) -> Report:
    """Checks a file or a folder. The options are those of `workbench inspect`."""
    for name, value in options.items():
        if isinstance(value, tuple | list):
            options[name] = ",".join(map(str, value))
        elif name == "dtype":
            options[name] = getattr(value, "__name__", str(value))
    inspection = Inspection(InspectSettings.from_values({**options, "path": os.fspath(path)}))
    inspection.resources.close()
    return inspection.report


def check_rollout(rollout_or_buffer: Any = None, /, **arrays: Any) -> Report:
    """Names the formula that advantages or returns follow. The arrays are [steps, envs].

    They come by name, in a mapping, or as the attributes of a library's buffer.
    """
    for name in arrays:  # Other arrays are ignored, but a misspelt one would be missed.
        if not (role_of(name) or factor_of(name)) and (
            meant := difflib.get_close_matches(name, ROLES, 1, 0.85)
        ):
            raise InputTypeError(f"There is no argument {name!r}. Did you mean {meant[0]!r}?")
    given = {} if rollout_or_buffer is None else rollout_or_buffer
    if not (isinstance(given, Mapping) or hasattr(given, "__dict__")):
        raise InputTypeError("Give the arrays by name, as in check_rollout(rewards=…, values=…).")
    stored = {**(given if hasattr(given, "keys") else vars(given))}
    for key, held in list(stored.items()):  # γ and λ may be among its settings.
        if isinstance(held, Mapping | Namespace | SimpleNamespace) or is_dataclass(held):
            settings = held if isinstance(held, Mapping) else getattr(held, "__dict__", {})
            stored |= {f"{key}/{n}": value for n, value in settings.items() if factor_of(str(n))}
    stated = {name: arrays.pop(name) for name in list(arrays) if factor_of(name)}
    return rollout.check_rollout(stored | arrays, stated)


def check_env(target: Any, against: Any = None, **options: Any) -> Report:
    """Checks an environment, its factory, or whatever `workbench check-env` takes.

    Names are loaded in a process of their own. Objects run in this one.
    """
    if isinstance(target, str) and isinstance(against or "", str):
        settings = EnvSettings.from_values({**options, "own": target, "against": against or ""})
        return run_isolated(settings).report
    from workbench.inspecting.environments.job import (
        EnvCheck,  # Only now, for it brings in torch.
    )

    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    check = EnvCheck(EnvSettings.from_values({**options, "own": name}), target, against)
    while not check.finished:
        check.advance()
    return check.report()
