"""A user's script with its arguments, interpreter and working folder, and what may be wrong."""

import itertools
import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.core.credentials import MASK
from workbench.core.errors import SettingError, suggest

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh")
_OPERATORS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>")
_LEVELS_UP, _MOST_NEIGHBOURS = 3, 300


class Script(NamedTuple):
    """All that decides what runs. The paths are absolute."""

    file: Path
    arguments: tuple[str, ...]
    python: Path
    folder: Path
    """The working folder."""

    @classmethod
    def checked(
        cls, file: Path | None, arguments: str, python: Path | None, folder: Path | None
    ) -> "Script":
        """Raises a SettingError that names the wrong field.

        By default it runs with this Python, in the script's own folder.
        """
        file = _require_script(file)
        words, python = split_arguments(arguments), _require_python(python)
        if folder and not os.path.isdir(folder):  # noqa: PTH112
            raise SettingError("folder", f"There is no folder {folder}.")
        return cls(file, words, python, folder or file.parent)

    @property
    def words(self) -> list[str]:
        """The command, for the working folder."""
        is_inside = self.file.is_relative_to(self.folder)
        name = str(self.file.relative_to(self.folder) if is_inside else self.file)
        return [str(self.python), "./" * name.startswith("-") + name, *self.arguments]


def split_arguments(text: str) -> tuple[str, ...]:
    """Splits by a shell's rules for quotes. Nothing is expanded, piped or redirected."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        cause = "A quote is not closed" if "quotation" in str(error) else "It ends in a backslash"
        how = "To pass that character itself, put a backslash before it."
        raise SettingError("arguments", f"{cause}. {how}") from None
    if operator := next((w for w in words if w in _OPERATORS and w in text.split()), None):
        why = f"No shell reads these, so {operator} would only go to the script."
        raise SettingError("arguments", f"{why} If that is meant, put it in quotes.")
    if any(MASK in word for word in words):
        why = f"{MASK} stands for a credential, which is never stored. Type it again."
        raise SettingError("arguments", why)
    return tuple(words)


def environments_near(script: Path) -> list[Path]:
    """Lists the Pythons of the environments beside a script, and a few folders above it."""
    found: list[Path] = []
    for folder in itertools.islice(script.parents, _LEVELS_UP + 1):
        names = {".venv", "venv"}
        with suppress(OSError), os.scandir(folder) as entries:
            names |= {entry.name for entry in itertools.islice(entries, _MOST_NEIGHBOURS)}
        found += filter(None, (_python_of(folder / name) for name in sorted(names)))
    return found


def _python_of(environment: Path) -> Path | None:
    """Gives the Python of a virtual environment or one of conda's."""
    is_one = any(os.path.exists(environment / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110
    python = environment / "bin/python"
    return python if is_one and shutil.which(python) else None


def _require_script(file: Path | None) -> Path:
    if file is None:
        raise SettingError("script", "Choose a script: type its path, or press Browse.")
    if os.path.isdir(file):  # noqa: PTH112
        raise SettingError("script", f"{file} is a folder. Choose a script in it.")
    if not os.path.isfile(file):  # noqa: PTH113
        names = []
        with suppress(OSError):
            names = [each.name for each in itertools.islice(file.parent.glob("*.py"), 10)]
        hint = suggest(file.name, names) if names else ""
        if any(word.endswith(".py") for word in file.name.split()[:-1]):
            hint = "What follows the file's name goes under Arguments."
        raise SettingError("script", f"There is no file {file}. {hint}".strip())
    if file.suffix == ".ipynb":
        raise SettingError("script", f"{file.name} is a notebook. Export it as a .py file.")
    if file.suffix not in (".py", ""):
        raise SettingError("script", f"{file.name} is not a Python script. Choose a .py file.")
    if not os.access(file, os.R_OK):
        raise SettingError("script", f"Cannot read {file}: permission denied.")
    return file


def _require_python(python: Path | None) -> Path:
    python = _python_of(python) or python if python else Path(sys.executable)
    if os.path.isdir(python):  # noqa: PTH112
        raise SettingError("python", f"{python} is a folder without a working bin/python.")
    if not os.path.exists(python):  # noqa: PTH110
        raise SettingError("python", f"There is no interpreter {python}.")
    if not shutil.which(python) or python.suffix == ".py":
        raise SettingError("python", f"{python} is not an interpreter. Name a Python program.")
    if python.name in _SHELLS:  # It would run the script's lines as commands.
        raise SettingError("python", f"{python} is a shell, and not Python.")
    return python
