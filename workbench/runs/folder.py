"""Run folders: their layout, how they are found, whether they have a writer, and who sees them.

docs/runs.md describes the format.
"""

import hashlib
import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, require_known_format, suggest, writing
from workbench.core.files import replace_file, strict_json, user_path
from workbench.core.locks import may_be_held

RUN_FORMAT = 1
SCRIPT_COMMANDS = ("watch", "profile")
"""Those that run a user's script. Its run has arguments for settings, and keeps its own report."""

MANIFEST = "manifest.json"
STATUS = "status.json"
METRICS = "metrics.jsonl"
FINDINGS = "findings.jsonl"
EPISODE = "episode.json"
CHECKPOINT = "checkpoint.pt"
DATASET = "dataset.npz"
NAME = "name.json"
LOCK = ".lock"
WRITER = ".writer"
# Of watched runs
REPORT = "report.json"
HEALTH = "health.json"
SEEDS = "seeds.json"
RECORDER = "recorder.json"
BATCH = "batch.pt"
WEIGHTS = "weights.pt"
ORIGIN = "origin.json"
SOURCES = "sources.json"
RANKS = "ranks"
PROCESSES = "processes"
# In the folder of all runs, so that a run which is copied elsewhere is private
SHARED = ".shared.json"

DEFAULT_FOLDER = "workbench-runs"
MAX_DOCUMENT_BYTES = 16_000_000

_REMOTE_IDLE_SECONDS = 600


def runs_folder(chosen: Path | None = None) -> Path:
    given = user_path(chosen or os.environ.get("WORKBENCH_RUNS") or DEFAULT_FOLDER)
    return Path(os.path.realpath(given))


def list_runs(root: Path) -> list[Path]:
    """Lists the run folders in `root`, newest first."""
    found = []
    try:
        for folder in root.iterdir():
            if folder.name.startswith("."):  # still being made
                continue
            try:
                found.append(((folder / MANIFEST).stat().st_mtime_ns, folder))
            except OSError:
                continue
    except OSError:
        return []
    return [folder for _, folder in sorted(found, reverse=True)]


def find_run(name: str | Path, root: Path) -> Path:
    """Finds a run by its path, a file inside it, or its name under `root`."""
    given = user_path(name)
    try:
        for folder in (given.parent if given.is_file() else given, root / given):
            if (folder / MANIFEST).is_file():
                return folder.resolve()
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
    names = [run.name for run in list_runs(root)[:10]]
    hint = suggest(given.name, names) if names else f"There are no runs in {root}."
    raise InputError(f"{name} is not a run folder: it has no {MANIFEST}. {hint}")


def read_document(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object.")
    return document


def read_manifest(run: Path) -> dict[str, Any]:
    manifest = read_document(run / MANIFEST)
    version, resumes = manifest.get("format"), manifest.get("resumes", [])
    if isinstance(version, int):  # First, since a later format may be laid out otherwise.
        require_known_format(version, RUN_FORMAT, run)
        if isinstance(resumes, list) and all(map(_has_settings, [manifest, *resumes])):
            return manifest
    raise InputError(f"{run / MANIFEST} is damaged: it lacks its format or its settings.")


def latest_start(manifest: dict[str, Any]) -> dict[str, Any]:
    """Gives the `settings`, `device` and `versions` of the run's last start or resumption."""
    latest: dict[str, Any] = [manifest, *manifest.get("resumes", [])][-1]
    return latest


def _has_settings(start: Any) -> bool:
    return isinstance(start, dict) and isinstance(start.get("settings"), dict)


def machine_mark() -> bytes:
    """Identifies this machine by a digest, so that a shared run does not give away its name."""
    return hashlib.sha256(platform.node().encode(errors="replace")).hexdigest()[:16].encode()


def is_written_here(run: Path) -> bool:
    try:
        return (run / WRITER).read_bytes() == machine_mark()
    except OSError:
        return False


def is_abandoned(run: Path, seconds_idle: float) -> bool:
    """Whether the run's writer has gone, which a killed one cannot say itself.

    Another machine's lock may not show here, so its run must also have been idle for long.
    """
    if any(map(may_be_held, [run / LOCK, *run.glob(f"{RANKS}/*/.alive")])):
        return False
    return is_written_here(run) or seconds_idle > _REMOTE_IDLE_SECONDS


def shared_folders(root: Path) -> set[Path]:
    """Gives the runs and log folders that guests may see. An unreadable list shares nothing."""
    with suppress(InputError):
        if isinstance(names := read_document(root / SHARED).get("shared"), list):
            return {root / name for name in names if isinstance(name, str) and name}
    return set()


def set_shared(root: Path, folder: Path, shared: bool) -> None:
    """Shows `folder`, which lies inside `root`, to the page's guests, or hides it from them."""
    folders = shared_folders(root) | {folder} if shared else shared_folders(root) - {folder}
    names = sorted(each.relative_to(root).as_posix() for each in folders)
    with writing(root):
        replace_file(root / SHARED, strict_json({"shared": names}, indent=1).encode())
