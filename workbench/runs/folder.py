"""The layout of a run folder, and finding runs. docs/runs.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, require_known_format, suggest
from workbench.core.files import user_path

RUN_FORMAT = 1

MANIFEST = "manifest.json"
STATUS = "status.json"
METRICS = "metrics.jsonl"
FINDINGS = "findings.jsonl"
EPISODE = "episode.json"
CHECKPOINT = "checkpoint.pt"
DATASET = "dataset.npz"
LOCK = ".lock"
WRITER = ".writer"
# Of watched runs
REPORT = "report.json"
HEALTH = "health.json"
SEEDS = "seeds.json"
RECORDER = "recorder.json"
BATCH = "batch.pt"
WEIGHTS = "weights.pt"
RANKS = "ranks"

MAX_DOCUMENT_BYTES = 16_000_000


def runs_folder(chosen: Path | None = None) -> Path:
    given = user_path(chosen or os.environ.get("WORKBENCH_RUNS") or "workbench-runs")
    return Path(os.path.realpath(given))


def list_runs(root: Path) -> list[Path]:
    """Newest first."""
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
    """A run given by its path, a file inside it, or its name under `root`."""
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
    """The `settings`, `device` and `versions` with which the run last started or resumed."""
    latest: dict[str, Any] = [manifest, *manifest.get("resumes", [])][-1]
    return latest


def _has_settings(start: Any) -> bool:
    return isinstance(start, dict) and isinstance(start.get("settings"), dict)
