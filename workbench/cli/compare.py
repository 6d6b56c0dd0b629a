"""`workbench compare`"""

import glob
from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.cli import options
from workbench.core.errors import InputError
from workbench.core.files import user_path

if TYPE_CHECKING:
    from workbench.runs.comparison import Side

MAX_RUNS = 100


@click.command()
@click.argument("names", metavar="BEFORE AFTER", nargs=-1)
@options.file_option("--html", "Also write the comparison, with its curves, as one HTML file.")
@options.runs_option
@options.only_json_option
def compare(
    names: tuple[str, ...], html_path: str | None, runs: Path | None, json_path: str | None
) -> int:
    """Show which findings came and went, which settings differ, and how the curves end.

    Each side is a run, a report that --json saved, or several seeds: a folder of runs, or a
    pattern in quotes. More than two runs are sorted into two sides by their settings.
    The exit status is 1 if an error came.
    """
    from workbench.cli.output import Output, command_line
    from workbench.runs.comparison import Comparison, split_by_settings
    from workbench.runs.folder import runs_folder

    if len(names) < 2:
        raise InputError("Name two runs or reports, as in `workbench compare old.json new.json`.")
    if len(names) > 2 * MAX_RUNS:
        raise InputError(f"These are {len(names):,} runs; the limit is {MAX_RUNS} on a side.")
    sides = [_side(name, runs_folder(runs)) for name in names]
    if len(sides) > 2:
        sides = list(split_by_settings([record for side in sides for record in side]))
    comparison, output = Comparison(*sides), Output(json_path)
    if html_path:
        from workbench.views.export.commands import html_report_of_comparison

        output.html = html_report_of_comparison(comparison, command_line()).html()
    return output.finish(comparison.report())


def _side(name: str, root: Path) -> "Side":
    from workbench.runs.folder import MANIFEST, list_runs
    from workbench.runs.record import open_record

    path, paths = user_path(name), []
    if path.is_dir() and not (path / MANIFEST).is_file():
        paths = list_runs(path)
    elif not path.exists() and not (root / name).exists():
        found = glob.glob(str(path)) or glob.glob(name, root_dir=root)  # noqa: PTH207
        paths = [Path(match) for match in found]
    if len(paths) > MAX_RUNS:
        raise InputError(f"{name} names {len(paths):,} runs; the limit is {MAX_RUNS} on a side.")
    return [open_record(each, root) for each in sorted(paths) or [path]]
