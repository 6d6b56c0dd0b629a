"""Builds one browser tab's page."""

from collections.abc import Callable
from typing import Any

import panel as pn
import panel_material_ui as pmui
from panel.util.parameters import edit_readonly

from workbench.engine.pool import Engine, shared_engine
from workbench.views.assets import ASSETS
from workbench.views.debug import DebugView, View
from workbench.views.echo import Echo
from workbench.views.job_view import JobView
from workbench.views.offline import OfflineView
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.text import Text
from workbench.views.timing import TimingView
from workbench.views.training import TrainingView

VIEWS: dict[str, Callable[[Engine], View]] = {
    "Sampler": SamplerView,
    "Randomness": RandomnessView,
    "Timing": TimingView,
    "Training": TrainingView,
    "Debug": DebugView,
    "Offline": OfflineView,
}
# Twice the jobs' rate, so that no snapshot is missed. A poll that finds nothing new is cheap.
POLL_MILLISECONDS = 100

_THEME = {
    "light": {"palette": {"primary": {"main": "#14639b"}}},
    "dark": {"palette": {"primary": {"main": "#2f86c4"}}},
}


class Views:
    """A view, and its job, exist from the moment that its tab is first opened."""

    def __init__(self) -> None:
        self.echo = Echo()
        self._opened: dict[int, View] = {}
        self._holders = [
            pn.Column(Text("hint", "Opening…"), sizing_mode="stretch_width") for _ in VIEWS
        ]
        self.tabs = pmui.Tabs(*zip(VIEWS, self._holders, strict=True), sizing_mode="stretch_width")
        self.tabs.param.watch(self.start, "active")
        self._started: set[int] = set()
        # One draw is there by the first paint. The rest wait until somebody can see them.
        if isinstance(first := self._active(), JobView):
            first.job.step()

    def start(self, *_: object) -> None:
        view = self._active()
        first_time = self.tabs.active not in self._started
        if isinstance(view, JobView) and view.runs_unasked and first_time:
            self._started.add(self.tabs.active)
            view.job.run()

    def refresh(self, document: Any) -> None:
        """A slow browser skips snapshots, rather than showing old ones late."""
        # Not pn.io.hold, which does not wait for its writes: a stalled socket would fill memory.
        document.hold("combine")
        try:
            if self.echo.may_send():
                self._active().refresh()
        finally:
            document.unhold()

    def close(self) -> None:
        for view in self._opened.values():
            view.close()

    def _active(self) -> View:
        index = self.tabs.active
        if index not in self._opened:
            self._opened[index] = list(VIEWS.values())[index](shared_engine())
            self._opened[index].refresh()
            self._holders[index].objects = [self._opened[index]]
        return self._opened[index]


def build_page() -> Any:
    pn.extension()  # Otherwise the browser loads every extension that Panel has imported.
    views = Views()
    logo = str(ASSETS / "logo.svg")
    page = pmui.Page(
        title="RL workbench",
        logo=logo,
        favicon=logo,
        main=[views.tabs, views.echo],
        theme_config=_THEME,
        busy_indicator=None,
    )
    # Panel's busy flag is global: left linked, one tab's click would redraw every other tab.
    with edit_readonly(page):
        page.busy = False
    if document := pn.state.curdoc:
        # Not pn.state.add_periodic_callback, which toggles that flag on every call.
        document.add_periodic_callback(lambda: views.refresh(document), POLL_MILLISECONDS)
        pn.state.onload(views.start)
        document.on_session_destroyed(lambda _: views.close())
    return page
