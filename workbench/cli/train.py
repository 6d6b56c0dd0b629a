"""`workbench train`"""

import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from workbench.cli import options
from workbench.errors import InputError, suggest

if TYPE_CHECKING:
    from workbench.cli.output import Output
    from workbench.engine.jobs.training import TrainingJob


@click.command()
@click.argument("preset_or_file", required=False)
@options.seed_option
@options.device_option
@options.set_option
@click.option("--resume", metavar="RUN", help="Carry on from a run's last checkpoint.")
@options.runs_option
@options.json_option
def train(
    preset_or_file: str | None,
    seed: str | None,
    device: str | None,
    assignments: tuple[str, ...],
    resume: str | None,
    runs: Path | None,
    json_path: str | None,
) -> int:
    """Train an agent from a preset (cartpole) or a TOML, JSON or YAML file of settings."""
    from workbench.cli.output import Output
    from workbench.runs.folder import find_run, runs_folder
    from workbench.settings.presets import settings_from

    if preset_or_file is None and resume is None:
        raise InputError("Name a preset or a config file, as in `workbench train cartpole`.")
    values = _preset(preset_or_file) if preset_or_file is not None else {}
    values |= options.changes(assignments, seed=seed, device=device)
    run = find_run(resume, runs_folder(runs)) if resume is not None else None
    settings = None if run else settings_from(values)

    from workbench.engine.jobs.training import TrainingJob
    from workbench.learn.training_run import resumed_settings

    output = Output(json_path)
    job = TrainingJob(settings or resumed_settings(Path(str(run)), values), run, runs)
    try:
        stopped_by = _drive(job, output)
    finally:
        job.close()
    snapshot = job.snapshot()
    results = snapshot.report.data
    output.say(f"Run: {snapshot.run}")
    if stopped_by:
        again = f"workbench train --resume {shlex.quote(str(snapshot.run))}"
        output.say(f"Stopped at step {snapshot.step:,}. To carry on: {again}")
    elif results["final_return"] is not None:
        output.say(
            f"Mean return of fresh episodes: {results['initial_return']:.4g} before, "
            f"{results['final_return']:.4g} after {snapshot.step:,} steps "
            f"({results['seconds']:.1f} s on {snapshot.device})."
        )
    if "dataset" in results:
        from workbench.inspecting.tables import dataset_summary, dataset_tables

        output.say(dataset_summary(results["dataset"]))
        output.show_tables(dataset_tables(results, facts=False))
    status = output.finish(snapshot.report, snapshot.why_not_gpu)
    return 128 + stopped_by if stopped_by else status


def _preset(name: str) -> dict[str, Any]:
    from workbench.formats.config import read_config
    from workbench.settings.presets import PRESETS

    if name.lower() in PRESETS:
        return {"preset": name}
    if not Path(name).exists():
        raise InputError(f"{name} is neither a preset nor a file. {suggest(name, PRESETS)}")
    return read_config(Path(name))


def _drive(job: "TrainingJob", output: "Output") -> int:
    """Returns the signal that stopped it early, or 0. The update in progress is finished first."""
    received: list[int] = []

    def stop_soon(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_soon)
    with output.progress() as show:
        while True:
            job.advance()
            now = job.snapshot()
            mean = "" if now.mean_return is None else f", return {now.mean_return:.3g}"
            show(now.step / now.total_steps, f"step {now.step:,}{mean}")
            if job.finished:
                return 0
            if received:
                return received[0]
