"""The Debug tab: a section each for watched scripts, files and environments."""

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import SettingError
from workbench.engine.handle import JobHandle, Status
from workbench.engine.pool import Engine
from workbench.inspecting.settings import EnvSettings
from workbench.runs.record import Record
from workbench.views.common.form import CONTROL, FULL_WIDTH
from workbench.views.common.layout import beside
from workbench.views.common.report_pane import ReportPane
from workbench.views.common.sections import Section, Sections
from workbench.views.common.validity import in_place_of_result
from workbench.views.debug.files import FileSection
from workbench.views.debug.watched import WatchedSection
from workbench.views.export.buttons import job_record

_CHECK = "Check it"


class EnvSection:
    """Checks the host's environment in a process of its own, as `workbench check-env` does."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._trusted = engine, not engine.guest
        self._job: JobHandle | None = None
        self._drawn: Status | None = None
        fields = EnvSettings.fields()
        self._inputs = {
            name: pmui.TextInput(
                label=fields[name].label,
                value=str(fields[name].default),
                helper_text=fields[name].doc,
                **CONTROL,
            )
            for name in ("own", "against", "steps", "seed")
        }
        for field in self._inputs.values():
            field.param.watch(self._changed, "value")
        self.linked = self._inputs  # A link only fills them in. Nothing runs without the button.
        self._button = pmui.Button(label=_CHECK, on_click=self._toggle, **FULL_WIDTH)
        invitation = "Name an environment, and press Check it. It runs in a process of its own."
        if not self._trusted:
            invitation = (
                "This loads code, so it is for the host. Run `workbench check-env` yourself."
            )
        self._report = ReportPane("Does my environment keep its promises?", invitation)

    def refresh(self) -> None:
        status = self._job.status if self._job else None
        self._button.label = "Stop" if self._is_checking() else _CHECK
        if status is None or status.says_the_same_as(self._drawn):
            return
        self._drawn, snapshot = status, status.snapshot
        if withheld := in_place_of_result(status, _CHECK):
            self._report.withhold(*withheld)
        elif snapshot and status.state == "finished":
            self._report.display(snapshot.report)
        elif snapshot:
            doing = f"{getattr(snapshot, 'progress', 0):.0%}: {snapshot.summary}"
            self._report.withhold("open", "Checking.", doing)
        if self._job and status.state in ("finished", "failed"):
            self._job.close()  # Its process ends. Its status still tells when a file changes.

    def record(self) -> Record | None:
        return job_record(self._job.status) if self._job else None

    def close(self) -> None:
        if self._job:
            self._job.close()
        self._job = self._drawn = None

    def _is_checking(self) -> bool:
        status = self._job.status if self._job else None
        return bool(status and status.is_under_way)

    def _changed(self, _: object) -> None:
        if self._job:
            self.close()
            self._report.withhold("open", "Not checked yet.", f"Press {_CHECK}.")

    def _toggle(self, _: object) -> None:
        was_checking = self._is_checking()
        self.close()
        if was_checking:
            self._report.withhold("open", "Stopped.", f"Press {_CHECK} to start again.")
        elif not self._trusted:
            detail = "Run `workbench check-env` on your own machine."
            self._report.withhold("warn", "Only a trusted visitor may load an environment.", detail)
        else:
            try:
                values = {name: str(field.value).strip() for name, field in self._inputs.items()}
                self._job = self._engine.submit(EnvSettings.from_values(values))
                self._job.run()
            except SettingError as error:
                self._report.withhold("warn", "Not run.", str(error))

    def __panel__(self) -> pn.viewable.Viewable:
        return beside([*self._inputs.values(), self._button], [self._report])


SECTIONS = {
    "Watched scripts": Section(
        WatchedSection, "Run your training script, and find the line where it goes wrong."
    ),
    "Files": Section(FileSection, "Inspect tensors, a rollout, a dataset or a log."),
    "Environments": Section(
        EnvSection, "Check that your environment resets, steps and ends as it says."
    ),
}


class DebugView(Sections):
    """Opens on watched scripts."""

    sections = SECTIONS
