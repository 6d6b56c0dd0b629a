"""Builds one browser tab's page."""

import functools
import gc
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
from workbench.views.links import VIEW, Link, query_of, requested, state_of
from workbench.views.offline import OfflineView
from workbench.views.outbox import in_one_message
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.seats import Ticket, shared_seats
from workbench.views.sharing.buttons import Downloads, Shown
from workbench.views.text import Text
from workbench.views.timing import TimingView
from workbench.views.training import TrainingView
from workbench.views.visitors import address, may_run_code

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

_MAKE_ROOM = "Closing any other tabs of yours makes room."
_THEME = {
    "light": {"palette": {"primary": {"main": "#14639b"}}},
    "dark": {"palette": {"primary": {"main": "#2f86c4"}}},
}


class Views:
    """A view, and its job, exist from the moment that its tab is first opened."""

    def __init__(self, engine: Engine, ticket: Ticket | None) -> None:
        """`ticket` is a guest's claim to a seat."""
        self.echo, self.link = Echo(), Link()
        self._engine, self._ticket = engine, ticket
        self._opened: dict[int, View] = {}
        self._started: set[int] = set()
        self._loaded = False
        self._waiting = Text("hint", "Opening…")
        self._queue = Text("verdict")
        self._holders = [pn.Column(self._waiting, sizing_mode="stretch_width") for _ in VIEWS]
        self._asked = requested()
        name = self.link.choose(VIEW, self._asked.pop(VIEW, next(iter(VIEWS))), list(VIEWS))
        self._asked_of: int | None = list(VIEWS).index(name) if name else 0
        self.tabs = pmui.Tabs(
            *zip(VIEWS, self._holders, strict=True),
            active=self._asked_of,
            sizing_mode="stretch_width",
        )
        # One draw is there by the first paint. The rest wait until somebody can see them.
        first = self._active() if self._is_seated() else None
        if isinstance(first, JobView) and first.runs_unasked:
            first.job.step()

    def start(self) -> None:
        self._loaded = True

    def refresh(self) -> None:
        """A slow browser skips snapshots, rather than showing old ones late."""
        if not self._is_seated() or (self._loaded and not self.echo.may_send()):
            return
        view, index = self._active(), self.tabs.active
        if self._loaded and index not in self._started:
            self._started.add(index)
            if isinstance(view, JobView) and view.runs_unasked:
                view.job.run()
        view.refresh()
        if self._loaded:
            self.link.write(self._state())

    def close(self) -> None:
        self._close_views()
        if self._ticket:
            shared_seats().leave(self._ticket)

    def shown(self) -> Shown | None:
        index = self.tabs.active
        if index not in self._opened:
            return None
        query = query_of(self._state())
        return list(VIEWS)[index], self._opened[index], self._holders[index], query

    def _state(self) -> dict[str, str]:
        return {VIEW: list(VIEWS)[self.tabs.active].lower(), **state_of(self._active())}

    def _is_seated(self) -> bool:
        place = shared_seats().place_in_queue(self._ticket) if self._ticket else 0
        if place and self._opened:
            self._asked, self._asked_of = state_of(self._active()), self.tabs.active
            self._close_views()
        if place:
            detail = f"This tab is number {place} in the queue, and starts by itself. {_MAKE_ROOM}"
            self._queue.show_verdict("warn", "The server is full.", detail)
            for holder in self._holders:
                if holder.objects != [self._queue.__panel__()]:
                    holder.objects = [self._queue.__panel__()]
        return not place

    def _active(self) -> View:
        index = self.tabs.active
        if index not in self._opened:
            self._opened[index] = view = list(VIEWS.values())[index](self._engine)
            view.refresh()
            if index == self._asked_of:
                self._asked_of = None
                self.link.follow(view, self._asked)
            self._holders[index].objects = [view]
        return self._opened[index]

    def _close_views(self) -> None:
        for view in self._opened.values():
            view.close()
        self._engine.close()
        self._opened, self._started = {}, set()


@functools.cache
def _spare_the_libraries() -> None:
    """Panel collects all garbage whenever a tab closes, and every other tab waits meanwhile."""
    gc.collect()
    gc.freeze()


def build_page() -> Any:
    _spare_the_libraries()
    pn.extension()  # Otherwise the browser loads every extension that Panel has imported.
    guest = not may_run_code()
    if guest and shared_seats().queue_is_full:
        return Text("verdict", f"The server and its queue are full. {_MAKE_ROOM}").__panel__()
    ticket = shared_seats().join(address()) if guest else None
    views = Views(shared_engine().for_tab(guest, address()), ticket)
    logo = str(ASSETS / "logo.svg")
    page = pmui.Page(
        title="RL workbench",
        logo=logo,
        favicon=logo,
        header=[Downloads(views.shown).__panel__()],
        main=[views.link, views.tabs, views.echo],
        theme_config=_THEME,
        busy_indicator=None,
    )
    # Panel's busy flag is global: left linked, one tab's click would redraw every other tab.
    with edit_readonly(page):
        page.busy = False
    if document := pn.state.curdoc:
        # Not pn.state.add_periodic_callback, which toggles that flag on every call.
        document.add_periodic_callback(
            functools.partial(in_one_message, document, views.refresh), POLL_MILLISECONDS
        )
        pn.state.onload(views.start)
        document.on_session_destroyed(lambda _: views.close())
    return page
