"""The watcher in one process, from its hooks going in to its final report."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Report
from workbench.runs.folder import SEEDS
from workbench.runs.verdict import RUNNING, Doubt, mark_inconclusive, why_unfinished
from workbench.watching.announcing import Announcer
from workbench.watching.backends.environments.hooks import EnvHooks
from workbench.watching.backends.loggers import follow_loggers
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.coverage import Coverage, note_unsupported, why_no_training
from workbench.watching.crash import Failure, explain_crash
from workbench.watching.curves import Curves
from workbench.watching.events import (
    Backward,
    EnvReset,
    Finish,
    Finishing,
    FirstNonFinite,
    MayEnd,
    OptimiserMade,
    Review,
    Tick,
    WindowOpened,
    on,
)
from workbench.watching.findings import SCRIPT_ERROR
from workbench.watching.incidents import Incidents
from workbench.watching.options import Options, Stop
from workbench.watching.processes.member import Member
from workbench.watching.processes.networks import at_first_network
from workbench.watching.ranks.draws import Draws
from workbench.watching.rule import find_rules
from workbench.watching.seeds import Seeds
from workbench.watching.sources import LoadedModules
from workbench.watching.stopping import Stopper

if TYPE_CHECKING:
    from workbench.watching.backends.torch.backend import TorchBackend
    from workbench.watching.learning.reader import Reader

WRITE_SECONDS = 2.0
REVIEWS_PER_RUN = 32
"""The final verdicts are foreseen after each of the first steps, then this share of a run apart."""

current: "Session | None" = None


class Session:
    """Builds the back ends and the rules of one process, and keeps its report up to date on disk.

    It calls them and they emit events; none of them knows the session. In a child process it is
    dormant until that touches a network, and checks only what environments return.
    """

    def __init__(self, member: Member, options: Options) -> None:
        global current
        self.member = member
        self.context = context = Context(options, member.remains.clock, bool(member.depth))
        self._guard = context.findings.guard
        self.report = Report("watch", member.subject, "cpu", reason=RUNNING.reason)
        """Of this process; in a `with` block, of its children too."""
        self.state, self._exit_status = "running", 0
        self.is_stored = False
        """Whether the latest report reached the disk."""
        self._started = time.monotonic()
        self._write_at = 0.0
        self._review_at, self._caught_up_at = 1, 0
        self._foreseen: object = None
        """A digest of the final report as it was last foreseen on disk."""
        self._failed_tasks: list[dict[str, Any]] = []
        self._learner = threading.local()
        """Has the attribute `trains` in each thread that has trained or logged."""

        self._stopper = Stopper(context.patches, not member.host, self._on_stop)
        context.patches.wrap(threading, "excepthook", self._thread_failed)
        self._is_dormant, self._has_seeds = True, False
        self._torch: TorchBackend | None = None
        self._reader: Reader | None = None
        self._draws = Draws(context) if options.group and not member.depth else None
        context.events.subscribe(self)
        self._seeds, self._modules = Seeds(context), LoadedModules(member.meeting)
        self.curves = Curves(context, member)
        self._incidents = Incidents(context)
        self._coverage = Coverage(context.findings)
        self._announcer = Announcer(Path(options.group[0]) if options.group else member.run)
        if not member.depth:
            self._wake()

        follow_loggers(context, self.curves)
        self._warnings = NumpyWarnings(context)
        EnvHooks(context, self._incidents, self._warnings)
        self._write()
        current = self
        if not member.depth or options.trace_from is not None:
            context.patches.when_imported("torch", self._on_torch)
        if member.depth:
            at_first_network(context, self._on_network)

    def _wake(self) -> None:
        self._is_dormant = False
        self.context.events.subscribe(self.curves)
        self._add_rules(need_torch=False)

    def _on_network(self) -> None:
        self.member.learns = True
        self._wake()
        if not self._torch:
            self._on_torch(sys.modules["torch"])

    def _add_rules(self, need_torch: bool) -> None:
        for rule in find_rules(need_torch):
            self._coverage.expect(rule)
            self.context.events.subscribe(rule(self.context))

    def _on_torch(self, torch: ModuleType) -> None:
        from workbench.watching.backends.torch import private

        if lack := private.lacks(private.Feature.BASICS):
            note_unsupported(self.context.findings, lack)
            return
        if not find_spec("numpy"):
            note_unsupported(self.context.findings, "this Python has no NumPy", "Install it.")
            return
        from workbench.watching.backends.torch.backend import TorchBackend
        from workbench.watching.learning.reader import Reader
        from workbench.watching.learning.recurrence import Recurrence

        self._add_rules(need_torch=True)
        self._torch = TorchBackend(
            self.context, self.member, self._incidents, self._warnings, self._stopper
        )
        self._reader = Reader(self.context, self._torch.tracing)
        Recurrence(self.context, self._torch.tracing)
        self._follow_replicas()
        self._torch.tracing.resume()

    @on(EnvReset)
    @on(OptimiserMade)
    @on(Backward)
    def _see_start(self, event: object) -> None:
        """A process may become a rank of a distributed job at any time before it trains."""
        if self.context.clock.step:
            return
        self.member.learns |= not isinstance(event, EnvReset)
        if not self._draws and self.member.rank:
            self._draws = Draws(self.context, self._torch.models if self._torch else None)
            self._follow_replicas()
            if isinstance(event, EnvReset):
                self._draws.see_reset(event)

    def _follow_replicas(self) -> None:
        if self._torch and self._draws:
            from workbench.watching.ranks.replicas import Replicas

            Replicas(self.context, self._torch.models, self.member.replicas_path, self._draws)

    @on(FirstNonFinite)
    def _tell_at_once(self, event: FirstNonFinite) -> None:
        """An environment's worker may be killed as soon as its parent has seen the value."""
        if self._is_dormant:
            self._write()
            self.context.events.emit(WindowOpened())

    @on(Tick)
    def _write_or_stop(self, tick: Tick) -> None:
        context = self.context
        self._stopper.follow()
        is_due = context.findings.has_new or time.monotonic() >= self._write_at
        if is_due and self.member.is_over:
            self.finish()
            return
        is_ripe = is_due or context.clock.step >= self._review_at
        if tick.trains and is_ripe and not self.member.host:  # It may yet exit from C.
            is_due |= self._review()
        if is_due:
            self._write()
        elif tick.trains and self._announcer.waiting:
            self._announce()
        if tick.trains:
            self._learner.trains = True
            last_step = context.options.stop_after
            if last_step is not None and context.clock.step > last_step:
                self._stopper.stop()

    def _review(self) -> bool:
        """Foresees the final verdicts, and returns whether they have changed."""
        findings, step = self.context.findings, self.context.clock.step
        if self._torch and self._torch.tracing.blind():
            return False
        self._review_at = step + 1 + step // REVIEWS_PER_RUN
        with self._guard("foreseeing the final report"), self._unobserved():
            with findings.foreseeing():
                self.context.events.emit(Review())
            said = [(f.code, f.severity, f.message) for f in findings.in_order(foreseen=True)]
            sizes = map(len, (findings.checked, findings.doubts, self.curves.series))
            before, self._foreseen = self._foreseen, (said, findings.trained, *sizes)
            return before != self._foreseen
        return False

    @on(MayEnd)
    def _foresee_the_end(self, event: MayEnd) -> None:
        """Does all that can be done of `finish` while the script may yet go on."""
        context, torch = self.context, self._torch
        if self.member.host or not torch or torch.tracing.blind():
            return
        if context.clock.step > self._caught_up_at:
            self._caught_up_at = context.clock.step
            with self._unobserved():
                torch.catch_up()
                context.events.emit(Finishing())
            self._review()
            self._write()

    def _unobserved(self) -> AbstractContextManager[object]:
        return self._torch.tracing.unobserved() if self._torch else nullcontext()

    def stop(self) -> None:
        """Ends the training from another thread, by raising `Stop` there too."""
        self._stopper.stop()

    def _on_stop(self) -> None:
        """No hook is told when `Stop` has ended a process."""
        if not self.member.host:
            self.state = "stopped"
            self._write()
            if self.member.depth:
                self.member.note("stopped")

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
            found = self.context.findings.ripe()
            if self.member.depth and not self.context.clock.step:  # The learner will tell of those.
                found = [each for each in found if each.code not in (NAN.code, INF.code)]
            self._announcer.see(found, self.context.clock.step, unsettled)

    def _record_crash(self, error: BaseException, status: int) -> None:
        with self._guard("explaining the script's failure"):
            failure, torch = Failure(error), self._torch
            with torch.after_crash(failure.frames) if torch else nullcontext():
                tracing = torch.tracing if torch else None
                explain_crash(
                    failure, status, self.context, self._incidents, self._warnings, tracing
                )

    def task_failed(self, error: Exception) -> None:
        """Explains an exception that a pool's worker hands to its parent, which may handle it."""
        findings = self.context.findings
        with findings.foreseeing():
            self._record_crash(error, 1)
        failures = (f for f in findings.in_order(foreseen=True) if "exit_status" in f.evidence)
        self._failed_tasks = [*self._failed_tasks[-3:], *map(asdict, failures)]
        with findings.foreseeing(), self._unobserved():
            self.context.events.emit(Review())
        self._write()
        with self._guard("switching the trace"):
            if self._torch:
                self._torch.tracing.resume()

    def ended_by(self, error: BaseException, status: int = 1) -> None:
        """Records the exception that ended the script, while its frames can still be read."""
        if current is not self:
            return
        if isinstance(error, Stop) or self._stopper.from_elsewhere:
            self.state = "stopped"
        elif isinstance(error, KeyboardInterrupt):
            self.state, self._exit_status = "interrupted", 130
        elif not (isinstance(error, SystemExit) and error.code in (0, None)):
            code = error.code if isinstance(error, SystemExit) else status
            self.state, self._exit_status = "failed", code if isinstance(code, int) else 1
            self._record_crash(error, self._exit_status)
        if not self.member.host:
            self._write()

    def finish(self) -> Report:
        """Makes the final checks, takes all hooks out, and writes the final report."""
        global current
        self._stopper.release()
        if current is not self:
            return self.report
        current, context, member = None, self.context, self.member
        is_wanted = not member.is_over
        with self._guard("finishing"):
            if self._torch and is_wanted and (member.host or member.learns or self._has_news()):
                self._torch.finish()
        with self._unobserved():
            context.events.emit(Finishing())
            context.events.emit(Finish())
        context.patches.undo()
        context.events.close()
        if self.state == "running":
            self.state = "stopped" if self._stopper.from_elsewhere else "finished"
        self._has_seeds = False
        self._write()
        with self._guard("printing a finding"):
            found = context.findings.in_order()
            self._announcer.retract(found)
            is_a_job = member.depth and context.clock.step and not member.rank
            if is_a_job and is_wanted and context.options.announces:  # The others may take hours.
                self._announcer.see([f for f in found if f.code != SCRIPT_ERROR.code], 0)
                self._announcer.close(print_waiting=True)
        member.close()
        return self.report

    def _has_news(self) -> bool:
        """Whether it has anything for the report. A launcher or an idle worker has not."""
        findings, clock = self.context.findings, self.context.clock
        acts = clock.env_steps and not self._is_dormant
        trains = clock.step or (findings.checked and self.member.learns)
        told = findings.doubts or self.curves.series or self._failed_tasks or findings.in_order()
        return bool(acts or trains or told)

    def _write(self) -> None:
        findings, member = self.context.findings, self.member
        self._write_at, findings.has_new = time.monotonic() + WRITE_SECONDS, False
        if member.is_over:
            self.is_stored = True
            return
        self.curves.flush()
        if not member.host:
            with self._guard("listing the script's modules"):
                self._modules.tell()
        self._announce()
        has_news = self._has_news()
        self.is_stored = not (has_news or member.is_main or member.has_told)
        if self.is_stored:
            return
        with self._guard("writing the run folder"):
            if self._torch and self._torch.recorder.recent:
                self._torch.recorder.write()
                if not (member.host or self._incidents):  # Else it has the steps before the fault.
                    self._torch.recorder.write_recent()
        report = replace(self.report)
        with self._guard("updating the report"):
            self._update_report(report)
        with self._guard("writing the run folder"):
            is_ready = self.state != "running" or self.context.clock.step or report.findings
            may_replay = member.is_main or member.learns or self._incidents
            if is_ready and may_replay and not self._has_seeds:
                member.write_document(SEEDS, self._seeds.recorded(), passing=True)
                self._has_seeds = True
            report = member.store(report, **self._for_the_host(report))
            self.is_stored = True
        if not self.is_stored:
            report = replace(report, findings=findings.in_order())
        vars(self.report).update(vars(report))

    def _for_the_host(self, report: Report) -> dict[str, Any]:
        findings = self.context.findings
        more: dict[str, Any] = {"draws": self._draws and self._draws.recorded()}
        more |= {"is_doubted": bool(findings.doubts), "failed_tasks": self._failed_tasks}
        if self.state == "running" and not self.member.host:
            foreseen = [asdict(found) for found in findings.in_order(foreseen=True)]
            more["if_ended"] = {"findings": foreseen, "doubt": self._doubt(report.data)}
        return more

    def _doubt(self, data: dict[str, Any]) -> Doubt | None:
        findings = self.context.findings
        unseen = None if findings.trained else why_no_training(data, sys.modules)
        return next(iter(list(findings.doubts.values())), unseen)

    def _update_report(self, report: Report) -> None:
        findings, clock = self.context.findings, self.context.clock
        torch = self._torch
        schedule = torch.tracing.schedule if torch else None
        data: dict[str, Any] = {
            "run": str(self.member.run),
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
        report.reason = ""
        if doubt := why_unfinished(report) or self._doubt(data):
            mark_inconclusive(report, doubt)
        data["irrelevant"] = self._coverage.irrelevant(report, self.context.understanding.parts)
