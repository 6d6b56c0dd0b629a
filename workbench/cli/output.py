"""Printing reports. Text for people moves to standard error when JSON takes standard output."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from workbench.cli.destinations import write_output
from workbench.cli.options import OUTPUTS
from workbench.core.credentials import mask_arguments, masked
from workbench.core.errors import WorkbenchError, briefly
from workbench.core.files import strict_json
from workbench.core.findings import EXIT_STATUS, Report
from workbench.core.settings import Settings
from workbench.doctor.checks import NO_GPU
from workbench.reporting.text import terminal_lines
from workbench.runs.folder import MANIFEST
from workbench.runs.writer import versions

_REDRAW_SECONDS = 0.1
_WRITTEN = ("--json", "--html")
_COLOURS = {"error": "bold red", "warning": "yellow", "note": "cyan"}


class Output:
    """Where a command's result goes: the terminal, and the files of `--json` and `--html`."""

    def __init__(
        self, json_path: str | None, to_stderr: bool = False, settings: Settings | None = None
    ) -> None:
        self._json_path, self._settings = json_path, settings
        context = click.get_current_context(silent=True)
        outputs = context.meta.get(OUTPUTS, {}) if context else {}
        self.html_path: str | None = outputs.get("--html")
        self.figures: list[Any] = []
        """The command's own plots, for the HTML file. A run's curves are added without asking."""
        self.html = b""
        """The whole HTML file, if the command lays it out by itself."""
        self.verbose = False
        self.announced: dict[str, str] = {}
        """The findings that were printed while a script ran, as `terminal_lines` takes them."""
        # No markup: users' paths and messages stay text.
        stderr = to_stderr or json_path == "-"
        self.console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)

    def say(self, text: str | Text) -> None:
        self.console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self) -> Iterator[Callable[[float, str], None]]:
        """Shows a progress bar, and yields a function that takes the share done and a label."""
        text = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), TextColumn("{task.percentage:>3.0f}%"), TimeElapsedColumn(), text)
        # Redrawn by hand: a background thread would disturb the timings.
        with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
            task, drawn_at = bar.add_task("", total=1), 0.0

            def show(share: float, words: str) -> None:
                nonlocal drawn_at
                bar.update(task, completed=share, description=words)
                if time.monotonic() - drawn_at > _REDRAW_SECONDS:
                    bar.refresh()
                    drawn_at = time.monotonic()

            try:
                yield show
            except WorkbenchError:
                bar.update(task, visible=False)  # The refusal is the whole message.
                raise

    def finish(self, report: Report, why_not_gpu: str = "") -> int:
        """Prints the summary, writes the files, and returns the exit status."""
        if why_not_gpu:
            report.findings.append(NO_GPU.note(f"Using the CPU. {briefly(why_not_gpu)}"))
        for line in terminal_lines(report.summary(), self.verbose, self.announced):
            self.say(Text.assemble((line.label, _COLOURS.get(line.severity, "")), line.shown))
        if self._settings:  # So that a saved report can be compared, and made again.
            report.data |= {"settings": masked(self._settings.values()), "versions": versions()}
            report.data["command_line"] = command_line()
        text = strict_json(report.to_dict(), indent=2)
        if self._json_path == "-":
            click.echo(text)
        elif self._json_path:
            write_output("--json", self._json_path, f"{text}\n".encode())
        if self.html_path:
            self.write("--html", self.html_path, self.html or self._html(report))
        return EXIT_STATUS[report.verdict]

    def write(self, flag: str, path: str, content: bytes) -> None:
        write_output(flag, path, content)
        self.say(f"Wrote {path}")

    def _html(self, report: Report) -> bytes:
        from workbench.runs.record import Record, read_run
        from workbench.views.export.commands import html_report_of

        record = Record("", report, versions=versions(), command=command_line())
        if self._settings:
            record.settings = self._settings.values()
        elif (Path(str(report.data.get("run"))) / MANIFEST).is_file():
            record = replace(read_run(Path(report.data["run"])), report=report)
        else:
            given = click.get_current_context().params.items()
            record.settings = {
                name: value for name, value in given if value and name != "json_path"
            }
        return html_report_of(record, self.figures).html()


def command_line() -> str:
    """Gives the command as it was typed, without credentials and without the files to write."""
    words, kept = iter(sys.argv[1:]), ["workbench"]
    for word in words:
        if word in _WRITTEN:
            next(words, None)
        elif word.partition("=")[0] not in _WRITTEN:
            kept.append(word)
    return shlex.join(mask_arguments(kept))
