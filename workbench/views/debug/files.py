"""The Debug tab's inspection of a file, whether uploaded, pasted or named."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import SettingError
from workbench.engine.handle import JobHandle, Status
from workbench.engine.messages import Problem
from workbench.engine.pool import Engine
from workbench.formats.exports import csv_bytes
from workbench.inspecting.settings import BrowseSettings
from workbench.inspecting.snapshots import BrowseSnapshot
from workbench.reporting.html import listed
from workbench.reporting.results import contents_in_full, tables_in_full
from workbench.runs.record import Record
from workbench.views.common.file_choice import FileChoice
from workbench.views.common.followed_logs import open_in_training
from workbench.views.common.form import CONTROL, FULL_WIDTH, TEXT_AREA, help_of
from workbench.views.common.layout import beside
from workbench.views.common.linked import Linked
from workbench.views.common.log_curves import LogCurves
from workbench.views.common.plot_data import Series, saves_as, table_series
from workbench.views.common.report_pane import ReportPane
from workbench.views.common.rollout_plot import RolloutPlot
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text
from workbench.views.common.validity import Figures, in_place_of_result
from workbench.views.debug.slices import SlicePlots, SliceSliders
from workbench.views.export.buttons import job_record
from workbench.views.export.saving import Making, Saver

MAX_PASTED_CHARACTERS = 2_000_000
LISTED_ARRAYS = 200

_PASTED = "pasted text"
_AGAIN = "Read it again"
_READING = ("dtype", "shape", "order", "gamma", "gae_lambda")
_INVITATION = (
    "Upload tensors, raw bytes, a saved rollout or a log, or paste gdb's output or a table. "
    "The format is recognised from the content."
)


class FileSection:
    """Has a worker inspect the chosen file, and shows its report, tables and plots."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._job: JobHandle | None = None
        self._file: dict[str, Any] = {}
        self._drawn: BrowseSnapshot | None = None
        self._refusal: Problem | None = None
        self._shown: Status | None = None
        self._filling = self._in_training = False
        self._choice = FileChoice("file", self._open, self._withdraw)
        self._paste = pmui.TextAreaInput(
            label="Or paste gdb's output, CSV or JSON",
            rows=3,
            max_length=MAX_PASTED_CHARACTERS + 1,
            sx=TEXT_AREA,
            **CONTROL,
        )
        self._paste.param.watch(self._pasted, "value")
        fields = BrowseSettings.fields()
        self._inputs = {
            name: pmui.TextInput(
                label=fields[name].label, description=help_of(BrowseSettings, name), **CONTROL
            )
            for name in (*_READING, "selection", "env")
        }
        self._array = pmui.Select(label="Array", options=[""], value="", **CONTROL)
        self._find = pmui.TextInput(label="Part of an array's name", **CONTROL)
        self._find.param.watch(self._offer_arrays, "value")
        self._mended = pmui.Switch(label=fields["mended"].label, value=True, **CONTROL)
        for control in self._inputs.values():
            control.param.watch(self._ask, "value")
        for control in (self._array, self._mended):
            control.param.watch(self._turn_to, "value")
        self.linked = {
            **self._choice.linked,
            "array": Linked(lambda: str(self._array.value), self._choose_array),
            "mended": Linked(lambda: "" if self._mended.value else "false", self._choose_mended),
            **self._inputs,
        }
        self._saver = Saver()
        self._export = self._saver.button("Export the table as CSV", self._csv, **FULL_WIDTH)
        self._again = pmui.Button(
            label=_AGAIN, variant="outlined", size="small", on_click=self._ask, **FULL_WIDTH
        )
        self._report = ReportPane("What is in this file, and is it valid?", _INVITATION)
        self._slice = SlicePlots()
        self._sliders = SliceSliders(
            lambda text: self._inputs["selection"].param.update(value=text)
        )
        self._tables = Text("contents")
        saves_as(self._tables, self._table_series)
        self._curves: LogCurves | None = None
        self._figures, self._controls = Stack(), pn.Column(sizing_mode="stretch_width")
        self._below = pn.Column(sizing_mode="stretch_width")
        self._results = Figures(self._figures, self._tables, self._below)

    @cached_property
    def _rollout(self) -> RolloutPlot:
        return RolloutPlot()

    @property
    def is_drawing(self) -> bool:
        return bool(self._curves and not self._curves.is_drawn)

    def refresh(self) -> None:
        if self._curves:
            self._curves.draw_more()
        status = self._status()
        if status and not status.says_the_same_as(self._shown):
            self._show(status)
        self._shown, problem = status, status.problem if status else None
        for name, control in self._inputs.items():
            message = problem.message if problem and problem.setting == name else ""
            message = message.removeprefix(f"{control.label}: ")
            control.param.update(error_state=bool(message), helper_text=message)

    def record(self) -> Record | None:
        return job_record(self._status())

    def close(self) -> None:
        if self._job:
            self._job.close()

    def _status(self) -> Status | None:
        if self._refusal:
            return Status("failed", None, None, self._refusal, "")
        return self._job.status if self._job else None

    def _pasted(self, event: Any) -> None:
        if len(event.new) > MAX_PASTED_CHARACTERS:
            self._withdraw(
                f"It is longer than {MAX_PASTED_CHARACTERS:,} characters. Upload it instead."
            )
        elif event.new.strip():
            self._choice.save(_PASTED, event.new.encode(errors="replace"))
        elif self._file.get("title") == _PASTED:
            self._withdraw("No file is chosen.")

    def _withdraw(self, why: str) -> None:
        self._file, self._refusal = {}, Problem(why, refused=True)
        self._draw(None)

    def _open(self, path: Path, title: str) -> None:
        self._file = {"path": str(path), "title": title}
        self._in_training = False
        self._fill({self._array: "", self._inputs["selection"]: "", self._inputs["env"]: ""})
        self._fill({} if title == _PASTED else {self._paste: ""})
        self._draw(None)
        self._ask()

    def _choose_array(self, name: str) -> None:
        self._array.param.update(options=[name], value=name)

    def _choose_mended(self, text: str) -> None:
        self._mended.value = text != "false"

    def _turn_to(self, *_: object) -> None:
        if not self._filling:
            self._fill({self._inputs["selection"]: ""})
            self._ask()

    def _fill(self, values: dict[Any, str]) -> None:
        self._filling = True
        try:
            for control, value in values.items():
                control.value = value
        finally:
            self._filling = False

    def _ask(self, *_: object) -> None:
        if self._filling or "path" not in self._file:
            return
        values = {name: control.value for name, control in self._inputs.items()}
        values |= {"array": self._array.value or "", "mended": self._mended.value}
        try:
            settings, self._refusal = BrowseSettings.from_values(values | self._file), None
        except SettingError as error:
            label = BrowseSettings.fields()[error.setting].label
            self._refusal = Problem(f"{label}: {error.problem}", error.setting, refused=True)
            return
        if self._job:
            self._job.configure(settings)
        self._job = self._job or self._engine.submit(settings)

    def _show(self, status: Status) -> None:
        """Shows the result or the refusal. The controls stay, since one of them may be wrong."""
        self._results.follow(status)
        self._export.disabled = bool(withheld := in_place_of_result(status, _AGAIN))
        if withheld:
            self._report.withhold(*withheld)
        elif isinstance(status.snapshot, BrowseSnapshot):
            self._draw(status.snapshot)

    def _draw(self, snapshot: BrowseSnapshot | None) -> None:
        self._drawn = snapshot
        figures, controls = self._parts(snapshot) if snapshot else ([], [])
        self._figures.show(*figures)
        self._tables.show_elements(*listed(snapshot.report.summary().tables if snapshot else {}))
        self._curves = None
        if snapshot and snapshot.series:
            name, path = snapshot.report.target, Path(self._file["path"])
            self._curves = LogCurves(name, path, snapshot.series)
        self._below.objects = [self._curves] if self._curves else []
        if self._controls.objects != controls:
            self._controls.objects = controls

    def _parts(self, snapshot: BrowseSnapshot) -> tuple[list[Any], list[Any]]:
        report, controls = snapshot.report, []
        figures: list[Any] = []
        remark = ""
        if report.data.get("series"):
            remark = "Its curves are in the Training tab too, beside your runs."
            if not self._in_training:
                open_in_training(Path(self._file["path"]), report.target)
            self._in_training = True
        self._report.display(report, remark)
        if snapshot.rollout:
            self._rollout.display(snapshot.rollout)
            figures.append(self._rollout)
            controls.append(self._inputs["env"])
        if picture := snapshot.slice:
            self._slice.display(picture)
            self._sliders.display(picture)
            figures.append(self._slice)
            self._offer_arrays()
            self._fill({self._inputs["selection"]: picture.selection})
            controls += [self._find] * (len(report.data["arrays"]) > LISTED_ARRAYS)
            controls += [
                self._array,
                self._inputs["selection"],
                self._sliders.layout,
                *[self._mended] * picture.can_be_mended,
            ]
        return figures, [*controls, self._export]

    def _offer_arrays(self, *_: object) -> None:
        """Lists the first arrays that match the search. Thousands would freeze the browser."""
        if not (self._drawn and self._drawn.slice):
            return
        names, shown = self._drawn.report.data["arrays"], self._drawn.slice.array
        wanted = str(self._find.value).strip().lower() if len(names) > LISTED_ARRAYS else ""
        found = [name for name in names if wanted in name.lower()][:LISTED_ARRAYS]
        self._find.helper_text = f"“Array” lists {len(found)} of {len(names):,}."
        self._filling = True
        self._array.options = found if shown in found else [shown, *found]
        self._fill({self._array: shown})

    def _csv(self, may_wait: bool) -> Making:
        data = self._drawn.report.data if self._drawn else {}
        return lambda: ("inspection.csv", csv_bytes(contents_in_full(data)))

    def _table_series(self) -> Iterator[Series]:
        tables = tables_in_full(self._drawn.report.data) if self._drawn else {}
        for title, (headings, rows) in tables.items():
            yield from table_series(title.capitalize(), headings, rows)

    def __panel__(self) -> pn.viewable.Viewable:
        inputs = [self._inputs[name] for name in _READING]
        rows = [pn.Row(*part, sizing_mode="stretch_width") for part in (inputs[:2], inputs[2:])]
        hint = Text("hint", "Type, shape and order are for raw bytes; γ and λ for rollouts.")
        side = [self._choice, self._paste, self._again, self._controls, hint, *rows]
        return beside(side, [self._report, self._results, self._saver])
