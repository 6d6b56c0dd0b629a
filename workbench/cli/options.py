"""Options that several commands share."""

import os
from pathlib import Path
from typing import Any

import click

from workbench.errors import InputError


def _writable(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Checked before the work, so that its result is not lost."""
    if value not in (None, "-"):
        folder = Path(str(value)).absolute().parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise click.BadParameter(f"the folder {folder} is missing or not writable.")
    return value


json_option = click.option(
    "--json",
    "json_path",
    metavar="FILE",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True),
    callback=_writable,
    help="Also write the report as JSON; - is standard output.",
)
runs_option = click.option(
    "--runs",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where runs are kept. [default: $WORKBENCH_RUNS or ./workbench-runs]",
)
seed_option = click.option("--seed", metavar="N", help="[default: 0]")
device_option = click.option("--device", metavar="auto|cpu|cuda", help="[default: auto]")
set_option = click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting; repeatable."
)


def changes(assignments: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """The settings given by `--set`, and by those flags that were used."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        values[key] = value
    return values | {name: value for name, value in flags.items() if value is not None}
