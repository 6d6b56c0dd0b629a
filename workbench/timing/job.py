"""The job behind the Timing view and `workbench bench`."""

import platform
import time
from abc import abstractmethod
from collections.abc import Iterator

import psutil
import torch

from workbench.auditing.job import audit_job
from workbench.auditing.settings import AuditSettings
from workbench.core.checks import Check
from workbench.core.findings import Finding, Report
from workbench.core.job import Job
from workbench.core.settings import usable_cores
from workbench.core.snapshots import Focus
from workbench.cuda.cpu import cpu_threads
from workbench.cuda.devices import choose_device
from workbench.cuda.memory import require_memory
from workbench.timing import peers, race
from workbench.timing.cases import Rivals, launcher_remark, list_cases, measure
from workbench.timing.results import CaseResult, Comparison, TimingSnapshot, validation_remark
from workbench.timing.settings import OURS, TimingSettings

SLICE_SECONDS = 0.2
AUDIT_SECONDS = 4
BUSY_CORES = 0.5  # other programs' share at which timings are no longer the code's own

BUSY = Check(
    code="timing.busy",
    severities=("warning",),
    commands=("bench",),
    summary="Other programs competed for the cores.",
    explanation="""
        The timings then measure the machine's load as well as the code. It is given when other
        programs used at least half a core on average, and they and the timed threads together
        needed more cores than there are.
    """,
    language="sh",
    bad="workbench train cartpole & workbench bench",
    good="workbench train cartpole && workbench bench",
)

UNSOLVED = Check(
    code="timing.unsolved",
    severities=("warning",),
    commands=("bench",),
    summary="A learner did not finish the race.",
    explanation="""
        Our PPO and Stable-Baselines3's are timed until their last 100 CartPole episodes average
        475. If either runs out of steps on any seed, the race gives no timing.
    """,
    language="sh",
    bad="workbench bench --seed 3  # if a learner fails on this seed",
    good="workbench bench --seed 4",
    unchecked="Stable-Baselines3 is not installed.",
)

PEERS = Check(
    code="timing.peers",
    severities=(),
    commands=("bench",),
    summary="Some of the libraries to compare with are not installed.",
    explanation="""
        JAX, gymnax and EnvPool are timed where they are installed. They take 1.2 GB, so they are
        optional, and `--set peers=false` leaves them out without a remark.
    """,
    language="sh",
    bad="workbench bench",
    good=f"pip install {peers.PACKAGES} && workbench bench",
    unchecked="JAX, gymnax or EnvPool is missing.",
)


class SlicedTiming(Job):
    """Does `_run` a slice at a time on the chosen threads, and notes how busy the machine was."""

    def __init__(self, settings: TimingSettings) -> None:
        self._settings, self._threads = settings, settings.threads or usable_cores()
        self._seconds = self._others_cpu_seconds = self._until = 0.0
        self._work = self._run()

    @abstractmethod
    def _run(self) -> Iterator[None]:
        """Does all the work, and yields wherever it may be paused."""

    def advance(self) -> None:
        start, others = time.monotonic(), _others_cpu_seconds()
        self._until = start + SLICE_SECONDS
        with cpu_threads(self._threads):
            for _ in self._work:
                if time.monotonic() > self._until:
                    break
            else:
                self.finished = True
        self._seconds += time.monotonic() - start
        self._others_cpu_seconds += _others_cpu_seconds() - others

    def _end_the_slice(self) -> None:
        """Makes the next yield send a snapshot."""
        self._until = 0.0

    def _forget_the_load(self) -> None:
        self._seconds = self._others_cpu_seconds = 0.0

    @property
    def _others_cores(self) -> float:
        return max(0.0, self._others_cpu_seconds / max(self._seconds, 1))

    def _busy(self) -> list[Finding]:
        others = self._others_cores
        if others < BUSY_CORES or others + self._threads <= usable_cores():
            return []
        message = f"Other programs kept {others:.1f} of {usable_cores()} cores busy meanwhile."
        return [BUSY.warning(message, "Close them, or time on fewer threads.")]


class TimingJob(SlicedTiming):
    """Times each case in turn, then the audit, and then the race of the learners."""

    def __init__(self, settings: TimingSettings) -> None:
        super().__init__(settings)
        self._backend, self._why_not_gpu = choose_device(settings.device)
        self._cases = list_cases(settings, self._backend)
        for case in sorted(self._cases, key=lambda case: -case.memory)[:1]:
            require_memory(self._backend, case.memory, case.work, "max_elements")
        self._races = bool(settings.ppo_seeds) and race.rival_is_installed()
        self._results: list[CaseResult] = []
        self._comparisons: list[Comparison] = []
        self._findings: list[Finding] = []
        self._audit_rate: float | None = None
        self._doing = ""

    def snapshot(self, focus: Focus = (0, 0)) -> TimingSnapshot:
        return TimingSnapshot(
            device=self._backend.label,
            why_not_gpu=self._why_not_gpu,
            report=self._report(),
            summary=self._doing,
            progress=len(self._results) / max(1, len(self._cases) + self._races),
            threads=self._threads,
            results=tuple(self._results),
            comparisons=tuple(self._comparisons),
        )

    def _run(self) -> Iterator[None]:
        settings = self._settings
        for case in self._cases:
            self._doing = case.work
            timings = yield from measure(case.contenders(), settings.rounds)
            self._record(CaseResult(case.work, case.sweeps, timings), *case.rivals)
        if settings.audit:
            yield from self._time_audit()
        if self._races:
            self._doing = race.WORK
            seeds = [(settings.seed + n) % 2**64 for n in range(settings.ppo_seeds)]
            try:
                timings = yield from race.race(seeds, self._backend)
                self._record(CaseResult(race.WORK, {}, timings), (race.RIVAL,))
            except race.UnsolvedError as error:
                self._findings.append(UNSOLVED.warning(str(error)))
        self._doing = ""

    def _time_audit(self) -> Iterator[None]:
        self._doing = "Audit of our sampler"
        options = {"seconds": AUDIT_SECONDS, "seed": self._settings.seed}
        job = audit_job(AuditSettings.of_subject(OURS, {**options, "device": self._backend.kind}))
        while not job.finished:
            job.advance()
            yield
        self._audit_rate = job.snapshot().report.data["draws_per_second"]

    def _record(self, result: CaseResult, *groups: Rivals) -> None:
        self._results.append(result)
        for names in groups:
            if rivals := [timing for timing in result.timings if timing.contender in names]:
                fastest = min(rivals, key=lambda timing: timing.median)
                self._comparisons.append(Comparison(result.work, result.timings[0], fastest))

    def _report(self) -> Report:
        findings = [*self._busy(), *self._findings]
        report = Report("bench", "built-in kernels", self._backend.kind, findings)
        report.checked = [BUSY.code]
        if not self.finished:
            report.reason = "The timing has not finished."
        elif not (self._results or self._audit_rate):
            report.reason = "The settings leave nothing to time."
        if self._settings.ppo_seeds and not self._races:
            report.not_checked[UNSOLVED.code] = (
                f"{race.WORK} needs {race.RIVAL}: run `pip install stable-baselines3`."
            )
        if self._settings.peers and (absent := peers.missing()):
            report.not_checked[PEERS.code] = (
                f"{', '.join(absent)} not installed: run `pip install {peers.PACKAGES}`."
            )
        remarks = launcher_remark(self._backend), validation_remark(self._results)
        report.data = {
            "hardware": self._backend.label,
            "threads": self._threads,
            "rounds": self._settings.rounds,
            "other_programs_cores": self._others_cores,
            "notes": [*filter(None, remarks)],
            "audit_draws_per_second": self._audit_rate,
            "versions": {"python": platform.python_version(), "torch": torch.__version__},
            "comparisons": [
                {"work": c.work, "against": c.theirs.contender, "ratio": c.ratio}
                for c in self._comparisons
            ],
            "results": [result.to_dict() for result in self._results],
        }
        return report


def _others_cpu_seconds() -> float:
    """The whole machine's CPU time, less that of this process and its compilers."""
    machine, ours = psutil.cpu_times(), psutil.Process().cpu_times()
    busy = machine.user + machine.system + getattr(machine, "nice", 0.0)
    return busy - (ours.user + ours.system + ours.children_user + ours.children_system)
