"""Which of a script's findings came, went and stayed since its run before."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report
from workbench.reporting.html import Element, element, line_button
from workbench.reporting.results import ODD_DATA
from workbench.runs.changes import Changes, changes_between, with_open_findings
from workbench.runs.entry import RunEntry
from workbench.runs.follower import RunFollower
from workbench.views.common.scripts.run import ScriptRun

_LOOKED_AT, _LONGEST_CHAIN, _MOST_LISTED = 50, 6, 12
_WORDS = {"came": "Came", "went": "Went", "stayed": "Stayed", "unchecked": "Not checked again"}
_WHY_OPEN = {
    "running": "this run has not ended",
    "interrupted": "this run was stopped before its end",
    "stopped": "the watcher stopped this run early",
    "failed": "this run crashed",
}


def earlier_runs(run: ScriptRun, listed: list[Path]) -> Iterator[ScriptRun]:
    """Gives the run that this one repeats, or else its script's run before; and so on back."""
    while True:
        older = listed[listed.index(run.folder) + 1 :][:_LOOKED_AT] if run.folder in listed else []
        repeated = [Path(name)] if (name := str(run.notes.get("earlier") or "")) else []
        for folder in (*repeated, *older):
            with suppress(InputError, *ODD_DATA):
                earlier = ScriptRun(run.tool, RunFollower(folder))
                if earlier.script == run.script and earlier.report():
                    break
        else:
            return
        yield (run := earlier)


class Since:
    """A script's run before the shown one, with the findings that were still open after it."""

    def __init__(self, run: ScriptRun, listed: dict[Path, str]) -> None:
        """`listed` has the runs' labels, newest first."""
        self.later = run
        self.earlier = chain = list(
            itertools.islice(earlier_runs(run, list(listed)), _LONGEST_CHAIN)
        )
        self.run = chain[0] if chain else None
        if self.run:
            self.run.follower.label = listed.get(self.run.folder, self.run.folder.name)
        reports = [report for each in reversed(chain) if (report := each.report())]
        self._open = functools.reduce(with_open_findings, reports) if reports else None

    @classmethod
    def of(
        cls, run: ScriptRun | None, entries: Sequence[RunEntry], known: "Since | None"
    ) -> "Since | None":
        """Looks once for each run, as soon as that is listed or names the run that it repeats."""
        if known and known.later is run:
            return known
        listed = {entry.folder: entry.label for entry in entries}
        return (
            cls(run, listed) if run and (run.folder in listed or run.notes.get("earlier")) else None
        )

    def changes(self, report: Report) -> list[Element | None]:
        if not (self.run and self._open):
            return []
        changes = changes_between(self._open, report)
        state = str(report.data.get("state"))
        title = "Since the run before" + " so far" * (state == "running")
        why = _WHY_OPEN.get(state, "this run did not make their check, or did not get as far")
        remark = f" Those not checked again may still be there: {why}." * bool(changes.unchecked)
        return [
            *listed_changes(changes, title, to_source=True),
            element("div", "hint", f"The run before is {self.run.follower.label}.{remark}"),
        ]


def listed_changes(changes: Changes, title: str, to_source: bool) -> list[Element | None]:
    """Renders the counts and a row for each finding. `to_source` adds `line_button`s."""
    counts = [f"{len(getattr(changes, key))} {key}" for key in ("came", "went", "stayed")]
    counts += [f"{len(changes.unchecked)} not checked again"] * bool(changes.unchecked)
    rows = [_row(key, found, to_source) for key in _WORDS for found in getattr(changes, key)]
    more = element("summary", "", f"{len(rows) - _MOST_LISTED} more")
    rest = element("details", "", more, element("ul", "changes", *rows[_MOST_LISTED:]))
    return [
        element("h2", "", f"{title}: {', '.join(counts)}"),
        element("ul", "changes", *rows[:_MOST_LISTED]),
        rest if len(rows) > _MOST_LISTED else None,
    ]


def _row(change: str, found: Finding, to_source: bool) -> Element:
    file, line = found.where.file, found.where.line
    is_present = change in ("came", "stayed")
    place = f" · {PurePath(file).name}, {'was ' * (not is_present)}line {line}" if file else ""
    button = line_button(file, line) if is_present and to_source else None
    return element(
        "li", change, button, element("b", "", f"{_WORDS[change]}: "), found.code + place
    )
