"""`workbench profile`"""

import math
import os
from functools import partial
from importlib import import_module
from pathlib import Path

import click

from workbench.cli import options
from workbench.cli.scripts import hint_at_misplaced_option, named_command, script_command
from workbench.core.errors import InputError


@script_command
@click.option(
    "--seconds",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    help="End the script, as Ctrl-C would, once it has trained for this long.",
)
@click.option(
    "--ignore", metavar="CODE", multiple=True, help="Make these findings notes; repeatable."
)
@options.runs_option
@options.json_option
def profile(
    module: str | None,
    seconds: float | None,
    ignore: tuple[str, ...],
    runs: Path | None,
    json_path: str | None,
    arguments: tuple[str, ...],
) -> int:
    """Run a training script unchanged, and split its time into environment, policy and update.

    Options go before the script; all that follows it is the script's own. After `--` comes any
    command that starts Python, such as another environment's interpreter, uv run or torchrun.
    """
    from workbench.core.findings import EXIT_STATUS
    from workbench.runs.folder import runs_folder
    from workbench.runs.origin import LAUNCH_VARIABLE
    from workbench.timing.profile.supervisor import require_codes, run_profiled
    from workbench.watching.options import Options
    from workbench.watching.supervisor import store_report

    if seconds is not None and not math.isfinite(seconds):
        raise InputError(f"--seconds must be a finite number, not {seconds}.")
    chosen = Options(arguments=named_command(module, arguments), ignore=require_codes(ignore))
    prints = LAUNCH_VARIABLE not in os.environ  # The page shows the report beside the output.
    load_output = partial(import_module, "workbench.cli.output")  # The script need not wait for it.
    report = run_profiled(runs_folder(runs), chosen, seconds, json_path == "-", load_output)
    # The script's own output keeps standard output to itself.
    output = load_output().Output(json_path, to_stderr=True)
    try:
        store_report(report)
    except InputError as error:
        output.say(str(error))
    if not prints:
        return EXIT_STATUS[report.verdict]
    if hint := hint_at_misplaced_option(arguments, report.data["exit_status"]):
        output.say(hint)
    status: int = output.finish(report)
    return int(report.data["exit_status"]) if report.data["state"] == "interrupted" else status
