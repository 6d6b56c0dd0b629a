"""`workbench report`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.cli import options
from workbench.core.errors import InputError
from workbench.core.files import saving

if TYPE_CHECKING:
    from workbench.runs.record import Record


@click.command()
@click.argument("run")
@options.file_option("--out", "Where to write the HTML. [default: NAME.html, if it is new]")
@options.file_option("--csv", "Write every point of the run's curves as CSV.")
@click.option(
    "--tensorboard",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write them as TensorBoard events, in DIR/NAME.",
)
@options.runs_option
@options.only_json_option
def report(
    run: str,
    out_path: str | None,
    csv_path: str | None,
    tensorboard: Path | None,
    runs: Path | None,
    json_path: str | None,
) -> int:
    """Write a run, or a report that --json saved, as one HTML file that opens offline."""
    from workbench.cli.output import Output
    from workbench.formats.exports import csv_bytes
    from workbench.runs.folder import runs_folder
    from workbench.runs.record import all_points, open_record

    record, output = open_record(run, runs_folder(runs)), Output(json_path)
    if csv_path or tensorboard:
        if record.folder is None:
            raise InputError(f"{run} is a report without curves. Only a run can be exported.")
        if csv_path:
            rows = [("series", "step", "value"), *all_points(record.folder)]
            output.write("--csv", csv_path, csv_bytes(rows))
        if tensorboard:
            output.say(f"Wrote {_write_events(record, record.folder, tensorboard)}")
    if out_path or not (csv_path or tensorboard or json_path):
        from workbench.views.export.commands import html_report_of

        output.write("--out", out_path or _new_name(record), html_report_of(record).html())
    return output.finish(record.report)


def _new_name(record: "Record") -> str:
    name = f"{record.name.removesuffix('.json')}.html"
    if Path(name).exists():
        raise InputError(f"{name} exists already. Name the file to write with --out.")
    return name


def _write_events(record: "Record", run: Path, root: Path) -> Path:
    """Writes the events under a fixed name, so that exporting again replaces them."""
    from workbench.formats.exports import event_bytes
    from workbench.runs.folder import MANIFEST
    from workbench.runs.record import all_points

    content = event_bytes(all_points(run), (run / MANIFEST).stat().st_mtime)
    path = root / record.name / "events.out.tfevents.0.workbench"
    with saving(path) as file:
        file.write(content)
    return path
