"""One watched run, from its hooks going in to its final report."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

from workbench.core.findings import Report
from workbench.runs.folder import REPORT, SEEDS, STATUS
from workbench.runs.verdict import RUNNING, mark_inconclusive, why_unfinished
from workbench.runs.writer import RunWriter
from workbench.watching.announcing import Announcer
from workbench.watching.backends.environments.hooks import EnvHooks
from workbench.watching.backends.loggers import follow_loggers
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.children import Children, report_training
from workbench.watching.context import Context
from workbench.watching.coverage import IN_CHILD, Coverage, note_unsupported, why_no_training
from workbench.watching.crash import Failure, explain_crash
from workbench.watching.curves import Curves
from workbench.watching.events import Finish, Finishing, Tick, on
from workbench.watching.folders import CHILDREN
from workbench.watching.incidents import Incidents
from workbench.watching.options import Options, Stop
from workbench.watching.ranks import gathering
from workbench.watching.ranks.draws import Draws
from workbench.watching.ranks.group import RankGroup
from workbench.watching.rule import find_rules
from workbench.watching.seeds import Seeds
from workbench.watching.stopping import Stopper

if TYPE_CHECKING:
    from workbench.watching.backends.torch.backend import TorchBackend
    from workbench.watching.learning.reader import Reader

WRITE_SECONDS = 2.0

current: "Session | None" = None


class Session:
    """Builds the back ends and the rules of one run, and keeps its report up to date on disk.

    It calls them and they emit events; none of them knows the session.
    """

    def __init__(
        self, writer: RunWriter, subject: str, options: Options, group: RankGroup | None = None
    ) -> None:
        global current
        self._writer, self._group = writer, group
        self.context = context = Context(options)
        self._guard = context.findings.guard
        self.report = Report("watch", subject, "cpu", reason=RUNNING.reason)
        self.state, self._exit_status = "running", 0
        self.is_stored = False
        """Whether the latest report reached the disk."""
        self._started = time.monotonic()
        self._write_at = self._gather_at = 0.0
        self._learner = threading.local()
        """Has the attribute `trains` in each thread that has trained or logged."""

        self._stopper = Stopper(context.patches, owns_process=bool(options.arguments))
        context.patches.wrap(threading, "excepthook", self._thread_failed)
        context.events.subscribe(self)
        self._children = Children(context.patches, writer.folder / CHILDREN)
        self._seeds = Seeds(context)
        self._draws = Draws(context) if group else None
        self.curves = Curves(context, writer)
        self._incidents = Incidents(context)
        self._coverage = Coverage(context.findings)
        self._announcer = Announcer(group.folder if group else writer.folder)
        self._reader: Reader | None = None
        self._add_rules(need_torch=False)

        follow_loggers(context, self.curves)
        self._warnings = NumpyWarnings(context)
        EnvHooks(context, self._incidents, self._warnings)
        self._torch: TorchBackend | None = None
        self._write()
        current = self
        context.patches.when_imported("torch", self._on_torch)

    def _add_rules(self, need_torch: bool) -> None:
        for rule in find_rules(need_torch):
            self._coverage.expect(rule)
            self.context.events.subscribe(rule(self.context))

    def _on_torch(self, torch: ModuleType) -> None:
        from workbench.watching.backends.torch import private

        if lack := private.lacks(private.Feature.BASICS):
            note_unsupported(self.context.findings, lack)
            return
        from workbench.watching.backends.torch.backend import TorchBackend
        from workbench.watching.learning.reader import Reader
        from workbench.watching.learning.recurrence import Recurrence
        from workbench.watching.ranks.replicas import Replicas

        self._add_rules(need_torch=True)
        self._torch = TorchBackend(
            self.context, self._writer, self._incidents, self._warnings, self._stopper
        )
        self._reader = Reader(self.context, self._torch.tracing)
        Recurrence(self.context, self._torch.tracing)
        if self._group and self._draws:
            Replicas(self.context, self._torch.models, self._group.weights_path, self._draws)
        self._torch.tracing.resume()

    @on(Tick)
    def _write_or_stop(self, tick: Tick) -> None:
        context = self.context
        self._stopper.follow()
        if context.findings.has_new or time.monotonic() >= self._write_at:
            self._write()
        elif tick.trains and self._announcer.waiting:
            self._announce()
        if tick.trains:
            self._learner.trains = True
            last_step = context.options.stop_after
            if last_step is not None and context.clock.step > last_step:
                self._stopper.stop()

    def _thread_failed(self, original: Callable[[Any], object], ended: Any) -> None:
        """A learner's thread that dies leaves the script's exit status at 0."""
        if isinstance(ended.exc_value, Stop):
            return
        original(ended)
        if isinstance(ended.exc_value, Exception) and hasattr(self._learner, "trains"):
            self._record_crash(ended.exc_value, 1)
            self._announce()

    def _announce(self) -> None:
        """Prints the findings that are ready. Once the script has ended, the report does that."""
        if self.state != "running" or not self.context.options.announces or current is not self:
            self._announcer.close()
            return
        with self._guard("printing a finding"):
            self._incidents.review()
            unsettled = self._incidents.unsettled()
            unsettled |= self._reader.unsettled() if self._reader else set()
            found = self.context.findings.in_order()
            self._announcer.see(found, self.context.clock.step, unsettled)

    def _record_crash(self, error: BaseException, status: int) -> None:
        with self._guard("explaining the script's failure"):
            failure, torch = Failure(error), self._torch
            with torch.after_crash(failure.frames) if torch else nullcontext():
                tracing = torch.tracing if torch else None
                explain_crash(
                    failure, status, self.context, self._incidents, self._warnings, tracing
                )

    def ended_by(self, error: BaseException) -> None:
        """Records the exception that ended the script, while its frames can still be read."""
        if isinstance(error, Stop) or self._stopper.from_elsewhere:
            self.state = "stopped"
        elif isinstance(error, KeyboardInterrupt):
            self.state, self._exit_status = "interrupted", 130
        elif not (isinstance(error, SystemExit) and error.code in (0, None)):
            code = error.code if isinstance(error, SystemExit) else 1
            self.state, self._exit_status = "failed", code if isinstance(code, int) else 1
            self._record_crash(error, self._exit_status)
        self._write()

    def finish(self) -> Report:
        """Makes the final checks, takes all hooks out, and writes the final report."""
        global current
        self._stopper.release()
        if current is not self:
            return self.report
        current, context = None, self.context
        with self._guard("finishing"):
            if self._torch:
                self._torch.finish()
        with self._torch.tracing.unobserved() if self._torch else nullcontext():
            context.events.emit(Finishing())
            context.events.emit(Finish())
        context.patches.undo()
        context.events.close()
        if self.state == "running":
            self.state = "stopped" if self._stopper.from_elsewhere else "finished"
        self._write()
        with self._guard("printing a finding"):
            self._announcer.retract(self.report.findings)
        self._children.close()
        with self._guard("writing the run folder"):
            self._writer.write_document(SEEDS, self._seeds.recorded())
            # The supervisor, or the last of several ranks, may yet add to them.
            if not (context.options.arguments or self._group):
                self._writer.write_findings(self.report.findings)
        self._writer.close()
        return self.report

    def _write(self) -> None:
        self._write_at, self.context.findings.has_new = time.monotonic() + WRITE_SECONDS, False
        self.curves.flush()
        self._announce()
        with self._guard("updating the report"):
            self._update_report()
        self.is_stored, passing = False, self.state == "running"
        with self._guard("writing the run folder"):
            if self._torch:
                self._torch.recorder.write()
            if self._group and self._draws:
                self._tell_other_ranks(self._group, self._draws)
            else:
                self._writer.write_document(REPORT, self.report.to_dict(), passing)
                status = {"state": self.state, "step": self.context.clock.step}
                self._writer.write_document(STATUS, status, passing)
            self.is_stored = True

    def _tell_other_ranks(self, group: RankGroup, draws: Draws) -> None:
        group.write_summary({"report": self.report.to_dict(), "draws": draws.recorded()})
        if group.rank == 0 and self.state == "running" and time.monotonic() >= self._gather_at:
            with group.locked():
                started, ignore = time.monotonic(), self.context.options.ignore
                gathering.publish(group, gathering.gather(group, self.report, ignore))
            # Every rank waits for this one, so gathering gets a fiftieth of its time.
            self._gather_at = started + 50 * (time.monotonic() - started)

    def _update_report(self) -> None:
        findings, clock = self.context.findings, self.context.clock
        report, torch = self.report, self._torch
        schedule = torch.tracing.schedule if torch else None
        data: dict[str, Any] = {
            "run": str(self._writer.folder),
            "state": self.state,
            "exit_status": self._exit_status,
            "seconds": time.monotonic() - self._started,
            "steps": clock.step,
            "env_steps": clock.env_steps,
            "backward_passes": schedule.updates if schedule else 0,
            "traced_backward_passes": schedule.traced_updates if schedule else 0,
            "traced_operations": torch.tracing.tracer.count if torch else 0,
            "recorder": dict(torch.recorder.saved) if torch else {},
            "series": {name: dict(series) for name, series in list(self.curves.series.items())},
            "return": self.curves.trend(),
        }
        if understood := self.context.understanding.to_dict():
            data["learning"] = understood
        report.data, report.findings = data, findings.in_order()
        report.device = "+".join(sorted(torch.devices)) if torch and torch.devices else "cpu"
        for lack in torch.lacks() if torch else ():
            note_unsupported(findings, lack)
        report.checked, report.not_checked = self._coverage.lists(data, sys.modules)
        doubts = [why_unfinished(report), *list(findings.doubts.values())]
        if self._children.trained:
            data["child_trained"] = True
            doubts.append(IN_CHILD)
        doubts += [] if findings.trained else [why_no_training(data, sys.modules)]
        report.reason = ""
        if doubt := next(filter(None, doubts), None):
            mark_inconclusive(report, doubt)
        data["irrelevant"] = self._coverage.irrelevant(report, self.context.understanding.parts)


def _leave_child_alone() -> None:
    """A forked worker must not write in its parent's run."""
    global current
    if current:
        parent, current = current, None
        parent.context.patches.undo()
        report_training(parent._children.folder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
