"""How ranks find their common run folder, and what each leaves there for the others."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, writing
from workbench.core.files import replace_file, strict_json
from workbench.core.locks import FileLock
from workbench.runs.folder import RANKS, read_document
from workbench.runs.lines import LineReader
from workbench.runs.writer import RunWriter

_STALE_SECONDS = 600
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def place_in_job() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if there are several."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return (int(rank), int(size)) if int(size) > 1 else None
    library = sys.modules.get("torch.distributed")
    if library and library.is_available() and library.is_initialized():
        return (
            (library.get_rank(), library.get_world_size()) if library.get_world_size() > 1 else None
        )
    return None


@dataclass
class RankGroup:
    """One rank's handle on the run folder that all ranks of a distributed job share."""

    folder: Path
    rank: int
    size: int
    rendezvous: Path | None = None
    _alive: FileLock | None = None
    _weights: dict[int, tuple[LineReader, list[dict[str, Any]]]] = field(default_factory=dict)

    @classmethod
    def join(cls, root: Path, turn: int, create: Callable[[], RunWriter]) -> "RankGroup | None":
        """The first to arrive creates the run. `turn` counts this process's earlier watches."""
        if (place := place_in_job()) is None:
            return None
        rendezvous = root / f".meeting-{_job_name()}-{turn}"
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{rendezvous}.lock"):
                group = cls._waiting_at(rendezvous, *place)
                if group is None:
                    writer = create()
                    writer.close()
                    group = cls(writer.folder, *place, rendezvous)
                    rendezvous.write_text(writer.folder.name, encoding="utf-8")
                group._path(group.rank, "").mkdir(parents=True)
                group._alive = FileLock(group._path(group.rank, ".alive"))
                group._alive.acquire()
                if len(group.joined()) == group.size:
                    group.close_rendezvous()
        return group

    @classmethod
    def _waiting_at(cls, rendezvous: Path, rank: int, size: int) -> "RankGroup | None":
        """A job that was killed as it started leaves its file behind, perhaps for this port."""
        if not rendezvous.is_file():
            return None
        group = cls(
            rendezvous.parent / rendezvous.read_text(encoding="utf-8"), rank, size, rendezvous
        )
        joined = group.joined()
        recent = time.time() - rendezvous.stat().st_mtime < _STALE_SECONDS
        usable = joined and rank not in joined and (recent or any(map(group.is_alive, joined)))
        return group if usable else None

    def close_rendezvous(self) -> None:
        for path in (self.rendezvous, f"{self.rendezvous}.lock") if self.rendezvous else ():
            with suppress(OSError):
                Path(path).unlink()

    @property
    def own_folder(self) -> Path:
        """For curves and the flight recorder. Rank 0's are the run's."""
        return self._path(self.rank, "") if self.rank else self.folder

    @property
    def weights_path(self) -> Path:
        return self._path(self.rank, "replicas.jsonl")

    def _path(self, rank: int, name: str) -> Path:
        return self.folder / RANKS / str(rank) / name

    def joined(self) -> list[int]:
        return [rank for rank in range(self.size) if self._path(rank, "").is_dir()]

    def is_alive(self, rank: int) -> bool:
        probe = FileLock(self._path(rank, ".alive"))
        try:
            return not probe.acquire(timeout=0)
        except OSError:
            return False
        finally:
            probe.release()

    def leave(self) -> None:
        if self._alive:
            self._alive.release()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A context in which no other rank leaves, or writes the common report."""
        with writing(self.folder), FileLock(self.folder / RANKS / ".lock"):
            yield

    def summary(self, rank: int) -> dict[str, Any]:
        """A rank's own `report`, and its `draws`. Empty before its first."""
        try:
            return read_document(self._path(rank, "account.json"))
        except InputError:
            return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        with writing(self.folder):
            content = strict_json(summary).encode()
            replace_file(self._path(self.rank, "account.json"), content, durable=False)

    def weights(self, rank: int) -> list[dict[str, Any]]:
        if rank not in self._weights:
            self._weights[rank] = LineReader(self._path(rank, "replicas.jsonl")), []
        reader, records = self._weights[rank]
        while fresh := reader.read():
            records += fresh
        return records


def job_of() -> str:
    """Names this process's job among those of one run: by its address, or else by its launcher."""
    known = [os.environ.get(name) for name in _JOB]
    return json.dumps(known) if "MASTER_PORT" in os.environ else str(os.getppid())


def _job_name() -> str:
    known = [os.environ.get(name) for name in _JOB]
    if "RANK" not in os.environ:  # Spawned by a script, which is their parent.
        known.append(str(os.getppid()))
    elif os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        # On one machine, torchrun's scratch folder tells this job from the last on the same port.
        known.append(str(Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent))
    return hashlib.sha256(json.dumps(known).encode()).hexdigest()[:16]
