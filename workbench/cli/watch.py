"""`workbench watch`"""

import os
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.cli import options
from workbench.core.errors import InputError
from workbench.watching.commands import COMMAND, is_script

if TYPE_CHECKING:
    from workbench.cli.output import Output
    from workbench.core.findings import Report


class _PythonLike(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Gives all that follows `-m module` to the module, as Python does, and notes a `--`."""
        takes_value = {n for p in self.params if not getattr(p, "is_flag", True) for n in p.opts}
        position = 0
        while position < len(args) and args[position].startswith("-") and args[position] != "--":
            if args[position].startswith("-m"):
                name = [args[position][2:]] if len(args[position]) > 2 else []
                rest = [*name, *args[position + 1 :]]
                args = [*args[:position], "-m", *rest[:1], *(["--", *rest[1:]] if rest else [])]
                break
            position += 2 if args[position] in takes_value else 1
        context.meta[COMMAND] = args[position : position + 1] == [COMMAND]
        return super().parse_args(context, args)


@click.command(cls=_PythonLike, context_settings={"allow_interspersed_args": False})
@click.option("-m", "module", metavar="MODULE", help="Run a module, as `python -m` does.")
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
@click.argument(
    "arguments", metavar="SCRIPT [ARGS]... | -- COMMAND...", nargs=-1, type=click.UNPROCESSED
)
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

    if module is None and not arguments:
        raise InputError(
            "Name a script, as in `workbench watch train.py`, or use -m MODULE or -- COMMAND."
        )
    command = [*arguments] if module is None else ["-m", module, *arguments]
    if click.get_current_context().meta[COMMAND] and not is_script(command[0]):
        command = [COMMAND, *command]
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
    if report.data.get("exit_status") == 2 and (misplaced := _our_options(arguments)):
        output.say(f"{misplaced[0]} went to the script. If it is for watch, put it before.")
    output.verbose, output.announced = verbose, announced(Path(report.data["run"]))
    status = output.finish(report)
    return int(report.data["exit_status"]) if interrupted else status


def _our_options(arguments: tuple[str, ...]) -> list[str]:
    ours = {name for option in watch.params for name in option.opts if name.startswith("--")}
    return [name for word in arguments if (name := word.partition("=")[0]) in ours]


def _say_what_was_saved(report: "Report", output: "Output") -> None:
    data = report.data
    if "weights" in data.get("recorder", {}):
        names = ", ".join(os.path.relpath(path, data["run"]) for path in data["recorder"].values())
        output.say(f"Saved in {data['run']}:")
        output.say(f"  recent statistics, the batch and the last finite weights ({names}).")
