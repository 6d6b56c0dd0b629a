"""Renders a summary as text, for the terminal and for `str(report)`."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.reporting.evidence import Remark, consequences, offending_rows, places
from workbench.reporting.results import MAX_CELL, Table
from workbench.reporting.summary import EARLIER, UNDERSTOOD, FindingData, Summary

_WIDEST_COLUMN = 60  # A longer cell shifts only its own row.
_SHOWN_ROWS, _SHOWN_NUMBERS = 3, 2


class Line(NamedTuple):
    """A line of text. A terminal shows its `label` in the colour of `severity`."""

    text: str
    label: str = ""
    severity: str = ""

    def __str__(self) -> str:
        return self.label + self.text


def lines(summary: Summary) -> Iterator[Line]:
    if summary.facts:
        yield Line(summary.facts)
    for title, table in summary.tables.items():
        yield from _table_lines(title, table)
    if summary.understood:
        yield Line(f"{UNDERSTOOD}:")
        yield from (Line(f"  {words}") for words in summary.understood)
    if summary.reason and summary.verdict == "inconclusive":
        yield Line(summary.reason, "Inconclusive: ", "warning")
    elif summary.reason:
        yield Line(summary.reason)
    if summary.earlier:
        yield Line(summary.headline)
    for found in summary.findings:
        yield from finding_lines(found)
    for change, findings in summary.earlier.items():
        yield from (Line(f"{EARLIER[change]}: {next(finding_lines(f))}") for f in findings)
    for codes, why in summary.not_checked:
        yield Line(f"not checked {codes}: {why}")
    if codes := ", ".join(sorted(codes for codes, _ in summary.also_not_checked)):
        yield Line(f"not checked {codes}: --json and --html say why")


def finding_lines(found: FindingData) -> Iterator[Line]:
    yield Line(located_message(found), f"{found['severity']} {found['code']}: ", found["severity"])
    evidence = found["evidence"]
    if source := evidence.get("source"):
        yield Line(f"    {source}")
    yield from map(_remark_line, places(evidence))
    if offending := offending_rows(evidence, _SHOWN_NUMBERS):
        title, (headings, rows) = offending
        yield Line(f"  {title}:")
        shown = Table(["env", *headings[1:]], rows[:_SHOWN_ROWS])
        yield from (Line(f"    {line}") for line in _table_lines("step", shown))
    yield from map(_remark_line, consequences(evidence))
    if found["fix"]:
        yield Line(f"  Fix: {found['fix']}")


def _remark_line(remark: Remark) -> Line:
    return Line(f"  {remark.label} {remark.words}" + f": {remark.source}" * bool(remark.source))


def located_message(found: FindingData) -> str:
    return located(found["message"], found["where"]["file"], found["where"]["line"])


def located(message: str, file: str | None, line: int | None) -> str:
    return f"{file}, line {line}: {message}" if file else message


def _table_lines(title: str, table: Table) -> Iterator[Line]:
    rows = [[cell[:MAX_CELL] for cell in row] for row in ([title, *table.headings], *table.rows)]
    first, *widths = (min(max(map(len, each)), _WIDEST_COLUMN) for each in zip(*rows, strict=True))
    for name, *cells in rows:
        yield Line("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
