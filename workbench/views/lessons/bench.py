"""A running experiment, with only the controls that a lesson shows."""

from collections.abc import Mapping
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.settings import Settings
from workbench.engine.handle import Status
from workbench.engine.pool import Engine
from workbench.views.job_view import STATES
from workbench.views.lessons.experiments import VIEW_OF
from workbench.views.text import Text
from workbench.views.validity import Figures, in_place_of_result, is_current

_ACROSS = 4
_AGAIN = "Run again"


class Bench:
    """It runs again whenever a control changes."""

    def __init__(
        self, engine: Engine, settings: Settings, controls: Mapping[str, list[Any]], judged: bool
    ) -> None:
        """Unless it is `judged`, nothing but its plots tells what is wrong."""
        self.view = view = VIEW_OF[type(settings)](engine)
        self.judged = judged
        view.form.fill(settings.values())
        widgets = [view.form.widgets[name] for name in controls]
        for widget, options in zip(widgets, controls.values(), strict=True):
            if isinstance(widget, pmui.TextAreaInput):
                widget.param.update(rows=1, auto_grow=True, max_rows=6)
            if options:
                labels = {value: label for label, value in widget.options.items()}
                widget.options = {labels[value]: value for value in options}
        self._started_with: Settings | None = None
        self._again = pmui.Button(
            label=_AGAIN,
            variant="outlined",
            size="small",
            margin=(8, 4),
            width=100,
            on_click=self._restart,
        )
        self._status, self._verdict = Text("status"), Text("verdict")
        self._difference = Text("code")
        self._figures = Figures(*view.figures())
        rows = [widgets[at : at + _ACROSS] for at in range(0, len(widgets), _ACROSS)] or [[]]
        rows[0].append(self._again)
        self._layout = pn.Column(
            *(pn.Row(*row, sizing_mode="stretch_width", margin=(2, 4, 0, 4)) for row in rows),
            self._status,
            self._verdict,
            self._difference,
            self._figures,
            sizing_mode="stretch_width",
        )
        self.status: Status = view.job.status
        """As it is drawn."""

    @property
    def measures(self) -> dict[str, float]:
        """Empty unless they are of the settings that the controls show."""
        return self.view.measures(self.status.snapshot) if is_current(self.status) else {}

    def refresh(self) -> None:
        view = self.view
        if view.form.asked is not self._started_with:
            self._started_with = view.form.asked
            view.job.run()
        status, drawn = view.job.status, self.status.snapshot
        self.status, snapshot = status, status.snapshot
        parts = [STATES[status.state]]
        if snapshot:
            if snapshot is not drawn:
                view.draw(snapshot)
            parts += [view.progress(snapshot), snapshot.device]
        self._status.show(" · ".join(filter(None, parts)))
        view.form.mark(status.problem)
        self._figures.follow(status)
        self._difference.show(view.difference() if self.judged else "")
        if self.judged or status.problem:
            self._verdict.show_verdict(
                *in_place_of_result(status, _AGAIN) or view.verdict(snapshot)
            )
        else:
            self._verdict.show("")

    def close(self) -> None:
        self.view.close()

    def _restart(self, _: object) -> None:
        self.view.job.reset()
        self.view.job.run()

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout
