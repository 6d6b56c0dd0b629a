"""Where one process of a run writes: its account for the run's host, its curves and its files."""

import faulthandler
import hashlib
import itertools
import json
import os
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.core.credentials import mask_arguments
from workbench.core.errors import InputError, writing
from workbench.core.files import replace_file, strict_json
from workbench.core.findings import Report
from workbench.runs.folder import METRICS, PROCESSES
from workbench.runs.lines import LineWriter
from workbench.runs.writer import RunWriter, versions
from workbench.watching.options import Options
from workbench.watching.processes import journal
from workbench.watching.processes.remains import Remains
from workbench.watching.ranks.group import RankGroup, job_of, place_in_job

if TYPE_CHECKING:
    from workbench.watching.processes.family import Family

ORDERS, CLAIMS = "orders.json", "claims"
ACCOUNT, REMAINS, CRASH_TRACE, REPLICAS = (
    ".account.json",
    ".remains",
    ".crash.txt",
    ".replicas.jsonl",
)
"""The ends of the names of a process's files, which start with its key."""
_RUN_FILES = "the run's own files"


class Member(RunWriter):
    """Writes for one process. It leaves nothing in the report until it is asked to `store`.

    The run's folder is shared: the first process that trains keeps its flight recorder there, and
    the first that logs a curve keeps the curve's plain name.
    """

    def __init__(self, meeting: Path, depth: int, host: "Family | None" = None) -> None:
        """`meeting` is the run's folder of working files, and `depth` counts the Pythons above.

        The process that has the `with` block gives its `host`.
        """
        self.meeting, self.run, self.depth, self.host = meeting, meeting.parent, depth, host
        orders = json.loads((meeting / ORDERS).read_text(encoding="utf-8"))
        self.subject: str = orders["subject"]
        self.options = Options(**orders["options"])
        self.is_main = bool(host) or (not depth and os.getppid() == orders["supervisor"])
        """Whether it is the command's own process, or has the `with` block."""
        self._key = f"{os.getpid()}-{time.monotonic_ns()}"
        self._names: dict[str, str] = {}
        self._metrics_file: LineWriter | None = None
        self.has_told = self.traces_crashes = False
        self.job = ""
        """The settings of the job that it runs, if it is one of a sweep."""
        self.learns = False
        """Whether it has made a network or an optimiser."""
        self.remains = Remains() if host else Remains.create(self.path(REMAINS))
        if host:
            vars(self)["folder"] = self.run
            self._claim(_RUN_FILES)

    def path(self, ending: str) -> Path:
        return self.meeting / f"{self._key}{ending}"

    @property
    def replicas_path(self) -> Path:
        if group := self.options.group:
            return RankGroup(Path(group[0]), *group[1:]).weights_path
        return self.path(REPLICAS)

    @property
    def is_over(self) -> bool:
        """Whether the run has ended, and this process has outlived it."""
        return not (self.is_main or (self.meeting / ORDERS).exists())

    @property
    def rank(self) -> tuple[int, int] | None:
        """Its rank and the number of ranks, unless each rank has a watch of its own."""
        return None if self.options.group else place_in_job()

    @cached_property
    def number(self) -> int:
        if self.is_main and self._claim("process 0"):
            return 0
        return next(number for number in itertools.count(1) if self._claim(f"process {number}"))

    @cached_property
    def folder(self) -> Path:  # type: ignore[override]
        leads = (self.is_main or self.learns) and not self._is_later_rank
        return self.run if leads and self._claim(_RUN_FILES) else self._own_folder

    @property
    def _is_later_rank(self) -> bool:
        return not self.host and bool((self.rank or [0])[0])

    @cached_property
    def _own_folder(self) -> Path:
        folder = self.run / PROCESSES / str(self.number)
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
        return folder

    def _claim(self, name: str) -> bool:
        """Returns whether this process is the first of the run to ask for it."""
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]
        with writing(self.run):
            try:
                (self.meeting / CLAIMS / digest).touch(exist_ok=False)
            except FileExistsError:
                return False
        return True

    def keep_point(self, step: int, name: str, value: float) -> None:
        """Keeps a point that will be written later, in case the process ends before that."""
        if not self.host:
            with suppress(InputError):
                self.remains.keep_point(step, self._names.get(name) or self._curve(name), value)

    def add_points(self, records: list[dict[str, float]]) -> None:
        if records and not self.is_over:
            named = [{self._curve(name): v for name, v in each.items()} for each in records]
            with writing(self.run):
                self._metrics_file = self._metrics_file or LineWriter(
                    self._metrics_path, shared=True
                )
                self._metrics_file.append(*named)
        self.remains.forget_points()

    @cached_property
    def _metrics_path(self) -> Path:
        return (self._own_folder if self._is_later_rank else self.run) / METRICS

    def _curve(self, name: str) -> str:
        if name not in self._names:
            plain = name == "step" or self._is_later_rank or self._claim(f"curve {name}")
            self._names[name] = name if plain else f"{name} (process {self.number})"
        return self._names[name]

    def store(self, report: Report, **more: Any) -> Report:
        """Hands over this process's account. Returns the report of as much as it knows."""
        data, rank = report.data, self.rank
        data["series"] = {self._names.get(name, name): s for name, s in data["series"].items()}
        account = more | {"pid": os.getpid(), "depth": self.depth, "is_main": self.is_main}
        account |= {
            "number": self.number,
            "name": self.job[:80] or process_name(),
            "time": time.time(),
        }
        account |= {"key": self._key, "place": rank and [job_of(), *rank]}
        account |= {"folder": str(vars(self).get("folder", "")), "learns": self.learns}
        if self.host:
            return self.host.publish(account | {"report": report, "has_block": True})
        self.remains.head.is_behind = True
        with writing(self.run):
            account |= {"versions": self._versions}
            if self._metrics_file:
                account["metrics"] = str(self._metrics_path), self._metrics_path.stat().st_size
            content = strict_json(account | {"report": report.to_dict()})
            replace_file(self.path(ACCOUNT), content.encode(), durable=False)
        self.remains.head.is_behind = False
        if not self.has_told:
            self.has_told = self.note("tells", self._key)
            self.traces_crashes = not faulthandler.is_enabled()
            if self.traces_crashes:
                faulthandler.enable(
                    os.open(self.path(CRASH_TRACE), os.O_WRONLY | os.O_CREAT, 0o644)
                )
        return report

    @cached_property
    def _versions(self) -> dict[str, str]:
        return versions()

    def note(self, kind: str, detail: object = "") -> bool:
        return journal.note(str(self.meeting), kind, detail)

    def close(self) -> None:
        if self._metrics_file:
            self._metrics_file.close()
        if not self.has_told:  # A data loader starts new workers for every epoch.
            with suppress(OSError):
                self.path(REMAINS).unlink()


def process_name() -> str:
    """Gives the name that `multiprocessing` has for this process, or else its command line."""
    library = sys.modules.get("multiprocessing.process")
    if library and library.parent_process():
        return str(library.current_process().name)
    program, *arguments = map(str, sys.argv or [""])
    if program.endswith("default_worker.py") and "ray" in sys.modules:
        return "a Ray worker"
    return " ".join(mask_arguments([Path(program).name, *arguments]))[:80]
