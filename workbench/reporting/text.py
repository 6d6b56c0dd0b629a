"""Renders a summary as text, for the terminal and for `str(report)`."""

import hashlib
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from workbench.reporting.evidence import Remark, cell_in, consequences, offending_rows, places
from workbench.reporting.results import MAX_CELL, ODD_DATA, Table
from workbench.reporting.summary import EARLIER, UNDERSTOOD, FindingData, Summary
from workbench.reporting.words import first_sentence, printable

_WIDTH = 100
_WIDEST_COLUMN = 60  # A longer cell shifts only its own row.
_SHOWN_ROWS, _SHOWN_NUMBERS = 3, 2


class Line(NamedTuple):
    """A line of text. A terminal shows its `label` in the colour of `severity`."""

    text: str
    label: str = ""
    severity: str = ""

    @property
    def shown(self) -> str:
        """The text without control characters, since parts of it come from the user's files."""
        return "\n".join(map(printable, self.text.expandtabs(4).split("\n")))

    def __str__(self) -> str:
        return printable(self.label) + self.shown


def terminal_lines(
    summary: Summary, verbose: bool = False, announced: Mapping[str, str] | None = None
) -> Iterator[Line]:
    """Yields all that is printed at the end of a command or of a watched block."""
    yield from lines(summary, verbose, announced)
    if told := [f for f in summary.findings if summary.gist is None or f["severity"] != "note"]:
        yield Line(f"For more about a code, run `workbench explain {told[0]['code']}`.")
    yield Line(f"Verdict: {summary.verdict}")


def lines(
    summary: Summary, verbose: bool = False, announced: Mapping[str, str] | None = None
) -> Iterator[Line]:
    """A watched run takes a few lines, unless `verbose`.

    `announced` has, by `mark_of`, the messages of the findings that were printed as it ran.
    """
    is_short, announced = summary.gist is not None and not verbose, dict(announced or {})
    if summary.facts:
        yield Line(summary.facts)
    if is_short:
        for words in summary.gist or ():
            yield from map(Line, textwrap.wrap(words, _WIDTH, subsequent_indent="  "))
    else:
        for title, table in summary.tables.items():
            yield from _table_lines(title, table)
        if summary.understood:
            yield Line(f"{UNDERSTOOD}:")
            yield from (Line(f"  {words}") for words in summary.understood)
    yield from map(Line, textwrap.wrap(summary.trend, _WIDTH, subsequent_indent="  "))
    if summary.reason and summary.verdict == "inconclusive":
        yield Line(summary.reason, "Inconclusive: ", "warning")
    elif summary.reason:
        yield Line(summary.reason)
    if summary.earlier:
        yield Line(summary.headline)
    for found in summary.findings:
        before = announced.pop(mark_of(found), None) if is_short else None
        if before is not None:
            yield from _reminder(found, before)
        elif is_short and found["severity"] == "note":
            yield _heading(found, first_sentence(found["message"]))
        else:
            yield from finding_lines(found)
    for change, findings in summary.earlier.items():
        yield from (Line(f"{EARLIER[change]}: {next(finding_lines(f))}") for f in findings)
    for codes, why in summary.not_checked + ([] if is_short else summary.also_not_checked):
        yield Line(f"not checked {codes}: {why}")
    if summary.page:
        yield Line(f"Page: {summary.page.link}")
        yield Line(f"  Start it with: {summary.page.command}")


def mark_of(found: FindingData) -> str:
    """Identifies a finding, whichever process makes it and however its figures change."""
    where, evidence = found["where"], found["evidence"]
    parts = [found["code"], found["severity"], where["file"] or found["message"], where["line"]]
    parts += [evidence.get(key) for key in ("library", "slip", "stage", "located")]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _reminder(found: FindingData, printed: str) -> Iterator[Line]:
    """Recalls a printed finding. Its whole message is given if more than its figures changed."""
    now, before = (re.sub(r"[-+]?\d[\d.,e+-]*", "", text) for text in (found["message"], printed))
    words = first_sentence(found["message"]) if now.endswith(before) else found["message"]
    yield _heading(found, f"{words} (More above.)")
    yield from map(_remark_line, consequences(found["evidence"]))


def _heading(found: FindingData, words: str) -> Line:
    label = f"{found['severity']} {found['code']}: "
    return Line(located_message({**found, "message": words}), label, found["severity"])


def source_lines(found: FindingData) -> list[Line]:
    """Gives the blamed line, marked among its neighbours if those were kept."""
    with suppress(*ODD_DATA):
        context, blamed = found["evidence"]["context"], found["where"]["line"]
        return [
            Line(f"  {'>' if number == blamed else ' '} {number:4d} | {printable(text)}".rstrip())
            for number, text in enumerate(
                (line.expandtabs(4) for line in context["lines"]), context["first"]
            )
        ]
    source = found["evidence"].get("source")
    return [Line(f"    {source}")] if source else []


def finding_lines(found: FindingData) -> Iterator[Line]:
    yield _heading(found, found["message"])
    evidence = found["evidence"]
    yield from source_lines(found)
    yield from map(_remark_line, places(evidence))
    if offending := offending_rows(evidence, _SHOWN_NUMBERS):
        title, (headings, rows) = offending
        yield Line(f"  {title}:")
        shown = Table(["env", *headings[1:]], rows[:_SHOWN_ROWS])
        yield from (Line(f"    {line}") for line in _table_lines("step", shown))
    yield from map(_remark_line, consequences(evidence))
    if found["fix"]:
        yield Line(f"  Fix: {found['fix']}".replace("\n", "\n  "))


def _remark_line(remark: Remark) -> Line:
    return Line(f"  {remark.label} {remark.words}" + f": {remark.source}" * bool(remark.source))


def place_of(found: FindingData) -> str:
    file, line = found["where"]["file"], found["where"]["line"]
    return f"{cell_in(found['evidence']) or file}" + f", line {line}" * bool(line) if file else ""


def located_message(found: FindingData) -> str:
    return f"{place}: {found['message']}" if (place := place_of(found)) else str(found["message"])


def _table_lines(title: str, table: Table) -> Iterator[Line]:
    rows = [[cell[:MAX_CELL] for cell in row] for row in ([title, *table.headings], *table.rows)]
    first, *widths = (min(max(map(len, each)), _WIDEST_COLUMN) for each in zip(*rows, strict=True))
    for name, *cells in rows:
        yield Line("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
