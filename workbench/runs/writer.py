"""Writes a run folder."""

import itertools
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from workbench import __version__
from workbench.errors import InputError
from workbench.files import replace_file, strict_json
from workbench.findings import Finding
from workbench.runs.folder import FINDINGS, MANIFEST, METRICS, RUN_FORMAT, read_manifest
from workbench.runs.lines import LineWriter


class RunWriter:
    """The only writer of its folder, until it is closed or its process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False)
        with writing(folder):
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise InputError(f"Another process is still writing the run {folder}.") from None
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            self._metrics = LineWriter(folder / METRICS)
            self._findings = LineWriter(folder / FINDINGS)
        step = (self._metrics.last or {}).get("step")
        self._logged_step = step if isinstance(step, int) else -1

    @classmethod
    def create(
        cls, root: Path, command: str, name: str, settings: dict[str, Any], device: str
    ) -> "RunWriter":
        """A new folder under `root`. An existing one is never reused."""
        now = datetime.now().astimezone()
        stem = f"{now:%Y%m%d-%H%M%S}-{name}"
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                folder = root / (stem if attempt == 1 else f"{stem}-{attempt}")
                try:
                    folder.mkdir()
                    break
                except FileExistsError:
                    continue
        writer = cls(folder)
        manifest = {"format": RUN_FORMAT, "command": command, "seed": settings["seed"]}
        writer.write_document(MANIFEST, manifest | _conditions(settings, device))
        return writer

    def note_resume(self, step: int, settings: dict[str, Any], device: str) -> None:
        manifest = read_manifest(self.folder)
        resume = {"step": step} | _conditions(settings, device)
        self.write_document(
            MANIFEST, manifest | {"resumes": [*manifest.get("resumes", []), resume]}
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        # A resumed run repeats the steps since its checkpoint. They are in the file already.
        if step > self._logged_step:
            self.add_points([{"step": step, **metrics}])
            self._logged_step = step

    def add_points(self, records: list[dict[str, float]]) -> None:
        """Each has a `step`, in any order: a watched script's curves count in their own ways."""
        with writing(self.folder):
            self._metrics.append(*records)

    def add_finding(self, finding: Finding) -> None:
        with writing(self.folder):
            self._findings.append(asdict(finding))

    def write_document(self, name: str, document: dict[str, Any], passing: bool = False) -> None:
        """A `passing` one is rewritten every few seconds, so it is written the quickest way."""
        text = strict_json(document, None if passing else 1) + "\n"
        self.write_file(name, text.encode(), durable=not passing)

    def write_file(self, name: str, content: bytes, durable: bool = True) -> None:
        with writing(self.folder):
            replace_file(self.folder / name, content, durable)

    def close(self) -> None:
        self._metrics.close()
        self._findings.close()
        self._lock.release()


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium")}
    return {"workbench": __version__, "python": platform.python_version(), **libraries}


def _conditions(settings: dict[str, Any], device: str) -> dict[str, Any]:
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "settings": settings,
        "device": device,
        "versions": versions(),
    }


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
