"""One watched run, from its hooks going in to its final report."""

import os
import sys
import time
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from workbench.findings import Report
from workbench.runs.folder import REPORT, SEEDS, STATUS
from workbench.runs.writer import RunWriter
from workbench.watching.coverage import not_checked
from workbench.watching.crash import record_crash
from workbench.watching.envs.sentinel import EnvSentinel
from workbench.watching.incidents import Incidents
from workbench.watching.ledger import Ledger
from workbench.watching.metrics import Metrics
from workbench.watching.numpy_warnings import NumpyWarnings
from workbench.watching.options import Options, Stop
from workbench.watching.patches import Patches
from workbench.watching.ranks import gathering
from workbench.watching.ranks.draws import Draws
from workbench.watching.ranks.team import Team
from workbench.watching.rules.growth import Growth
from workbench.watching.seeds import Seeds

if TYPE_CHECKING:
    from workbench.watching.training import Training

WRITE_SECONDS = 2.0

current: "Session | None" = None


class Session:
    def __init__(
        self, writer: RunWriter, target: str, options: Options, team: Team | None = None
    ) -> None:
        global current
        self.writer, self.options, self.team = writer, options, team
        self.report = Report("watch", target, "cpu")
        self.state, self.exit_status = "running", 0
        self.crash_frames: list[FrameType] = []
        self.training: Training | None = None
        self._started = time.monotonic()
        self._write_at = self._gather_at = 0.0
        self.is_stored = False

        self.ledger, self.patches = ledger, patches = Ledger(options.ignore), Patches()
        self.incidents = Incidents(ledger, options)
        self.growth = Growth(ledger)
        self.metrics = Metrics(writer, patches, ledger)
        self.warnings = NumpyWarnings(patches, ledger, self.incidents)
        self._seeds = Seeds(patches, ledger, options.seeds)
        self.envs = EnvSentinel(
            patches,
            ledger,
            self.incidents,
            self.metrics,
            self.warnings,
            self.growth,
            options.trace_from,
        )
        self.envs.on_step = self._on_env_step
        self.draws = Draws(patches, ledger) if team else None
        if self.draws:
            self.envs.on_reset = self.draws.see_reset
        ledger.on_change = self._write_soon
        self._write()
        current = self
        patches.when_imported("torch", self._on_torch)

    def _on_torch(self, torch: ModuleType) -> None:
        with self.ledger.guard("hooking into torch"):
            from workbench.watching.training import Training

            self.training = Training(self)
            self.envs.torch = self.training.tracing
            self.training.tracing.resume()

    def _on_env_step(self) -> None:
        self.incidents.rollout_step = self.ledger.step
        if self.draws:
            self.draws.see_env_step()
        if self.training and not self.training.tracing.resting:
            self.training.tracing.on_env_step()
        if time.monotonic() >= self._write_at:
            self._write()

    def _write_soon(self) -> None:
        self._write_at = 0.0

    def tick(self) -> None:
        if time.monotonic() >= self._write_at:
            self._write()
        if self.options.stop_after is not None and self.ledger.step > self.options.stop_after:
            raise Stop

    def ended_by(self, error: BaseException) -> None:
        """Call it while the script's frames are still there to be read."""
        if isinstance(error, Stop):
            self.state = "stopped"
        elif isinstance(error, KeyboardInterrupt):
            self.state, self.exit_status = "interrupted", 130
        elif not (isinstance(error, SystemExit) and error.code in (0, None)):
            code = error.code if isinstance(error, SystemExit) else 1
            self.state, self.exit_status = "failed", code if isinstance(code, int) else 1
            if self.training:
                self.training.tracing.pause()
            record_crash(self, error, self.exit_status)
            self.crash_frames = []
        self._write()

    def finish(self) -> Report:
        global current
        if current is not self:
            return self.report
        current = None
        with self.ledger.guard("finishing"):
            if self.training:
                self.training.tracing.pause()
                self.training.rules.finish()
                if self.training.replicas:
                    self.training.replicas.finish()
                if not self.incidents:
                    self.training.recorder.write_recent()
            self.incidents.settle()
        self.patches.undo()
        self.state = "finished" if self.state == "running" else self.state
        self._write()
        with self.ledger.guard("writing the run folder"):
            self.writer.write_document(SEEDS, self._seeds.recorded())
            # The supervisor, or the last of several ranks, may yet add to them.
            if not (self.options.arguments or self.team):
                self.writer.write_findings(self.report.findings)
        self.writer.close()
        return self.report

    def _write(self) -> None:
        self._write_at = time.monotonic() + WRITE_SECONDS
        self.metrics.flush()
        self._update_report()
        self.is_stored, passing = False, self.state == "running"
        with self.ledger.guard("writing the run folder"):
            if self.training:
                self.training.recorder.write()
            if self.team and self.draws:
                self._tell_team(self.team, self.draws)
            else:
                self.writer.write_document(REPORT, self.report.to_dict(), passing)
                status = {"state": self.state, "step": self.ledger.step}
                self.writer.write_document(STATUS, status, passing)
            self.is_stored = True

    def _tell_team(self, team: Team, draws: Draws) -> None:
        team.give_account({"report": self.report.to_dict(), "draws": draws.recorded()})
        if team.rank == 0 and self.state == "running" and time.monotonic() >= self._gather_at:
            with team.alone():
                started = time.monotonic()
                gathering.publish(team, gathering.gather(team, self.report, self.options.ignore))
            # Every rank waits for this one, so gathering gets a fiftieth of its time.
            self._gather_at = started + 50 * (time.monotonic() - started)

    def _update_report(self) -> None:
        ledger, report, training = self.ledger, self.report, self.training
        schedule = training.tracing.schedule if training else None
        data: dict[str, Any] = {
            "run": str(self.writer.folder),
            "state": self.state,
            "exit_status": self.exit_status,
            "seconds": time.monotonic() - self._started,
            "steps": ledger.step,
            "env_steps": ledger.env_steps,
            "backward_passes": schedule.updates if schedule else 0,
            "traced_backward_passes": schedule.traced_updates if schedule else 0,
            "traced_operations": training.tracing.tracer.count if training else 0,
            "recorder": dict(training.recorder.saved) if training else {},
            "series": {name: dict(series) for name, series in list(self.metrics.series.items())},
        }
        report.data, report.findings = data, ledger.findings
        report.device = (
            "+".join(sorted(training.losses.devices))
            if training and training.losses.devices
            else "cpu"
        )
        seen = data["backward_passes"] or ledger.env_steps or ledger.step
        report.reason = "" if seen else "No training was seen."
        checked = ledger.checked | ({"shape.mismatch"} if report.conclusive else set())
        report.checked = sorted(checked)
        report.not_checked = not_checked(checked, data, sys.modules) | ledger.not_checked


def _leave_child_alone() -> None:
    """A forked worker must not write in its parent's run."""
    global current
    if current:
        current.patches.undo()
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
