"""Printing reports. Text for people moves to standard error when JSON takes standard output."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from workbench.errors import InputError, briefly
from workbench.files import strict_json
from workbench.findings import Finding, Report

_REDRAW_SECONDS = 0.1
_COLOURS = {"error": "bold red", "warning": "yellow", "note": "cyan"}


class Output:
    def __init__(self, json_path: str | None, to_stderr: bool = False) -> None:
        self._json_path = json_path
        # No markup: users' paths and messages stay text.
        stderr = to_stderr or json_path == "-"
        self.console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)

    def say(self, text: str | Text) -> None:
        self.console.print(text, soft_wrap=True)

    def show_tables(self, tables: dict[str, tuple[list[str], list[list[str]]]]) -> None:
        for title, (headings, rows) in tables.items():
            table = Table(box=None, pad_edge=False)
            table.add_column(title, overflow="fold")
            for heading in headings:
                table.add_column(heading, justify="right", overflow="fold")
            for row in rows:
                table.add_row(*row)
            self.console.print(table)

    @contextmanager
    def progress(self) -> Iterator[Callable[[float, str], None]]:
        """Gives a function to call with the share that is done, and a few words."""
        text = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), text)
        # Redrawn by hand: a background thread would disturb the timings.
        with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
            task, drawn_at = bar.add_task("", total=1), 0.0

            def show(share: float, words: str) -> None:
                nonlocal drawn_at
                bar.update(task, completed=share, description=words)
                if time.monotonic() - drawn_at > _REDRAW_SECONDS:
                    bar.refresh()
                    drawn_at = time.monotonic()

            yield show

    def finish(self, report: Report, why_not_gpu: str = "") -> int:
        """Prints the findings, writes the JSON, and returns the exit status."""
        if why_not_gpu:
            report.findings.append(
                Finding("device.no-gpu", "note", f"Using the CPU. {briefly(why_not_gpu)}")
            )
        for finding in report.findings:
            label = (f"{finding.severity} {finding.code}: ", _COLOURS[finding.severity])
            self.say(Text.assemble(label, finding.located_message))
            if source := finding.evidence.get("source"):
                self.say(f"    {source}")
            if finding.fix:
                self.say(f"  Fix: {finding.fix}")
        for why in dict.fromkeys(report.not_checked.values()):
            codes = [code for code, reason in report.not_checked.items() if reason == why]
            self.say(f"not checked {', '.join(codes)}: {why}")
        self.say(f"Verdict: {report.verdict}")
        self._write_json(strict_json(report.to_dict(), indent=2))
        return int(report.verdict == "fail")

    def _write_json(self, text: str) -> None:
        if self._json_path == "-":
            click.echo(text)
        elif self._json_path:
            try:
                Path(self._json_path).write_text(text + "\n", encoding="utf-8")
            except OSError as error:
                raise InputError(f"Cannot write {self._json_path}: {error.strerror}.") from error
