"""Checks that there is something to run, before a run folder is made for it."""

import importlib.machinery
import importlib.util
import os
import pkgutil
import shlex
from pathlib import Path

from workbench.core.errors import InputError, suggest

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")


def require_target(arguments: list[str]) -> str:
    """`arguments` are what would follow `python`. Returns the script or the module."""
    _refuse_launcher(arguments)
    if arguments[0] == "-m":
        _require_module(arguments[1])
        return arguments[1]
    script = Path(arguments[0])
    if script.is_dir() and not (script / "__main__.py").is_file():
        raise InputError(f"{script} is a folder without a __main__.py. Name a script in it.")
    if not script.exists():
        names = [file.name for file in sorted(script.parent.glob("*.py"))[:30]]
        hint = suggest(script.name, names) if names else ""
        raise InputError(f"There is no file {script}. {hint}")
    if script.suffix == ".ipynb":
        raise InputError(f"{script} is a notebook. Inside it, use `with workbench.watch():`.")
    if not os.access(script, os.R_OK):
        raise InputError(f"Cannot read {script}: permission denied.")
    return arguments[0]


def _refuse_launcher(arguments: list[str]) -> None:
    """Watching it would see none of the training, which happens in its children."""
    if arguments[0] == "-m" and arguments[1] in _LAUNCHERS:
        rest = arguments[2:]
    elif Path(arguments[0]).name == "torchrun":
        rest = arguments[1:]
    else:
        return
    starts = (
        i for i, word in enumerate(rest) if word in ("-m", "--module") or word.endswith(".py")
    )
    at = next(starts, len(rest))
    script = [word.replace("--module", "-m") for word in rest[at : at + 1]] or ["my_script.py"]
    command = ["torchrun", *rest[:at], "-m", "workbench", "watch", *script, *rest[at + 1 :]]
    raise InputError(f"Put the launcher first, so that each rank is watched: {shlex.join(command)}")


def _require_module(name: str) -> None:
    """Without importing its packages, which would run their code."""
    folders = [str(Path.cwd())]
    for depth, part in enumerate(name.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
        if spec is None and depth == 0 and part:
            spec = importlib.util.find_spec(part)
        if spec is None:
            names = [module.name for module in pkgutil.iter_modules(folders)][:30]
            hint = suggest(part, names) if names else ""
            raise InputError(f"There is no module {name!r}. {hint}")
        folders = list(spec.submodule_search_locations or [])
