"""Writing and reading the files of `workbench.SAC`."""

import os
import zipfile
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, require_known_format
from workbench.core.files import saving, user_path
from workbench.learn.checkpoint import read_checkpoint
from workbench.runs.folder import CHECKPOINT

FORMAT = 1


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    with saving(user_path(path)) as file:
        file.write(content)


def _is_torchscript(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except Exception:  # read_checkpoint names the damage.
        return False


def read_agent(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = user_path(path)
    file = file / CHECKPOINT if file.is_dir() else file
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if _is_torchscript(file):
        raise InputError(
            f"{file} is an exported policy, which torch.jit.load reads. Name save()'s file instead."
        )
    state: dict[str, Any] | None = read_checkpoint(file)["agent"].get("sac")
    if state is None:
        raise InputError(f"{file} holds another kind of agent than SAC.")
    require_known_format(state["format"], FORMAT, file)
    return state
