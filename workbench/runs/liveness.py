"""Whether a run still has a writer. A killed one cannot say that it has gone."""

import hashlib
import platform
from pathlib import Path

from workbench.core.scratch import may_be_held
from workbench.runs.folder import LOCK, RANKS, WRITER

_FOREIGN_SECONDS = 600


def machine_mark() -> bytes:
    """A digest, since run folders get shared."""
    return hashlib.sha256(platform.node().encode(errors="replace")).hexdigest()[:16].encode()


def is_abandoned(run: Path, seconds_idle: float) -> bool:
    """Another machine's lock may not show here, so its run must also have been silent for long."""
    if any(map(may_be_held, [run / LOCK, *run.glob(f"{RANKS}/*/.alive")])):
        return False
    try:
        written_here = (run / WRITER).read_bytes() == machine_mark()
    except OSError:
        written_here = False
    return written_here or seconds_idle > _FOREIGN_SECONDS
