"""What `check-env` adds for an environment whose kernels are emulated, for want of a GPU."""

import contextlib
from dataclasses import replace

import numpy as np

from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.hosted.memory import is_unwritten
from workbench.core.findings import Report
from workbench.inspecting.environments.recording import CheckedEnv, Inspection, Recorder, Work
from workbench.inspecting.environments.traces import Trace
from workbench.samplers.checks import NOT_EMULATED, UNWRITTEN_OUTPUT

_FEW_STEPS = 20
_TIMES = ("steps_per_second", "first_reset_seconds", "first_step_seconds")


def launches_kernels(inspection: Inspection) -> bool:
    return bool(inspection.host and inspection.host.launched)


def check_part_of_a_block(inspection: Inspection) -> Work[None]:
    """Steps an odd number of environments, since a usual number fills its blocks exactly."""
    if (count := inspection.checked.num_envs - 3) < 1 or count % 2 == 0:
        return
    with contextlib.suppress(Exception):  # It may refuse that number. A kernel's fault is not one.
        with contextlib.closing(CheckedEnv(inspection.factory(count)())) as checked:
            trace = yield from Recorder(checked, _FEW_STEPS).run(inspection.seed, _FEW_STEPS)
        if not inspection.has_error(UNWRITTEN_OUTPUT):
            check_written(inspection, trace)


def check_written(inspection: Inspection, trace: Trace | None = None) -> None:
    """Looks in a run, by default the first, for results that are still uninitialised memory."""
    trace, launch = trace or inspection.trace, inspection.host and inspection.host.last_launch
    assert launch
    results = np.concatenate([trace.after, trace.reward[..., None]], -1)
    unwritten = is_unwritten(results)
    unwritten[..., :-1] |= is_unwritten(trace.before)
    for step, env, part in np.argwhere(unwritten)[:1].tolist():
        name = [*trace.components, "the reward"][part]
        finding = UNWRITTEN_OUTPUT.error(
            f"At step {step:,}, {name} of environment {env} is memory that no kernel has written.",
            "Write every result on every path, also for an environment that has just been reset; "
            "and round the number of blocks up.",
            replace(launch.place, step=step, index=(env,)),
            {"kernel": launch.kernel, "field": name},
        )
        inspection.findings.append(finding)


def with_emulation(report: Report, host: Host, is_whole: bool) -> Report:
    """Adds the kernels' checks and warnings, and takes out the times, which say nothing."""
    if host.poses:
        report.device = "cpu"
        report.data = {name: value for name, value in report.data.items() if name not in _TIMES}
    report.findings += host.remarks()
    watched, unwatched = host.coverage()
    found = {finding.code for finding in report.findings}
    for check in watched:
        if not (is_whole or check.code in found):
            unwatched[check] = "the check stopped before its end"
        elif check.code not in report.checked:
            report.checked.append(check.code)
    report.not_checked |= {check.code: why for check, why in unwatched.items()}
    refusals = [found.message for found in report.findings if found.code == NOT_EMULATED.code]
    report.reason = next(iter(refusals), report.reason)
    return report
