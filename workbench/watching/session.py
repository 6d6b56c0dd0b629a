"""One watched run, from its hooks going in to its final report."""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from workbench.core.findings import Report
from workbench.runs.folder import REPORT, SEEDS, STATUS
from workbench.runs.verdict import RUNNING, mark_inconclusive, why_unfinished
from workbench.runs.writer import RunWriter
from workbench.watching.children import Children, report_training
from workbench.watching.coverage import IN_CHILD, coverage, why_no_training
from workbench.watching.crash import record_crash
from workbench.watching.backends.environments.hooks import EnvHooks
from workbench.watching.folders import CHILDREN
from workbench.watching.incidents import Incidents
from workbench.watching.findings import Findings
from workbench.watching.curves import Curves
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.options import Options, Stop
from workbench.watching.patches import Patches
from workbench.watching.ranks import gathering
from workbench.watching.ranks.draws import Draws
from workbench.watching.ranks.group import RankGroup
from workbench.watching.rules.growth import Growth
from workbench.watching.seeds import Seeds
from workbench.watching.stopping import Stopper

if TYPE_CHECKING:
    from workbench.watching.backends.torch.backend import Training

WRITE_SECONDS = 2.0

current: "Session | None" = None


class Session:
    def __init__(
        self, writer: RunWriter, target: str, options: Options, group: RankGroup | None = None
    ) -> None:
        global current
        self.writer, self.options, self.group = writer, options, group
        self.report = Report("watch", target, "cpu", reason=RUNNING.reason)
        self.state, self.exit_status = "running", 0
        self.crash_frames: list[FrameType] = []
        self.training: Training | None = None
        self._started = time.monotonic()
        self._write_at = self._gather_at = 0.0
        self.is_stored = False
        self._learner = threading.local()
        """Has the attribute `trains` in each thread that has trained or logged."""

        self.findings = findings = Findings(options.ignore)
        self.patches = patches = Patches(findings.guard)
        self.stopper = Stopper(patches)
        patches.wrap(threading, "excepthook", self._thread_failed)
        self.children = Children(patches, writer.folder / CHILDREN)
        self.incidents = Incidents(findings, options)
        self.growth = Growth(findings)
        self.metrics = Curves(writer, patches, findings)
        self.warnings = NumpyWarnings(patches, findings, self.incidents)
        self._seeds = Seeds(patches, findings, options.seeds)
        self.envs = EnvHooks(
            patches,
            findings,
            self.incidents,
            self.metrics,
            self.warnings,
            self.growth,
            options.trace_from,
        )
        self.envs.on_step = self._on_env_step
        self.draws = Draws(patches, findings) if group else None
        if self.draws:
            self.envs.on_reset = self.draws.see_reset
        findings.on_change = self._write_soon
        self._write()
        current = self
        patches.when_imported("torch", self._on_torch)

    def _on_torch(self, torch: ModuleType) -> None:
        from workbench.watching.backends.torch.backend import Training

        self.training = Training(self)
        self.envs.torch = self.training.tracing
        self.training.tracing.resume()

    def _thread_failed(self, original: Callable[[Any], object], ended: Any) -> None:
        """A learner's thread that dies leaves the script's exit status at 0."""
        if isinstance(ended.exc_value, Stop):
            return
        original(ended)
        if isinstance(ended.exc_value, Exception) and hasattr(self._learner, "trains"):
            self._record_crash(ended.exc_value, 1)

    def _record_crash(self, error: BaseException, status: int) -> None:
        with self.findings.guard("explaining the script's failure"):
            if self.training:
                self.training.tracing.pause()
            record_crash(self, error, status)
        self.crash_frames = []

    def _on_env_step(self) -> None:
        self.stopper.follow()
        self.incidents.rollout_step = self.clock.step
        if self.draws:
            self.draws.see_env_step()
        if self.training and not self.training.tracing.resting:
            self.training.tracing.on_env_step()
        if time.monotonic() >= self._write_at:
            self._write()

    def _write_soon(self) -> None:
        self._write_at = 0.0

    def tick(self) -> None:
        self._learner.trains = True
        self.stopper.follow()
        if time.monotonic() >= self._write_at:
            self._write()
        if self.options.stop_after is not None and self.clock.step > self.options.stop_after:
            self.stopper.stop()

    def ended_by(self, error: BaseException) -> None:
        """Call it while the script's frames are still there to be read."""
        if isinstance(error, Stop) or self.stopper.from_elsewhere:
            self.state = "stopped"
        elif isinstance(error, KeyboardInterrupt):
            self.state, self.exit_status = "interrupted", 130
        elif not (isinstance(error, SystemExit) and error.code in (0, None)):
            code = error.code if isinstance(error, SystemExit) else 1
            self.state, self.exit_status = "failed", code if isinstance(code, int) else 1
            self._record_crash(error, self.exit_status)
        self._write()

    def finish(self) -> Report:
        global current
        self.stopper.release()
        if current is not self:
            return self.report
        current = None
        with self.findings.guard("finishing"):
            if self.training:
                self.training.tracing.pause()
                self.training.steps.finish()
                self.training.rules.finish()
                if self.training.replicas:
                    self.training.replicas.finish()
                if not self.incidents:
                    self.training.recorder.write_recent()
            self.incidents.settle()
            if self.training:
                self.training.steps.networks.finish()
        self.patches.undo()
        if self.state == "running":
            self.state = "stopped" if self.stopper.from_elsewhere else "finished"
        self._write()
        self.children.close()
        with self.findings.guard("writing the run folder"):
            self.writer.write_document(SEEDS, self._seeds.recorded())
            # The supervisor, or the last of several ranks, may yet add to them.
            if not (self.options.arguments or self.group):
                self.writer.write_findings(self.report.findings)
        self.writer.close()
        return self.report

    def _write(self) -> None:
        self._write_at = time.monotonic() + WRITE_SECONDS
        self.metrics.flush()
        with self.findings.guard("updating the report"):
            self._update_report()
        self.is_stored, passing = False, self.state == "running"
        with self.findings.guard("writing the run folder"):
            if self.training:
                self.training.recorder.write()
            if self.group and self.draws:
                self._tell_group(self.group, self.draws)
            else:
                self.writer.write_document(REPORT, self.report.to_dict(), passing)
                status = {"state": self.state, "step": self.clock.step}
                self.writer.write_document(STATUS, status, passing)
            self.is_stored = True

    def _tell_group(self, group: RankGroup, draws: Draws) -> None:
        group.give_account({"report": self.report.to_dict(), "draws": draws.recorded()})
        if group.rank == 0 and self.state == "running" and time.monotonic() >= self._gather_at:
            with group.alone():
                started = time.monotonic()
                gathering.publish(group, gathering.gather(group, self.report, self.options.ignore))
            # Every rank waits for this one, so gathering gets a fiftieth of its time.
            self._gather_at = started + 50 * (time.monotonic() - started)

    def _update_report(self) -> None:
        findings, report, training = self.findings, self.report, self.training
        schedule = training.tracing.schedule if training else None
        data: dict[str, Any] = {
            "run": str(self.writer.folder),
            "state": self.state,
            "exit_status": self.exit_status,
            "seconds": time.monotonic() - self._started,
            "steps": clock.step,
            "env_steps": clock.env_steps,
            "backward_passes": schedule.updates if schedule else 0,
            "traced_backward_passes": schedule.traced_updates if schedule else 0,
            "traced_operations": training.tracing.tracer.count if training else 0,
            "recorder": dict(training.recorder.saved) if training else {},
            "series": {name: dict(series) for name, series in list(self.metrics.series.items())},
        }
        report.data, report.findings = data, findings.findings
        report.device = (
            "+".join(sorted(training.losses.devices))
            if training and training.losses.devices
            else "cpu"
        )
        compiled = bool(training and training.compiler.ran)
        report.checked, reasons = coverage(set(findings.checked), compiled, data, sys.modules)
        doubts = [why_unfinished(report), *list(findings.doubts.values())]
        doubts += [IN_CHILD] * self.children.trained
        doubts += [] if findings.trained else [why_no_training(data, sys.modules)]
        report.reason, report.not_checked = "", reasons | findings.not_checked
        if doubt := next(filter(None, doubts), None):
            mark_inconclusive(report, doubt)


def _leave_child_alone() -> None:
    """A forked worker must not write in its parent's run."""
    global current
    if current:
        parent, current = current, None
        parent.patches.undo()
        report_training(parent.children.folder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
