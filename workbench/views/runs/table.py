"""The list's rows: which settings differ, and searching and sorting them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import PurePath
from typing import Any

from workbench.reporting.words import figure, printable
from workbench.runs.entry import RunEntry
from workbench.views.common.plot_data import Column, Series, as_number

_VERDICTS = ("fail", "warning", "inconclusive", "unknown", "not yet known", "pass")
_LONGEST_SETTING = 120


class Row:
    """A run, among the others of its script or preset. Its texts are made when first needed."""

    def __init__(self, entry: RunEntry, peers: "_Peers", with_paths: bool) -> None:
        self.entry, self._peers, self._with_paths = entry, peers, with_paths

    @cached_property
    def differences(self) -> dict[str, str]:
        """The settings that its peers do not all share, and all of a script's arguments."""
        entry = self.entry
        varied, own = self._peers.varied, entry.settings | entry.conditions
        arguments = entry.settings if entry.is_script else {}
        differing = {name: own[name] for name in varied if name in own} | arguments
        # A row shows only the first few, so what the user chose goes before the versions.
        return dict(sorted(differing.items(), key=lambda pair: pair[0] in entry.conditions))

    @property
    def final_return(self) -> str:
        if (value := self.entry.last_return) is None:
            return ""
        return figure(value)

    @property
    def started(self) -> str:
        return f"{datetime.fromtimestamp(self.entry.started):%Y-%m-%d %H:%M:%S}"

    @property
    def place(self) -> str:
        return printable(str(self.entry.folder.parent)) if self._with_paths else ""

    @property
    def settings(self) -> list[str]:
        texts = (_setting(name, value) for name, value in self.differences.items())
        return [t if len(t) <= _LONGEST_SETTING else f"{t[:60]}…{t[-59:]}" for t in texts]

    @cached_property
    def words(self) -> str:
        """What a plain word of a search is looked for in."""
        entry = self.entry
        own = entry.label, entry.folder.name, entry.script, entry.state, entry.verdict, entry.remark
        settings = (_setting(name, value) for name, value in self.differences.items())
        return "\n".join([*own, self.started, self.place, *settings]).casefold()

    @cached_property
    def assignments(self) -> str:
        """What `name=value` is looked for in: also the settings that do not differ."""
        settings = self.entry.settings | self.entry.conditions
        lines = (f"{name}={value}\n" for name, value in settings.items())
        return "".join([*lines, *(f"{word}\n" for word in self.entry.name.split())]).casefold()


class _Peers(list[RunEntry]):
    """The runs of one script or preset."""

    @cached_property
    def varied(self) -> list[str]:
        """The settings that have several values. One that a run lacks counts, unless a version."""
        counts = Counter(pair for run in self for pair in (run.settings | run.conditions).items())
        values = Counter(name for name, _ in counts)
        varied = (
            name
            for (name, _), count in counts.items()
            if values[name] > 1 or (count < len(self) and not name.endswith(" version"))
        )
        return list(dict.fromkeys(varied))


def rows_of(entries: Sequence[RunEntry], with_paths: bool) -> list[Row]:
    by_script: dict[str, _Peers] = {}
    names = {script: PurePath(script).name for script in {entry.script for entry in entries}}
    rows = []
    for entry in entries:
        peers = by_script.setdefault(names[entry.script], _Peers())
        peers.append(entry)
        rows.append(Row(entry, peers, with_paths))
    return rows


def matching(rows: list[Row], search: str) -> list[Row]:
    """Keeps the rows that have every word. `seed=1` finds `seed=10` only if no seed is 1."""
    for word in search.casefold().split():
        if "=" in word:
            whole = [row for row in rows if f"{word}\n" in row.assignments]
            rows = whole or [row for row in rows if word in row.assignments]
        else:
            rows = [row for row in rows if word in row.words]
    return rows


def as_series(rows: list[Row]) -> Iterator[Series]:
    """Yields the rows for a download, with a column for each setting that differs."""
    for number, row in enumerate(rows):
        entry = row.entry
        texts = {"script": entry.script, "state": entry.state, "verdict": entry.verdict}
        texts |= {"findings": entry.remark, "started": row.started, "folder": row.place}
        columns = [Column(name, "", [text]) for name, text in texts.items()]
        name = "final return" if entry.state == "finished" else "return so far"
        columns.append(Column(name, "reward per episode", [entry.last_return]))
        columns += [
            Column(f"setting {name}", "", [as_number(text or "given")])
            for name, text in row.differences.items()
        ]
        device = entry.conditions.get("ran on", "")
        yield Series("Runs", entry.label, columns, device=device, first_row=number)


def _naturally(text: str) -> list[tuple[float, str]]:
    """Gives a key by which 9 comes before 10, and 3e-4 before 0.001."""
    parts = re.split(r"((?:(?<![^=\s])-)?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", text.casefold())
    return [(float(part), "") if at % 2 else (math.inf, part) for at, part in enumerate(parts)]


def _return_of(row: Row) -> float | None:
    value = row.entry.last_return
    return None if value is None or math.isnan(value) else value


COLUMNS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: _naturally(row.entry.name),
    "script": lambda row: _naturally(row.entry.script),
    "state": lambda row: row.entry.state,
    "verdict": lambda row: _VERDICTS.index(row.entry.verdict),
    "return": _return_of,
    "settings": lambda row: _naturally(" ".join(row.settings)) if row.settings else None,
    "started": lambda row: (row.entry.started, row.entry.last_start),
}
ORDERS = [f"{sign}{column}" for column in COLUMNS for sign in ("", "-")]


def in_order(rows: list[Row], order: str) -> list[Row]:
    """Sorts by a column, downwards after a `-`. Rows without a value come last either way."""
    keyed = [(COLUMNS[order.lstrip("-")](row), row) for row in rows]
    known = [pair for pair in keyed if pair[0] is not None]
    known.sort(key=lambda pair: pair[0], reverse=order.startswith("-"))
    return [row for _, row in known] + [row for key, row in keyed if key is None]


def _setting(name: str, value: str) -> str:
    return printable(f"{name}={value}" if value else name)
