"""Checkpoints: tensors and plain values only, so loading one never runs code."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.core.errors import InputError, require_known_format
from workbench.core.files import user_path
from workbench.learn.learner import learner_type
from workbench.learn.presets import preset_named
from workbench.learn.sac.settings import SacSettings
from workbench.runs.folder import CHECKPOINT, find_run, read_manifest, runs_folder

CHECKPOINT_FORMAT = 1


def checkpoint_bytes(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format": CHECKPOINT_FORMAT, **state}, buffer)
    return buffer.getvalue()


def find_checkpoint(name: str | os.PathLike[str], root: Path | None = None) -> Path:
    """Returns the file of networks that `name` names, or else the checkpoint of that run."""
    given = user_path(name)
    if given.suffix == ".pt" and given.is_file():
        return given.resolve()
    folder = find_run(given, runs_folder(root))
    read_manifest(folder)
    return folder / CHECKPOINT


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise InputError(f"{path.parent} has no checkpoint yet.")
    try:
        content = io.BytesIO(path.read_bytes())
        # torch does not verify the archive's checksums, and would load flipped bits as weights.
        if damaged := zipfile.ZipFile(content).testzip():
            raise ValueError(f"wrong checksum in {damaged}")
        # Before 2.6, torch's older formats can run code in spite of `weights_only`.
        if bytes(content.getbuffer()[:4]) != b"PK\x03\x04":
            raise ValueError("not a checkpoint of ours")
        content.seek(0)
        state = torch.load(content, map_location="cpu", weights_only=True)
        version = int(state.get("format", 1))
        if version <= CHECKPOINT_FORMAT and not all(
            isinstance(state.get(part), dict) for part in ("settings", "agent")
        ):
            raise ValueError("not a checkpoint of ours")
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError:
        raise
    except Exception as error:  # What a damaged archive raises depends on where the damage is.
        reason = str(error).split("\n")[0][:120]
        raise InputError(f"{path} is damaged and cannot be loaded ({reason}).") from error
    require_known_format(version, CHECKPOINT_FORMAT, path)
    return dict(state)


def load_policy(run: str | os.PathLike[str], role: str | None = None) -> nn.Module:
    """A run's latest policy, on the CPU: float32 observations [..., S] to logits [..., K]."""
    checkpoint = read_checkpoint(find_checkpoint(run))
    is_sac = "sac" in checkpoint["agent"]  # `SAC.save` stores no run's settings.
    preset = SacSettings if is_sac else preset_named(checkpoint["settings"].get("preset"))
    kind = learner_type(preset)
    return kind.saved_policy(checkpoint["agent"], role).requires_grad_(False).eval()
