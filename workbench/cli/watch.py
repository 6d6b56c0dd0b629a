"""`workbench watch`"""

import os
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.cli import options
from workbench.cli.scripts import hint_at_misplaced_option, named_command, script_command
from workbench.core.errors import InputError

if TYPE_CHECKING:
    from workbench.cli.output import Output
    from workbench.core.findings import Report


@script_command
@click.option("--keep-going", is_flag=True, help="Do not stop when a step spoils the weights.")
@click.option("--trace", is_flag=True, help="Trace every operation; several times slower.")
@click.option(
    "--trace-from",
    metavar="STEP",
    type=click.IntRange(min=0),
    help="Trace every operation from this optimiser step on.",
)
@click.option(
    "--replay",
    is_flag=True,
    help="If a fault's line is not known, run the script again to find it. Side effects repeat.",
)
@click.option(
    "--ignore", metavar="CODE", multiple=True, help="Make these findings notes; repeatable."
)
@click.option("--verbose", is_flag=True, help="Print all that was understood, and not checked.")
@options.runs_option
@options.json_option
def watch(
    module: str | None,
    keep_going: bool,
    trace: bool,
    trace_from: int | None,
    replay: bool,
    ignore: tuple[str, ...],
    verbose: bool,
    runs: Path | None,
    json_path: str | None,
    arguments: tuple[str, ...],
) -> int:
    """Run a training script unchanged, and find where its NaN or wrong shape began.

    Options go before the script; all that follows it is the script's own. After `--` comes any
    command that starts Python, such as another environment's interpreter, uv run or torchrun.
    """
    from workbench.core.findings import EXIT_STATUS
    from workbench.runs.folder import runs_folder
    from workbench.runs.origin import LAUNCH_VARIABLE
    from workbench.watching import replay as replaying
    from workbench.watching.announcing import announced
    from workbench.watching.coverage import require_codes
    from workbench.watching.options import Options
    from workbench.watching.ranks import gathering
    from workbench.watching.ranks.group import place_in_job
    from workbench.watching.supervisor import run_watched, store_report

    command = named_command(module, arguments)
    prints = LAUNCH_VARIABLE not in os.environ  # The page shows the report beside the output.
    chosen = Options(keep_going, 0 if trace else trace_from, command, require_codes(ignore), prints)
    if replay and place_in_job():
        raise InputError(
            "--replay cannot restart a job of several ranks. Run it without; a finding that "
            "needs a second run gives the command."
        )
    load_output = partial(import_module, "workbench.cli.output")  # The script need not wait for it.
    report, group, seeds = run_watched(runs_folder(runs), chosen, json_path == "-", load_output)
    # The script's own output keeps standard output to itself.
    output: Output = load_output().Output(json_path, to_stderr=True)
    if group:
        own = report.data
        report, last = gathering.leave(group, report, chosen.ignore, 0)
        if not last:  # It will speak for all. Any status but 0 makes the launcher end the others.
            if own["state"] in ("failed", "stopped"):
                output.say(f"Rank {group.rank} {own['state']}. Run: {group.folder}")
            return int(own["state"] != "finished")
    interrupted = report.data["state"] == "interrupted"
    if replay and not interrupted and (fault := replaying.unlocated(report)):
        output.say(f"Replaying, traced from optimiser step {fault.evidence['trace_from']:,}.")
        replaying.replay(report, seeds, chosen, json_path == "-")
    try:
        if not group:
            store_report(report)
    except InputError as error:
        output.say(str(error))
    if not prints:
        return EXIT_STATUS[report.verdict]
    _say_what_was_saved(report, output)
    if hint := hint_at_misplaced_option(arguments, report.data.get("exit_status")):
        output.say(hint)
    output.verbose, output.announced = verbose, announced(Path(report.data["run"]))
    status = output.finish(report)
    return int(report.data["exit_status"]) if interrupted else status


def _say_what_was_saved(report: "Report", output: "Output") -> None:
    data = report.data
    if "weights" in data.get("recorder", {}):
        names = ", ".join(os.path.relpath(path, data["run"]) for path in data["recorder"].values())
        output.say(f"Saved in {data['run']}:")
        output.say(f"  recent statistics, the batch and the last finite weights ({names}).")
