"""Reads what `watch` or `profile` is to run, and refuses what cannot be run or watched."""

import importlib.machinery
import importlib.util
import linecache
import os
import pkgutil
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from workbench.core.errors import InputError, suggest
from workbench.core.frames import FRAME_KINDS, FrameKind, claim_package

COMMAND = "--"
"""Comes first in the arguments if they are a whole command, and not what would follow `python`."""
_SCRIPTS = (".py", ".pyc", ".pyz", ".zip", ".ipynb")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?")
_LAUNCHERS = ("torch.distributed.", "accelerate.")


class Command(NamedTuple):
    words: list[str]
    subject: str
    """What the run is named after: the script, the module, or else the program."""


def python_options(arguments: list[str]) -> tuple[str, str, str]:
    """Reads what follows `python`: its flags, then `-m`, `-c` or nothing, and what it runs."""
    flags, words = "", iter(arguments)
    for word in words:
        if not (found := re.fullmatch(r"-([^-cmWX]*)(?:([cmWX])(.*))?", word, re.DOTALL)):
            return flags, "", word
        flags += found[1]
        value = (found[3] or next(words, "")) if found[2] else ""
        if found[2] in ("c", "m"):
            return flags, f"-{found[2]}", value
    return flags, "", ""


def claim_program(given: list[str]) -> None:
    """What Python was told to run is the user's code, even if it is installed or has no file.

    `given` are the arguments of the run, as `Options` has them.
    """
    for arguments in (given, sys.orig_argv[1:]):
        _, kind, program = python_options(arguments)
        if kind == "-m":
            claim_package(program.partition(".")[0])
    if kind == "-c" and not program.startswith("from multiprocessing"):
        FRAME_KINDS["<string>"] = FrameKind.USER
        linecache.cache["<string>"] = len(program), None, program.splitlines(True), "<string>"
    elif given[:1] == [program]:
        FRAME_KINDS[str(Path(program).absolute())] = FrameKind.USER


def is_script(word: str) -> bool:
    """Whether the first word after `--` is for this Python to run, as it would be without that."""
    path = Path(word)
    if word.startswith("-m") or path.suffix in _SCRIPTS:
        return path.exists() or not shutil.which(word)
    if shutil.which(word) or path.suffix in (".sh", ".bash", ".bat"):
        return False
    try:
        with path.open("rb") as file:
            start = file.readline(200)
    except OSError:
        return (path / "__main__.py").is_file()
    return b"python" in start if start.startswith(b"#!") else b"\0" not in start


def require_command(arguments: list[str], ours: str = "watch") -> Command:
    """`ours` is the workbench's command that was given these arguments."""
    if arguments[0] == COMMAND:
        _require_program(arguments[1:])
        return Command(arguments[1:], _subject(arguments[1:]))
    if arguments[0] == "-m":
        _require_module(arguments[1])
        return Command([sys.executable, *arguments], arguments[1])
    _require_script(Path(arguments[0]), ours)
    return Command([sys.executable, *arguments], arguments[0])


def _subject(command: list[str]) -> str:
    words = [*command, *" ".join(command).split()]  # A shell's script is one word.
    for before, word in zip(["", *words], words, strict=False):
        is_file = word.endswith(".py") and (" " not in word or os.path.exists(word))  # noqa: PTH110
        if (is_file and "=" not in word) or (before == "-m" and not word.startswith(_LAUNCHERS)):
            return word
    return Path(command[0]).name


def _require_program(command: list[str]) -> None:
    program, path = command[0], Path(command[0])
    if not shutil.which(program):
        if path.is_dir():
            raise InputError(f"{program} is a folder, and not a command.")
        if path.is_file() and not os.access(path, os.X_OK):
            raise InputError(f"{program} is not executable. Run `chmod +x {program}`.")
        if path.is_file():
            raise InputError(f"The command {program} was not found on PATH. Write ./{program}.")
        hint = " To set a variable, put `env` before it." * bool(re.match(r"\w+=", program))
        raise InputError(f"The command {program} was not found.{hint}")
    flags = python_options(command[1:])[0] if _PYTHON.fullmatch(path.name) else ""
    if deaf := next((flag for flag in flags if flag in "IES"), None):
        raise InputError(
            f"With -{deaf}, Python skips the start-up hook that watches it. Leave that option out."
        )


def _require_script(script: Path, ours: str) -> None:
    if script.is_dir() and not (script / "__main__.py").is_file():
        raise InputError(f"{script} is a folder without a __main__.py. Name a script in it.")
    if _is_program(script):
        raise InputError(f"{script} is a command. Put -- first: workbench {ours} -- {script} …")
    if not script.exists():
        names = [file.name for file in sorted(script.parent.glob("*.py"))[:30]]
        hint = suggest(script.name, names) if names else ""
        raise InputError(f"There is no file {script}. {hint}")
    if script.suffix == ".ipynb":
        inside = "Inside it, use `with workbench.watch():`."
        advice = inside if ours == "watch" else "Export it as a script first."
        raise InputError(f"{script} is a notebook. {advice}")
    if not os.access(script, os.R_OK):
        raise InputError(f"Cannot read {script}: permission denied.")


def _is_program(script: Path) -> bool:
    if not script.exists():
        return bool(shutil.which(script))
    return script.suffix == ".sh" or bool(script.is_file() and _PYTHON.fullmatch(script.name))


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
