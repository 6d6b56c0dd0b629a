"""What every live view has: a question, controls, a status line and a verdict."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import briefly
from workbench.core.findings import Report
from workbench.core.settings import Settings
from workbench.core.snapshots import counted
from workbench.engine.handle import JobHandle, Status
from workbench.engine.messages import Problem
from workbench.engine.pool import Engine
from workbench.reporting.text import located_message
from workbench.views.common.form import SettingsForm, side_by_side
from workbench.views.common.layout import beside
from workbench.views.common.text import Text, Verdict
from workbench.views.common.validity import Figures, in_place_of_result

STATES = {
    "starting": "Starting (a kernel's first build takes a moment)",
    "waiting": "Waiting while a timing run has the machine",
    "queued": "Queued: the server is full, and this starts once there is room",
    "running": "Running",
    "pausing": "Pausing after this update",
    "paused": "Paused",
    "finished": "Finished",
    "failed": "Stopped",
    "stopped": "Stopped",
    "interrupted": "Interrupted",
    "elsewhere": "Running in another process",
}
_UNDER_WAY = ("starting", "waiting", "queued", "running")


class JobView(ABC):
    """A view of one job: a form for its settings, buttons that run it, and its latest snapshot.

    A subclass gives its question, settings, controls and figures, and draws each snapshot.
    """

    question: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    runs_unasked: ClassVar[bool] = True
    """Cheap jobs run as soon as they are seen, and keep running through a change of settings."""
    draws_its_job: ClassVar[bool] = True
    """Whether the figures are its job's, and so are withheld with that job's result."""

    def __init__(
        self, engine: Engine, settings: Settings | None = None, exclusive: bool = False
    ) -> None:
        settings = settings or self.settings_type()
        self.job: JobHandle = engine.submit(settings, exclusive)
        self.form = SettingsForm(settings, self.configure, self.hold)
        self.job.pauses_on_restart = not self.runs_unasked
        self.linked: dict[str, Any] = {}
        """Controls that a link sets, by name, before it fills the form."""
        self._side = pn.Column(sizing_mode="stretch_width")
        self._drawn: object = None
        self._state = ""
        self._status, self._device = Text("status"), Text("hint")
        self._notice, self._verdict = Text("verdict"), Text("verdict")
        self._figures_of_job = Figures()
        self._buttons = {
            "Run": _button("Run", "play_arrow", self.run, variant="contained"),
            "Pause": _button("Pause", "pause", lambda: self.job.pause()),
            "Step": _button("Step", "skip_next", self.step),
            "Reset": _button("Reset", "replay", self.reset),
        }

    @abstractmethod
    def controls(self) -> list[Any]:
        """Returns the view's own controls, which go below the seed and the device."""

    @abstractmethod
    def figures(self) -> list[Any]: ...

    @abstractmethod
    def draw(self, snapshot: Any) -> None: ...

    def banners(self) -> list[Any]:
        return []

    def configure(self, settings: Settings) -> None:
        self.job.configure(settings)

    def hold(self, objection: Problem | None) -> None:
        self.job.hold(objection)

    def run(self) -> None:
        self.job.run()

    def step(self) -> None:
        self.job.step()

    def reset(self) -> None:
        self.job.reset()

    def close(self) -> None:
        self.job.close()

    def verdict(self, snapshot: Any) -> Verdict:
        return verdict_of(snapshot.report, snapshot.summary)

    def verdict_now(self, status: Status) -> Verdict:
        return in_place_of_result(status, "Reset") or self.verdict(status.snapshot)

    def progress(self, snapshot: Any) -> str:
        return f"{counted(snapshot.draws, 'draw')} per thread"

    def refresh(self) -> None:
        status = self.job.status
        snapshot = status.snapshot
        parts = [STATES[status.state]]
        if status.state == "running" and status.rivals:
            parts[0] += f", in turn with {counted(status.rivals, 'other job')}"
        if snapshot is not None:
            if snapshot is not self._drawn:
                self._drawn = snapshot
                self.draw(snapshot)
            parts += [self.progress(snapshot), snapshot.device]
            self._device.show(
                snapshot.why_not_gpu and f"Not on a GPU: {briefly(snapshot.why_not_gpu)}"
            )
        self._status.show(" · ".join(filter(None, parts)))
        if status.state != self._state:
            self._state = status.state
            self._buttons["Run"].param.update(
                label="Resume" if status.state in ("stopped", "interrupted") else "Run",
                disabled=status.state in ("running", "elsewhere"),
            )
            self._buttons["Pause"].disabled = status.state not in _UNDER_WAY
            self._buttons["Step"].disabled = status.state == "elsewhere"
        self.form.mark(status.problem)
        self._verdict.show_verdict(*self.verdict_now(status))
        if self.draws_its_job:
            self._figures_of_job.follow(status)
        if status.notice:
            self._notice.show_verdict("warn", "Notice:", status.notice)
        else:
            self._notice.show("")

    def switch_to(self, settings: Settings) -> None:
        """Replaces the form by one for settings of another class, and submits them."""
        self.form = SettingsForm(settings, self.configure, self.hold)
        self.form.submit()
        self._lay_out_side()

    def _lay_out_side(self) -> None:
        self._side.objects = [self.pair("seed", "device"), *self.controls(), self._device]

    def pair(self, *names: str) -> Any:
        return side_by_side(*(self.form.widgets[name] for name in names))

    def __panel__(self) -> pn.viewable.Viewable:
        self._lay_out_side()
        heading = pn.Column(
            Text("question", self.question), self._status, sizing_mode="stretch_width"
        )
        top = pn.Row(heading, pn.Row(*self._buttons.values()), sizing_mode="stretch_width")
        self._figures_of_job.layout.objects = self.figures()
        above = [top, self._notice, self._verdict, *self.banners()]
        return beside([self._side], [self._figures_of_job], top=above)


def verdict_of_failure(report: Report) -> Verdict:
    """Returns the summary's headline and its first error, for a view with no room for cards."""
    summary = report.summary()
    error = summary.findings[0]
    fix = error["fix"] and f"\nFix: {error['fix']}"
    return summary.tone, summary.headline, located_message(error) + fix


def verdict_of(report: Report, summary: str) -> Verdict:
    """Returns the verdict on draws that go on. `summary` says how many there have been."""
    if report.verdict == "fail":
        return verdict_of_failure(report)
    if report.verdict == "pass":
        return "pass", "Pass.", summary
    return "open", "No fault so far, but too few draws to be sure.", summary


def _button(label: str, icon: str, act: Callable[[], None], variant: str = "outlined") -> Any:
    return pmui.Button(
        label=label,
        icon=icon,
        variant=variant,
        size="small",
        margin=(8, 4),
        on_click=lambda _: act(),
    )
