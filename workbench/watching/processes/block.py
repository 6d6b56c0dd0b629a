"""Makes the process that has a `with` block the host of a run, whose children are followed."""

import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.runs.writer import RunWriter
from workbench.watching.options import Options
from workbench.watching.processes import lifetime  # noqa: F401 (It gives each fork a session.)
from workbench.watching.processes.family import POLL_SECONDS, Family
from workbench.watching.processes.inheritance import HOOK, Inheritance
from workbench.watching.processes.member import Member
from workbench.watching.ranks.group import RankGroup
from workbench.watching.session import Session

# For the child of a fork server that is older than the block, and so has not inherited the hook.
_ON_ARRIVAL = """
try:
    hook = {{"__file__": {path!r}, "__name__": "hook"}}
    with open({path!r}, "rb") as file:
        exec(compile(file.read(), {path!r}, "exec"), hook)
    hook["follow"]({ticket!r})
except Exception:
    pass
"""


class Block:
    """The session of a `with` block, and the family of the processes that are started in it."""

    def __init__(
        self, writer: RunWriter, subject: str, options: Options, group: RankGroup | None = None
    ) -> None:
        self._family = family = Family(writer, subject, options, group)
        self.session = Session(Member(family.meeting, 0, family), family.options)
        self._pid, self._ended = os.getpid(), threading.Event()
        self._was_stopped = False
        self._thread: threading.Thread | None = None
        self._inheritance = Inheritance(str(family.meeting), 1, self._see_child)
        patches = self.session.context.patches
        patches.when_imported("multiprocessing.spawn", self._on_spawn)
        if hasattr(os, "fork"):
            patches.wrap(os, "fork", self._fork)

    @property
    def is_forked(self) -> bool:
        """Whether this is a child, which leaves the block as its parent will."""
        return os.getpid() != self._pid

    def finish(self) -> bool:
        """Completes the report, once. Returns whether training was stopped in any process."""
        if not (self.is_forked or self._ended.is_set()):
            self._ended.set()
            self._inheritance.end()
            with closing(self._family.writer) as writer, closing(self._family):
                report = self.session.finish()
                with self.session.context.findings.guard("writing the run folder"):
                    if not self._family.options.group:  # The last of the ranks may add to them.
                        writer.write_findings(report.findings)
            self._was_stopped = report.data.get("state") == "stopped"
        return self._was_stopped

    def _on_spawn(self, spawn: ModuleType) -> None:
        path = str(Path(HOOK, "sitecustomize.py"))
        arrival = _RunsWhenUnpickled(_ON_ARRIVAL.format(path=path, ticket=self._inheritance.ticket))

        def prepare(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
            self._see_child()
            return original(*args, **kwargs) | {"workbench": arrival}

        self.session.context.patches.wrap(spawn, "get_preparation_data", prepare)

    def _fork(self, original: Callable[[], int]) -> int:
        if pid := original():
            self._see_child()
        return pid

    def _see_child(self) -> None:
        """From the first child on, a thread polls: the block's own may do nothing but wait."""
        if not (self._thread or self.is_forked):
            self._thread = threading.Thread(target=self._poll, name="workbench-host", daemon=True)
            with suppress(RuntimeError):  # Python is shutting down.
                self._thread.start()

    def _poll(self) -> None:
        while not self._ended.wait(POLL_SECONDS):
            with suppress(Exception):  # The final report does not depend on it.
                self._family.poll()
                if self._family.is_stuck:
                    self.session.stop()


class _RunsWhenUnpickled:
    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, {})
