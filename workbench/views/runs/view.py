"""The Runs tab: every run in the followed folders, and what can be done with them."""

import asyncio
import math
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import panel as pn
import panel_material_ui as pmui
import param
from panel.custom import JSComponent

from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.reporting.words import counted, printable
from workbench.runs.editing import rename_run
from workbench.runs.entry import MAX_NAME_CHARACTERS, RunEntry
from workbench.views.common.assets import ASSETS
from workbench.views.common.destination import Destination
from workbench.views.common.form import CONTROL
from workbench.views.common.plot_data import saves_as
from workbench.views.common.text import Text
from workbench.views.common.visible_runs import ALL_RUNS, VisibleRuns
from workbench.views.links import VIEW, query_of
from workbench.views.runs import deleting, destinations
from workbench.views.runs.folders import STYLE, Folders
from workbench.views.runs.table import (
    ORDERS,
    Row,
    as_series,
    in_order,
    matching,
    rows_of,
)

PAGE_ROWS = 50
_SEARCH_CHARACTERS = 200
_NEWEST_FIRST = "-started"
_NOT_YOURS = "A guest may change only their own runs."
_NONE_YET = (
    "No runs yet. Watch a script in the Debug tab, or press Run in the Training tab. Runs that you "
    "start in a terminal appear here too, whatever their folder. For a folder of older runs, open "
    "“Folders followed”."
)
_NONE_FOR_GUESTS = (
    "No runs yet. Press Run in the Training tab. Runs that the host shares appear here too."
)


class RunTable(JSComponent):
    """Draws one page of rows, and sends a message for each thing that the visitor does."""

    table = param.Dict({})
    question = param.Dict({})
    """A new one opens the dialog that confirms a deletion."""

    _esm = (ASSETS / "runs.js").read_text(encoding="utf-8")


@dataclass
class _Linked:
    """A part of the list's state, as the text that a link holds."""

    value: str = ""


class RunsView:
    """A list of runs to search and sort. Its `destination` asks the page for another view."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._runs = engine, VisibleRuns(engine)
        self._search = pmui.TextInput(
            label="Search runs",
            helper_text="By name, script, state, verdict, finding or setting, such as seed=3",
            max_length=_SEARCH_CHARACTERS,
            **CONTROL | {"margin": (8, 8, 4, 8)},
        )
        self._words = _Linked()
        self._search.param.watch(self._typed, "value_input")
        self._order, self._page, self._ticked = _Linked(), _Linked(), _Linked()
        self.linked = {
            "search": self._words,
            "sort": self._order,
            "page": self._page,
            "ticked": self._ticked,
        }
        self.destination: Destination | None = None
        self._folders = None if engine.guest else Folders()
        self._table = RunTable(stylesheets=[STYLE], sizing_mode="stretch_width", margin=(2, 8))  # type: ignore[no-untyped-call]
        self._table.on_msg(self._receive)
        saves_as(self._table, lambda: as_series(self._found))
        self._listing: object = None
        self._rows: list[Row] = []
        self._found: list[Row] = []
        self._drawn: object = None
        self._notice = "", False
        """What the last action did, and whether it was refused."""
        self._deletion: deleting.Deletion | None = None
        self._questions = 0

    def refresh(self) -> None:
        entries, listing = self._runs.poll(), self._runs.listing
        if self._words.value != self._search.value_input:  # A link has set it.
            self._words.value = words = self._words.value[:_SEARCH_CHARACTERS]
            self._search.value = self._search.value_input = words
        if listing is not self._listing:
            self._listing, self._drawn = listing, None
            self._rows = rows_of(entries, not self._engine.guest)
            if listing and self._folders:
                self._folders.display(listing)
        if (state := (self._notice, *(each.value for each in self.linked.values()))) != self._drawn:
            self._drawn = state
            self._draw()

    def close(self) -> None:
        pass

    def _typed(self, event: Any) -> None:
        if (words := str(event.new or "")[:_SEARCH_CHARACTERS]) != self._words.value:
            self._words.value, self._page.value = words, ""

    @property
    def _ticked_runs(self) -> list[RunEntry]:
        """Those that are still listed. A run that has gone is no longer ticked."""
        listed = self._runs.listing.by_key if self._runs.listing else {}
        return [
            listed[key] for key in dict.fromkeys(self._ticked.value.split(",")) if key in listed
        ]

    def _draw(self) -> None:
        order = self._order.value if self._order.value in ORDERS else _NEWEST_FIRST
        self._found = found = in_order(matching(self._rows, self._words.value), order)
        pages = max(1, math.ceil(len(found) / PAGE_ROWS))
        asked = self._page.value[:9]
        page = min(max(1, int(asked) if asked.isdecimal() else 1), pages)
        ticked = {entry.key for entry in self._ticked_runs}
        shown = found[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
        self._table.table = {
            "rows": [self._cells(row, row.entry.key in ticked) for row in shown],
            "order": order,
            "page": page,
            "pages": pages,
            "ticked": len(ticked),
            "count": self._count(ticked),
            "empty": "" if found else self._why_empty(),
            "notice": self._notice[0],
            "is_refusal": self._notice[1],
            "longest_name": MAX_NAME_CHARACTERS,
        }

    def _cells(self, row: Row, is_ticked: bool) -> dict[str, Any]:
        """Gives what runs.js draws. A pair is a cell's text, and the fainter text beside it."""
        entry, may_change = row.entry, self._engine.may_resume(row.entry.folder)
        kind = {"train": "preset", "watch": "watched", "profile": "profiled"}.get(entry.command, "")
        script = PurePath(entry.script).name if entry.is_script else entry.script
        view, settings, _ = destinations.opening(entry)
        is_final = entry.state == "finished" or not row.final_return
        return {
            "key": entry.key,
            "label": entry.label,
            "link": f"?{query_of({VIEW: view.lower(), **settings})}",
            "name": [entry.name, entry.tag],
            "script": [printable(script), kind],
            "state": entry.state,
            "verdict": [entry.verdict, printable(entry.remark)],
            "tone": entry.tone,
            "return": [row.final_return, "" if is_final else "so far"],
            "settings": row.settings,
            "started": [row.started, row.place],
            "is_ticked": is_ticked,
            "may_change": may_change,
            "may_resume": may_change and entry.can_resume,
        }

    def _count(self, ticked: set[str]) -> str:
        if not self._rows:
            return ""
        count = counted(len(self._rows), "run")
        count = f"{len(self._found):,} of {count}" if self._words.value.strip() else count
        hidden = len(ticked - {row.entry.key for row in self._found})
        if not ticked:
            return f"{count}. Tick some to overlay, compare or delete them."
        return f"{count}, {len(ticked):,} ticked" + f" ({hidden:,} hidden by the search)" * bool(
            hidden
        )

    def _why_empty(self) -> str:
        if self._listing is None:
            return "Looking for runs…"
        if self._rows:
            return f"No run matches “{self._words.value.strip()}”."
        return _NONE_FOR_GUESTS if self._engine.guest else _NONE_YET

    async def _receive(self, event: Any) -> None:
        """Acts on a message. Whatever keys it holds, only runs that this visitor sees are found."""
        asked = event.data if isinstance(event.data, dict) else {}
        entries = self._ticked_runs
        if isinstance(keys := asked.get("keys"), list):
            entries = [entry for key in keys[:PAGE_ROWS] if (entry := self._runs.find(str(key)))]
        self._notice = "", False
        try:
            if keys and not entries:
                raise InputError("That run is no longer there.")
            await self._act(str(asked.get("action")), entries, asked)
        except InputError as error:
            self._notice = deleting.cause_of(error, self._engine.guest), True

    async def _act(self, action: str, entries: list[RunEntry], asked: dict[str, Any]) -> None:
        match action:
            case "tick":
                self._tick([*self._ticked_runs, *entries])
            case "untick":
                keys = {entry.key for entry in entries}
                self._tick([entry for entry in self._ticked_runs if entry.key not in keys])
            case "sort" if asked.get("order") in ORDERS:
                self._order.value, self._page.value = asked["order"], ""
            case "turn":
                self._page.value = str(asked.get("page"))[:9]
            case "open" if entries:
                self.destination = destinations.opening(entries[0])
            case "resume" if entries:
                self.destination = destinations.resuming(self._own(entries[0]))
            case "overlay":
                self.destination = destinations.overlaying(entries)
            case "compare":
                self.destination = destinations.comparing(entries)
            case "rename" if entries:
                folder, name = self._own(entries[0]).folder, str(asked.get("name", ""))
                await asyncio.to_thread(rename_run, folder, name)
                ALL_RUNS.outdate()
            case "delete" if entries:
                await self._ask_to_delete(entries)
            case "confirm" if asked.get("number") == self._questions:
                await self._delete()

    def _tick(self, entries: list[RunEntry]) -> None:
        self._ticked.value = ",".join(dict.fromkeys(entry.key for entry in entries))

    def _own(self, entry: RunEntry) -> RunEntry:
        if not self._engine.may_resume(entry.folder):
            raise InputError(_NOT_YOURS)
        return entry

    async def _ask_to_delete(self, entries: list[RunEntry]) -> None:
        kept = {e.key: _NOT_YOURS for e in entries if not self._engine.may_resume(e.folder)}
        self._deletion = await asyncio.to_thread(deleting.plan, entries, kept, self._engine.guest)
        self._questions += 1
        self._table.question = self._deletion.question | {"number": self._questions}

    async def _delete(self) -> None:
        doomed, self._deletion = self._deletion.entries if self._deletion else [], None
        for job in self._engine.kept_jobs():  # A paused run's job lets go of its lock.
            if job.status.state == "paused" and job.saved_in in [each.folder for each in doomed]:
                job.close()
        deleted, said = await asyncio.to_thread(deleting.carry_out, doomed, self._engine.guest)
        gone = {entry.key for entry in deleted}
        self._tick([entry for entry in self._ticked_runs if entry.key not in gone])
        self._notice = said, len(deleted) < len(doomed)
        ALL_RUNS.outdate()

    def __panel__(self) -> pn.viewable.Viewable:
        parts = [Text("question", "Which runs do I have?"), self._folders, self._search]
        return pn.Column(*filter(None, parts), self._table, sizing_mode="stretch_width")
