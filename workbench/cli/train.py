"""`workbench train`"""

import faulthandler
import os
import re
import shlex
import signal
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given, set_option
from workbench.core.errors import InputError, WriteError, suggest
from workbench.core.files import user_path
from workbench.core.settings import Settings
from workbench.learn.checks import RANK_LOST
from workbench.reporting.words import figure

if TYPE_CHECKING:
    from workbench.cli.output import Output
    from workbench.learn.job import TrainingJob
    from workbench.learn.settings import TrainingSnapshot


@click.command()
@click.argument("preset_or_file", required=False)
@flags_of(Settings)
@set_option
@click.option("--resume", metavar="RUN", help="Carry on from a run's last checkpoint.")
@click.option(
    "--from", "start", metavar="RUN", help="Start a new run with a run's settings and networks."
)
@options.runs_option
@options.json_option
def train(
    preset_or_file: str | None,
    assignments: tuple[str, ...],
    resume: str | None,
    start: str | None,
    runs: Path | None,
    json_path: str | None,
    **flags: Any,
) -> int:
    """Train agents from a preset, or from a TOML, JSON or YAML file of settings.

    A Gymnasium id or file.py:factory trains on that environment. Under torchrun, the ranks
    share the environments.
    """
    from workbench.cli.output import Output
    from workbench.learn.presets import PRESETS, settings_from, stored_settings
    from workbench.runs.folder import find_run, runs_folder

    if preset_or_file is None and resume is None and start is None:
        raise InputError(f"Name a preset ({', '.join(PRESETS)}), a config file or an environment.")
    if resume is not None and start is not None:
        raise InputError("--resume carries a run on and --from starts a new one. Give only one.")
    values = _values_of(preset_or_file) if preset_or_file is not None else {}
    values = _anchored(values | given(flags, assignments))
    run = find_run(resume, runs_folder(runs)) if resume is not None else None
    settings = settings_from(values) if run is None and start is None else None

    from workbench.core.findings import EXIT_STATUS, Report
    from workbench.envs.kernel.guards import on_kernel_crash
    from workbench.learn.checkpoint import find_checkpoint, read_checkpoint
    from workbench.learn.job import TrainingJob, resumed_settings
    from workbench.learn.ranks import RankLostError, joined_ranks

    if start is not None:
        path = find_checkpoint(start, runs)
        saved = {}
        if preset_or_file is None:
            saved = stored_settings(read_checkpoint(path)["settings"], path).stored()
        settings = settings_from(saved | {"start_from": str(path)} | values)
    settings = settings or resumed_settings(Path(str(run)), values)
    if sys.__stderr__ and not faulthandler.is_enabled():
        faulthandler.enable(sys.__stderr__, all_threads=False)  # The user's kernel may crash.
    on_kernel_crash(
        lambda found: Output(json_path).finish(Report("train", settings.subject, "cpu", [found]))
    )
    with joined_ranks(settings.device) as ranks:
        try:
            job = TrainingJob(settings, run, runs)
            stopped_by = _drive(job, Output(json_path) if ranks.leads else None)
        except RankLostError as error:
            raise InputError(f"Another rank ended before training began ({error}).") from error
    snapshot = job.snapshot()
    if ranks.leads:
        output = Output(json_path)
        _sum_up(output, snapshot, stopped_by)
        output.finish(snapshot.report, snapshot.why_not_gpu)
    elif lost := [found for found in snapshot.report.findings if found.code == RANK_LOST.code]:
        click.echo(str(lost[0]), err=True)  # Rank 0, which reports, may be the dead one.
    return 128 + stopped_by if stopped_by else EXIT_STATUS[snapshot.report.verdict]


def _values_of(name: str) -> dict[str, Any]:
    from workbench.formats.config import read_config
    from workbench.learn.ppo.settings import OwnEnvSettings
    from workbench.learn.presets import PRESETS

    if name.lower() in PRESETS:
        return {"preset": name.lower()}
    exists = os.path.exists(name)  # noqa: PTH110 (Path's raises on a name that is too long.)
    if name.endswith(".py") or (not exists and re.search(r":\w|-v\d+$", name)):
        return {"env": name}
    if not exists:
        from workbench.envs.registry import ENVIRONMENTS

        if name.lower() in ENVIRONMENTS:
            return {"preset": OwnEnvSettings.preset, "env": name.lower()}
        raise InputError(
            f"{name} is neither a preset nor a file. {suggest(name, PRESETS)} "
            "A Gymnasium id needs its version, as in Acrobot-v1."
        )
    return _anchored(read_config(Path(name)), Path(name).parent)


def _anchored(values: dict[str, Any], beside: Path = Path()) -> dict[str, Any]:
    """Makes each file.py:name absolute, so that the run resumes from any folder.

    A file is looked for in the working folder, and then in `beside`.
    """

    def whole(value: Any) -> Any:
        file, _, name = str(value).rpartition(":")
        paths = (user_path(file), beside / file) if file.endswith(".py") else ()
        return next((f"{path.resolve()}:{name}" for path in paths if path.is_file()), value)

    return {key: whole(value) for key, value in values.items()}


def _sum_up(output: "Output", snapshot: "TrainingSnapshot", stopped_by: int) -> None:
    results = snapshot.report.data
    output.say(f"Run: {snapshot.run}")
    if stopped_by:
        output.say(f"Stopped at step {snapshot.step:,}. To carry on: {_again(snapshot.run)}")
    elif results["final_return"] is not None:
        output.say(
            f"Mean return of fresh episodes: {figure(results['initial_return'])} before, "
            f"{figure(results['final_return'])} after {snapshot.step:,} steps "
            f"({results['seconds']:.1f} s on {snapshot.device})."
        )
        for role, own in results.get("roles", {}).items():
            before, after = (figure(own[f"{when}_return"]) for when in ("initial", "final"))
            output.say(f"  {role}: {before} before, {after}{_error(own['final_error'])} after")
        if response := results.get("best_response"):
            gain = f"{figure(response['gain'])}{_error(response['error'])}"
            output.say(f"Best-response gain of the {response['role']} role: {gain}")
    if why := results.get("why_no_graph"):
        output.say(f"The rollouts were not replayed as a CUDA graph, since {why}.")


def _again(run: Path | None) -> str:
    return f"workbench train --resume {shlex.quote(str(run))}"


def _error(error: float) -> str:
    """Formats a standard error. One episode has none, and "± 0" would claim certainty."""
    return f" ± {figure(error)}" if error else ""


def _drive(job: "TrainingJob", output: "Output | None") -> int:
    try:
        with closing(job):
            return _advance_to_end(job, output)
    except WriteError as error:
        if job.saved_in is None:
            raise
        raise WriteError(
            f"{error} The last checkpoint is sound. Once that is mended: {_again(job.saved_in)}"
        ) from error


def _advance_to_end(job: "TrainingJob", output: "Output | None") -> int:
    """Trains to the end or to a signal, which it returns. The current update is completed."""
    received: list[int] = []

    def stop_soon(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_soon)
    with output.progress() if output else nullcontext(lambda *_: None) as show:
        while True:
            job.advance()
            now = job.snapshot()
            mean = "" if now.mean_return is None else f", return {figure(now.mean_return)}"
            show(now.step / now.total_steps, f"step {now.step:,}{mean}")
            stopped_by = 0 if job.finished else job.stop_signal(max(received, default=0))
            if job.finished or stopped_by:
                return stopped_by
