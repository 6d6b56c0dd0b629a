"""What the Training view says of a training run, a watched script, or another program's log."""

from workbench.core.findings import Report
from workbench.inspecting.snapshots import MAX_DRAWN_SERIES
from workbench.reporting.words import figure
from workbench.runs.folder import REPORT, is_abandoned, latest_start
from workbench.runs.follower import RunFollower
from workbench.samplers.catalogue import BROKEN
from workbench.views.common.followed_logs import LogFollower
from workbench.views.common.run_choice import tab_of
from workbench.views.common.scripts.run import as_seen_live, progress_of
from workbench.views.common.text import Verdict
from workbench.views.common.uploads import is_upload

_IDLE_SECONDS = 15
_RESTING = {"paused": "Paused.", "stopped": "Stopped.", "interrupted": "Interrupted."}


def describe_log(log: LogFollower) -> Verdict:
    if log.problem:
        return "warn", "That log cannot be shown.", log.problem
    if log.report is None:
        return "open", "Reading the log.", log.name
    summary = log.report.summary()
    tone, headline = summary.tone, summary.headline
    lines = [finding.located_message for finding in log.report.findings[:3]]
    can_grow = not is_upload(log.folder)
    is_growing = can_grow and log.seconds_idle < _IDLE_SECONDS
    if is_growing and tone == "pass":
        tone, headline = "open", "No fault so far."
    growing = "It is growing." if is_growing else "It is followed if it grows." * can_grow
    if len(log.series) >= MAX_DRAWN_SERIES:
        growing += " No more than these can be drawn, though all are checked."
    lines = [summary.reason, f"{log.name}: {len(log.series):,} series. {growing}".rstrip(), *lines]
    return tone, headline, "\n".join(filter(None, lines))


def describe_watched(run: RunFollower) -> Verdict:
    try:
        report = Report.from_dict(run.document(REPORT))
    except (KeyError, TypeError):
        return "open", "A script is starting.", run.folder.name
    summary = report.summary()
    more = f"The {tab_of(report.command)} tab has the details."
    detail = f"{as_seen_live(summary.reason)} {more}".lstrip()
    return summary.tone, summary.headline, f"{detail}\n{progress_of(run, report)}"


def describe_training(run: RunFollower) -> Verdict:
    """A run with a broken sampler is never green, though it may not provoke the fault."""
    settings = latest_start(run.manifest)["settings"]
    broken = None if settings.get("own_sampler") else BROKEN.get(str(settings.get("sampler")))
    tone, headline, detail = _describe_progress(run, has_broken_sampler=broken is not None)
    if tone == "fail" or not broken:
        return tone, headline, detail
    unseen = (
        f"Its sampler is broken ({broken.label}), but this run has raised no alarm. Some faults "
        "show only in the full audit, which is in the Sampler tab."
    )
    return "warn", headline, f"{unseen}\n{detail}"


def _describe_progress(run: RunFollower, has_broken_sampler: bool) -> Verdict:
    status = run.status
    if errors := [found for found in run.findings if found.get("severity") == "error"]:
        finding = errors[0]
        said = [f"{found.get('message')} {found.get('fix')}" for found in errors[:2]]
        return "fail", f"Fail ({finding.get('code')}).", "\n".join(said)
    before, after = status.get("initial_return"), status.get("final_return")
    finished = status.get("state") == "finished"
    if finished and isinstance(before, int | float) and isinstance(after, int | float):
        detail = (
            f"Fresh episodes returned {figure(before)} before training and {figure(after)} after."
        )
        draws = None if has_broken_sampler else status.get("audited_draws")
        audit = f" The sampler passed its audit on {draws:,} draws." if type(draws) is int else ""
        if why := status.get("why_no_graph"):
            audit += f" The rollouts were not replayed as a CUDA graph, since {why}."
        if not isinstance(goal := status.get("goal"), int | float):
            return "pass", "Finished.", detail + audit
        detail += f" The goal is {goal:g}.{audit}"
        return ("pass", "Solved.", detail) if after >= goal else ("warn", "Not solved.", detail)
    if finished:
        return "pass", "Finished.", "There was no environment to play fresh episodes in."
    last = run.series["return"].last if "return" in run.series else None
    detail = (
        f"Return {figure(last[1])} at step {last[0]:,.0f}."
        if last
        else "Too few episodes have ended to tell."
    )
    if headline := _RESTING.get(str(status.get("state"))):
        return "open", headline, detail
    if run.seconds_idle > _IDLE_SECONDS and is_abandoned(run.folder, run.seconds_idle):
        return "open", _RESTING["interrupted"], detail
    return "open", "Learning.", detail
