"""Writes a run folder."""

import itertools
import platform
import shutil
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.core.errors import InputError, writing
from workbench.core.files import PARTIALS, partial_beside, replace_file, strict_json
from workbench.core.findings import Finding
from workbench.core.locks import FileLock
from workbench.core.scratch import remove_abandoned
from workbench.runs.folder import (
    FINDINGS,
    LOCK,
    MANIFEST,
    METRICS,
    RUN_FORMAT,
    WRITER,
    machine_mark,
    read_manifest,
)
from workbench.runs.lines import LineWriter, as_lines
from workbench.runs.places import note_folder

_LOCK_SECONDS = 0.5  # A reader takes the lock for an instant, to see whether it is free.


class RunWriter:
    """Writes a run folder, and holds its lock until it is closed or its process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with writing(folder), ExitStack() as opened:
            lock = FileLock(folder / LOCK)
            if not lock.acquire(timeout=_LOCK_SECONDS):
                raise InputError(f"Another process is still writing the run {folder}.")
            opened.callback(lock.release)
            for leftover in folder.glob(PARTIALS):
                leftover.unlink(missing_ok=True)
            self._metrics = LineWriter(folder / METRICS)
            opened.callback(self._metrics.close)
            self._opened = opened.pop_all()
        step = (self._metrics.last or {}).get("step")
        self._logged_step = step if isinstance(step, int) else -1

    @classmethod
    def create(
        cls,
        root: Path,
        command: str,
        name: str,
        settings: dict[str, Any],
        device: str,
        runs_here: bool = True,
    ) -> "RunWriter":
        """Makes a new run under `root`. The folder appears with its manifest, or not at all.

        Unless it `runs_here`, the versions of this environment's libraries are left out.
        """
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        manifest = {"format": RUN_FORMAT, "command": command, "seed": settings["seed"]}
        content = _document(manifest | _conditions(settings, device, runs_here))
        draft = partial_beside(root / stem)
        with writing(root):
            remove_abandoned(root, PARTIALS)
            try:
                draft.mkdir(parents=True)
                replace_file(draft / MANIFEST, content)
                (draft / WRITER).write_bytes(machine_mark())
                for empty in (LOCK, METRICS, FINDINGS):
                    (draft / empty).touch()
                folder = _move_to_new_name(draft, stem)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        _make_known(root)
        return cls(folder)

    def note_resume(self, step: int, settings: dict[str, Any], device: str) -> None:
        manifest = read_manifest(self.folder)
        resume = {"step": step} | _conditions(settings, device)
        _make_known(self.folder.parent)
        self.write_file(WRITER, machine_mark(), durable=False)
        self.write_document(
            MANIFEST, manifest | {"resumes": [*manifest.get("resumes", []), resume]}
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        # A resumed run repeats the steps since its checkpoint. They are in the file already.
        if step > self._logged_step:
            self.add_points([{"step": step, **metrics}])
            self._logged_step = step

    def add_points(self, records: list[dict[str, float]]) -> None:
        """Appends records whose `step`s may come in any order, as a watched script's do."""
        with writing(self.folder):
            self._metrics.append(*records)

    def write_findings(self, findings: list[Finding]) -> None:
        """Replaces the run's findings."""
        self.write_file(FINDINGS, as_lines(map(asdict, findings)))

    def write_document(self, name: str, document: dict[str, Any], passing: bool = False) -> None:
        """Writes a JSON file. One that is `passing` will soon be rewritten, and is not synced."""
        self.write_file(name, _document(document, passing), durable=not passing)

    def write_file(self, name: str, content: bytes, durable: bool = True) -> None:
        with writing(self.folder):
            replace_file(self.folder / name, content, durable)

    def close(self) -> None:
        self._opened.close()


class IdleWriter(RunWriter):
    """A writer that writes nothing, for a rank whose run is written by another rank."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._logged_step, self._opened = folder, -1, ExitStack()

    def note_resume(self, step: int, settings: dict[str, Any], device: str) -> None:
        pass

    def add_points(self, records: list[dict[str, float]]) -> None:
        pass

    def write_file(self, name: str, content: bytes, durable: bool = True) -> None:
        pass


def versions() -> dict[str, str]:
    """Gives the releases of the workbench, of Python, and of the main libraries that it has."""
    from importlib import metadata  # Slow to load, and most processes of a watched run never ask.

    found = {"workbench": __version__, "python": platform.python_version()}
    for name in ("torch", "numpy", "gymnasium"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _make_known(root: Path) -> None:
    """Tells the page of this runs folder. A home that cannot be written is no reason to fail."""
    with suppress(InputError):
        note_folder(root)


def _conditions(settings: dict[str, Any], device: str, runs_here: bool = True) -> dict[str, Any]:
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "settings": settings,
        "device": device,
        "versions": versions() if runs_here else {"workbench": __version__},
    }


def _document(document: dict[str, Any], compact: bool = False) -> bytes:
    return (strict_json(document, None if compact else 1) + "\n").encode()


def _move_to_new_name(draft: Path, stem: str) -> Path:
    """Gives the draft the first free name. Renaming onto another run fails, so none is lost."""
    for attempt in itertools.count(1):
        folder = draft.with_name(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            draft.rename(folder)
            break
        except OSError:
            if not folder.exists():
                raise
    return folder
