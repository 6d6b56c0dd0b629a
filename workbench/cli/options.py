"""The options that say where a command writes: its report, and its runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from workbench.cli.destinations import require_harmless
from workbench.core.errors import writing
from workbench.core.files import is_stream

OUTPUTS = "outputs"
"""The key in click's `context.meta` under which the files to write are kept, by option."""


def _writable(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Refuses a path that cannot be written, before any work is done and its result lost."""
    if value == "" or (value == "-" and not getattr(option.type, "allow_dash", False)):
        raise click.BadParameter("it needs the name of a file.")
    if value is not None:
        context.meta.setdefault(OUTPUTS, {})[option.opts[0]] = value
    if value not in (None, "-"):
        path = Path(str(value))
        with writing(path):
            if is_stream(path):
                return value
        folder = path.absolute().parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise click.BadParameter(f"the folder {folder} is missing or not writable.")
    return value


def file_option(flag: str, words: str, dash: bool = False, **more: Any) -> Callable[[Any], Any]:
    """Declares an option that names a file to write. `--out` becomes the argument `out_path`."""
    kind = click.Path(dir_okay=False, writable=True, allow_dash=dash)
    known: dict[str, Any] = {"metavar": "FILE", "type": kind, "callback": _writable, "help": words}
    return click.option(flag, f"{flag[2:]}_path", **known | more)


def guarding_files(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a command, so that it refuses to start if an output would replace the user's data."""

    def guarded(**given: Any) -> Any:
        context = click.get_current_context()
        if outputs := context.meta.get(OUTPUTS):
            words = [
                word
                for name, value in given.items()
                if f"--{name.removesuffix('_path')}" not in outputs
                for word in (value if isinstance(value, tuple) else [value])
            ]
            require_harmless(outputs, (word for word in words if isinstance(word, str)))
        return run(**given)

    return guarded


def json_option(command: Any) -> Any:
    """Adds `--json` and `--html`. `Output` takes the second from click's context."""
    words = "Also write it as one HTML file that opens offline."
    html = file_option("--html", words, expose_value=False)
    return only_json_option(html(command))


only_json_option = file_option(
    "--json", "Also write the report as JSON; - is standard output.", True
)
runs_option = click.option(
    "--runs",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where runs are kept. [default: $WORKBENCH_RUNS or ./workbench-runs]",
)
