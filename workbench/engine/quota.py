"""What guests, the visitors who may not run code, may use. docs/teaching.md has the same table.

The server decides here, from what jobs report; `confinement` holds a worker to it.
"""

import functools
import hashlib
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from workbench.core.errors import InputError, SettingError
from workbench.core.scratch import ScratchFolder
from workbench.core.settings import Settings
from workbench.runs.folder import runs_folder, shared_folders

MB = 1_000_000

JOB_MEMORY = 400 * MB
SMALL_JOB_MEMORY = 10 * MB
"""A job of this size starts however full the server is."""
SLICE_CPU_SECONDS = 10.0
JOB_CPU_SECONDS = 900.0
TAB_DISK, ADDRESS_DISK, SERVER_DISK = 200 * MB, 1000 * MB, 4000 * MB
LEAST_RUN_BYTES = MB
"""What even an empty run counts as, so that their number is bounded too."""
FREE_DISK = 1000 * MB

UNTRUSTED = "Only a trusted visitor may load code or files."
_OWNER = ".guest"
"""In a guest's run: a digest of the browser's name, so that it is theirs after a restart too."""


@dataclass(frozen=True, eq=False)
class Account:
    """One browser tab, to which the time, memory and disk of its jobs are charged."""

    guest: bool = False
    address: str = ""
    browser: str = ""
    """A random name that all tabs of one browser share."""


Claims = list[tuple[Account, int]]
"""The memory of each of the other jobs."""


@dataclass(frozen=True)
class Allowance:
    """What a guest's job may use during one request."""

    memory: int
    memory_now: int
    """A job that needs more than this, but no more than `memory`, waits."""
    disk: int
    slice_seconds: float
    job_seconds: float
    spent_seconds: float = 0
    """What its run had used before it was resumed."""


class _Use(NamedTuple):
    """What one guest's run has used."""

    owner: Account
    disk: int
    cpu_seconds: float


class Quotas:
    """Keeps count of what guests have used, and works out each job's allowance."""

    def __init__(self) -> None:
        self.memory = psutil.virtual_memory().total // 4
        """For all guests' jobs together."""
        self._runs: dict[Path, _Use] = {}

    def record(self, account: Account, run: Path, size: int, cpu_seconds: float = 0) -> None:
        self._runs[run] = _Use(account, max(size, LEAST_RUN_BYTES), cpu_seconds)
        if run not in self._owners:
            self._owners[run] = _digest(account.browser)
            with suppress(OSError):
                (run / _OWNER).write_text(self._owners[run])

    def runs_of(self, browser: str) -> set[Path]:
        """The runs that guests' tabs in that browser have made."""
        digest = _digest(browser)
        return {run for run, owner in self._owners.items() if owner == digest}

    def memory_now(self, account: Account, claims: Claims) -> int:
        """One address can take only half, so that it cannot keep everybody else queued."""
        server, address = self.memory, max(self.memory // 2, JOB_MEMORY)
        for owner, size in claims:
            server -= size
            address -= size * (owner.address == account.address)
        return max(SMALL_JOB_MEMORY, min(server, address))

    def allowance(self, account: Account, claims: Claims, run: Path | None) -> Allowance:
        """`run` is the job's own folder, if it has one."""
        tab, address, server = TAB_DISK, ADDRESS_DISK, SERVER_DISK
        for folder, (owner, size, _) in self._runs.items():
            if folder != run:
                tab -= size * (owner is account)
                address -= size * (owner.address == account.address)
                server -= size
        return Allowance(
            memory=min(JOB_MEMORY, self.memory),
            memory_now=self.memory_now(account, claims),
            disk=min(tab, address, server),
            slice_seconds=SLICE_CPU_SECONDS,
            job_seconds=JOB_CPU_SECONDS,
            spent_seconds=self._runs[run].cpu_seconds if run in self._runs else 0,
        )

    @functools.cached_property
    def _owners(self) -> dict[Path, str]:
        """The digest of each guest's run, at first of those from before this start."""
        owners = {}
        for mark in runs_folder().glob(f"*/{_OWNER}"):
            with suppress(OSError, ValueError):
                owners[mark.parent] = mark.read_text()
        return owners


def _digest(browser: str) -> str:
    return hashlib.sha256(browser.encode()).hexdigest()


def admit(account: Account, settings: Settings, typed: bool = False) -> Settings:
    """Every job's settings pass through here. Raises SettingError if they are not allowed.

    If the visitor `typed` them, they may name no file at all: the page names uploads itself.
    """
    if not account.guest:
        return settings
    if settings.names_server_files and (typed or not _reads_only_public_files(settings)):
        raise SettingError(_cause_of_naming(settings), UNTRUSTED)
    threads = getattr(settings, "threads", 1)
    if threads not in (1, None):
        raise SettingError("threads", "a guest's job has one thread.")
    return settings if threads else settings.changed({"threads": 1})


def _cause_of_naming(settings: Settings) -> str:
    """The setting to blame for `names_server_files`, or "" if no single one is."""
    for name, field in settings.fields().items():
        values = settings.values() | {name: field.default}
        if not type(settings)(**values).names_server_files:
            return name
    return ""


def require_free_disk(place: Path) -> None:
    existing = next(folder for folder in (place, *place.parents) if folder.exists())
    if shutil.disk_usage(existing).free < FREE_DISK:
        raise InputError("The server's disk is nearly full.")


@functools.cache
def _uploads() -> ScratchFolder:
    return ScratchFolder("uploads")


def uploads_folder() -> Path:
    """The temporary folder for visitors' uploads, which is removed when the server ends."""
    return Path(_uploads().name).resolve()


def _reads_only_public_files(settings: Settings) -> bool:
    shared = shared_folders(runs_folder())
    paths = [Path(name).absolute() for name in settings.files_read]
    return bool(paths) and all(
        ".." not in path.parts and (path in shared or path.is_relative_to(uploads_folder()))
        for path in paths
    )
