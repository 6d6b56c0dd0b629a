"""The host's side of a run: it hears from all the processes, and writes the one report.

The host is the supervisor, or the process that has the `with` block.
"""

import json
import os
import shlex
import shutil
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from workbench.core.credentials import mask_arguments
from workbench.core.errors import InputError, writing
from workbench.core.findings import Report
from workbench.runs.folder import MANIFEST, REPORT, SEEDS, STATUS, read_document
from workbench.runs.lines import LineReader
from workbench.runs.verdict import RUNNING, UNFINISHED, UNSEEN, Doubt, mark_inconclusive
from workbench.runs.writer import RunWriter
from workbench.watching.options import Options
from workbench.watching.processes import descendants, journal
from workbench.watching.processes.accounts import Account
from workbench.watching.processes.member import ACCOUNT, CLAIMS, ORDERS, REPLICAS
from workbench.watching.processes.merging import merge
from workbench.watching.ranks import gathering
from workbench.watching.ranks.group import RankGroup

POLL_SECONDS = 0.25
STUCK_SECONDS = 10.0
"""After a stop in one process, the others are ended once nothing has trained for so long."""
NO_HOOK = (
    "it did not run the start-up hook, which comes through PYTHONPATH. Add to that variable "
    "instead of replacing it, put no other sitecustomize.py ahead of it, "
    "and leave out -I, -E and -S"
)
_MEETING = ".watching"
_IDLE_SECONDS = 0.5
_SHARE_OF_TIME = 0.005
"""What looking for processes may cost, and what gathering may."""


class Family:
    """The processes of one run, or of one rank's part of it, as their host knows them."""

    ends_as_planned = False
    """Whether it is in good order when the command is ended for `why_end_now`."""

    def __init__(
        self, writer: RunWriter, subject: str, options: Options, group: RankGroup | None = None
    ) -> None:
        self.writer, self._group, self._subject = writer, group, subject
        if group:
            options = replace(options, group=(str(group.folder), group.rank, group.size))
        self.options = options
        self.meeting = writer.folder.absolute() / _MEETING
        # The arguments may hold a credential, so they are never written down as they are.
        stored = asdict(replace(options, arguments=mask_arguments(options.arguments)))
        orders = {"subject": subject, "options": stored, "supervisor": os.getpid()}
        with writing(writer.folder):
            (self.meeting / CLAIMS).mkdir(parents=True)
            (self.meeting / ORDERS).write_text(json.dumps(orders), encoding="utf-8")
            (self.meeting / journal.NAME).touch()
        self.heard: dict[str, dict[int, str]] = {}
        """The journal: by kind of line and by process id, the latest detail."""
        self.is_lost = False
        """Whether the run's folder has gone."""
        self._offset = 0
        self._turns: list[int] = []
        self._stored: dict[str, tuple[Any, dict[str, Any]]] = {}
        """By key: the version of an account's file, and its content."""
        self._keys: dict[int, str] = {}
        """By the id of a live process: its key. Another may get that id later."""
        self._statuses: dict[str, int] = {}
        self._own: dict[str, Any] | None = None
        self._draws: dict[str, Any] | None = None
        self._weights: dict[str, tuple[LineReader, list[dict[str, Any]]]] = {}
        self._earlier = descendants.children_of(os.getpid())
        self._strays: dict[int, str] = {}
        self._look_at = self._publish_at = self._gather_at = 0.0
        self._progress: tuple[Any, float] = None, 0.0
        self._has_versions = False
        self._lock = threading.RLock()

    def _of(self, kind: str) -> dict[int, str]:
        return self.heard.get(kind, {})

    # While it runs

    def poll(self) -> None:
        """Call it every `POLL_SECONDS`."""
        with self._lock, suppress(InputError):  # The final report will say what cannot be written.
            if (started := time.monotonic()) >= self._look_at:
                self._look_for_strays()
                self._look_at = started + (time.monotonic() - started) / _SHARE_OF_TIME
            is_open = not self._own or self._own["report"].data["state"] == "running"
            if (started := time.monotonic()) >= self._publish_at and is_open and self._read():
                self.publish()
                self._publish_at = started + min(2, (time.monotonic() - started) / _SHARE_OF_TIME)

    def _read_journal(self) -> None:
        try:
            lines, self._offset = journal.read(str(self.meeting), self._offset)
        except OSError:
            lines, self.is_lost = [], True
        for kind, pid, detail in lines:
            if kind == "tells":
                self._stored[detail], self._keys[pid] = (None, {}), detail
            elif kind in ("ended", "killed"):
                # A parent ends its idle workers by a signal, and that is no failure of theirs.
                is_meant = kind == "killed" or -int(detail) in (signal.SIGTERM, signal.SIGINT)
                if (key := self._keys.pop(pid, None)) and not is_meant:
                    self._statuses[key] = int(detail)
            else:
                self.heard.setdefault(kind, {})[pid] = detail
                self._turns += [pid] * (kind == "watching")

    def _read(self) -> bool:
        """Reads the journal and the accounts, and returns whether an account has changed."""
        self._read_journal()
        changed = False
        for key, (version, _) in list(self._stored.items()):
            with suppress(OSError, InputError):
                path = self.meeting / f"{key}{ACCOUNT}"
                if (new := ((facts := path.stat()).st_mtime_ns, facts.st_ino)) != version:
                    self._stored[key], changed = (new, read_document(path)), True
        return changed

    def _look_for_strays(self) -> None:
        """Finds Pythons that have loaded torch, and never ran the hook."""
        unknown = [
            pid
            for pid, parent in descendants.beneath(os.getpid(), self._earlier)
            if pid not in self._of("watching") and pid not in self._strays
            if descendants.runs_torch(pid, parent)
        ]
        self._read_journal()  # Only now: a process writes its line before it loads torch.
        for pid in unknown:
            if pid not in self._of("watching") and not self.is_lost:
                self._strays[pid] = shlex.join(mask_arguments(descendants.command_of(pid)))[:200]

    @property
    def is_stuck(self) -> bool:
        """Whether a child has stopped its training, and the rest seem to be waiting for it."""
        with self._lock:
            if not self._of("stopped"):
                return False
            steps = [account.counts(self.meeting)["steps"] for account in self._accounts()]
            progress = steps, self._own and self._own["report"].data["steps"], len(self._turns)
            if progress != self._progress[0]:
                self._progress = progress, time.monotonic()
            return time.monotonic() - self._progress[1] > STUCK_SECONDS

    def why_end_now(self) -> str:
        """Says why the command is to be ended, if it is."""
        words = "Training was stopped in a child process, so the rest of the command is ended too."
        return words * self.is_stuck

    def _accounts(self) -> list[Account]:
        return [Account.from_dict(stored) for _, stored in self._stored.values() if stored]

    def alive(self) -> list[int]:
        """Lists the run's Pythons that have not ended."""
        self._read_journal()
        births = self._of("started") | self._of("watching")
        return [pid for pid, birth in births.items() if birth and journal.birth(pid) == birth]

    def publish(self, own: dict[str, Any] | None = None) -> Report:
        """Writes the report so far, and returns it. The `with` block gives its `own` account."""
        with self._lock:
            self._own = own = own or self._own
            self._read()
            if own and own["report"].data["state"] != "running":
                report = self.conclude()
            else:
                report = self._merged(self._accounts(), False) or self.blank_report()
                report.data["state"] = "running"
                mark_inconclusive(report, RUNNING)
            self._write(report)
            return report

    def blank_report(self) -> Report:
        data = {"run": str(self.writer.folder), "state": "finished", "exit_status": 0}
        data |= {"steps": 0, "env_steps": 0, "backward_passes": 0, "series": {}, "recorder": {}}
        return Report("watch", self._subject, "cpu", data=data)

    def _merged(self, accounts: list[Account], command_failed: bool) -> Report | None:
        if self._own and not accounts:
            self._draws = self._own["draws"]
            own: Report = self._own["report"]
            return replace(own)
        accounts = [Account.from_dict(self._own), *accounts] if self._own else accounts
        self._draws = next((a.draws for a in accounts if a.draws and not a.depth), None)
        self._note_versions(accounts)
        report = merge(accounts, self._weights_of, self.options.ignore, command_failed)
        if report:
            report.data["run"] = str(self.writer.folder)
        return report

    def _weights_of(self, account: Account) -> list[dict[str, Any]]:
        path = self.meeting / f"{account.key}{REPLICAS}"
        reader, records = self._weights.setdefault(account.key, (LineReader(path), []))
        while fresh := reader.read():
            records += fresh
        return records

    def _note_versions(self, accounts: list[Account]) -> None:
        """The manifest gets those of the environment that trains, which may not be the host's."""
        if self._has_versions or self._own or (self._group and self._group.rank) or not accounts:
            return
        lead = max(accounts, key=lambda account: account.trains)
        self._has_versions = self._write_versions(lead.versions) and lead.trains

    def _write_versions(self, versions: dict[str, str]) -> bool:
        with suppress(InputError):
            manifest = read_document(self.writer.folder / MANIFEST)
            if manifest["versions"] != versions:
                self.writer.write_document(MANIFEST, manifest | {"versions": versions})
            return True
        return False

    def _write(self, report: Report) -> None:
        passing = report.data["state"] == "running"
        if self._group:
            self.tell_other_ranks(self._group, report)
        else:
            self.writer.write_document(REPORT, report.to_dict(), passing)
            status = {"state": report.data["state"], "step": report.data["steps"]}
            self.writer.write_document(STATUS, status, passing)

    def tell_other_ranks(self, group: RankGroup, report: Report) -> None:
        draws = {"draws": self._draws} if self._draws else {}
        group.write_summary({"report": report.to_dict(), **draws})
        is_due = report.data["state"] == "running" and time.monotonic() >= self._gather_at
        if group.rank == 0 and is_due:
            with group.locked():
                started = time.monotonic()
                gathering.publish(group, gathering.gather(group, report, self.options.ignore))
            # Every rank waits for this one, so gathering gets a fiftieth of its time.
            self._gather_at = started + 50 * (time.monotonic() - started)

    # At the end

    def conclude(self, status: int = 0, interruption: int = 0) -> Report:
        """Gives the final report. The command has this exit `status`, perhaps through a signal."""
        with self._lock:
            self._read()
            busy = self._still_working()
            self._read()
            accounts = self._accounts()
            # The command's process has several if it ran a sweep, or replaced its program.
            main = next((account for account in accounts[::-1] if account.is_main), None)
            for account in accounts:
                own_status = status if account is main else self._statuses.get(account.key)
                account.settle(self.meeting, own_status, interruption)
            report = self._merged(accounts, bool(status)) or self.blank_report()
            if why := self.why_unwatched():
                mark_inconclusive(report, Doubt(UNSEEN.code, why))
            elif busy and not interruption:
                why = f"{busy[0].label} was still training when the run ended. Wait for it to end."
                mark_inconclusive(report, Doubt(UNFINISHED.code, why))
            return report

    def _still_working(self) -> list[Account]:
        """A pool's or Ray's worker lives on, but is idle."""
        running = [a for a in self._accounts() if a.state == "running" and a.trains]
        running = [account for account in running if journal.birth(account.pid)]
        before = [account.counts(self.meeting) for account in running]
        alive = descendants.wait_for_end([account.pid for account in running], _IDLE_SECONDS)
        pairs = zip(running, before, strict=True)
        return [a for a, counts in pairs if a.pid in alive and a.counts(self.meeting) != counts]

    def why_unwatched(self) -> str:
        """Says why a process that may have trained was not watched, if there is one."""
        for pid in (*self._of("broken"), *self._of("missed"), *self._strays):
            if old := self._of("old").get(pid):
                return too_old(old)
            which = f"`{self._strays[pid]}`" if pid in self._strays else f"Process id {pid}"
            return f"{which} was not watched: {self._of('broken').get(pid, NO_HOOK)}."
        return ""

    @property
    def has_accounts(self) -> bool:
        return bool(self._stored)

    def seeds(self) -> dict[str, Any]:
        """Gives each process's recorded seeds, by the turn in which it got its session."""
        found = {}
        for account in self._accounts():
            with suppress(InputError, ValueError):
                turn = len(self._turns) - 1 - self._turns[::-1].index(account.pid)
                if account.folder:
                    found[str(turn)] = read_document(Path(account.folder, SEEDS))
        return found

    def close(self) -> None:
        """Processes that outlive the run see by this that they need not watch any more."""
        with self._lock:
            shutil.rmtree(self.meeting, ignore_errors=True)


def too_old(detail: str) -> str:
    release, _, program = detail.partition(" ")
    return f"{program} is Python {release}, so it was not watched. That needs Python 3.10 or later."
