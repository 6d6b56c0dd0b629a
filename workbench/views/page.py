"""Builds one browser tab's page."""

import functools
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import panel as pn
import panel_material_ui as pmui
from bokeh.settings import settings
from panel.util.parameters import edit_readonly

from workbench.engine.pool import Engine, shared_engine
from workbench.reporting.profiled import PROFILE_SECTION
from workbench.views.chooser.view import with_subject_of
from workbench.views.common.assets import ASSETS
from workbench.views.common.browser_store import BrowserStore
from workbench.views.common.destination import Destination
from workbench.views.common.job_view import JobView
from workbench.views.common.sections import SECTION, View
from workbench.views.common.text import Text
from workbench.views.common.visible_runs import ALL_RUNS
from workbench.views.debug.view import DebugView
from workbench.views.export.buttons import Downloads, Shown
from workbench.views.guest_queue import Ticket, shared_queue
from workbench.views.heartbeat import Heartbeat
from workbench.views.lessons.view import LessonsView
from workbench.views.links import VIEW, Link, query_of, requested, state_of
from workbench.views.offline import OfflineView
from workbench.views.private_api import (
    bokeh_script_url,
    install_message_filter,
    lock_deferred_events,
    restore_disabled,
    send_as_one_message,
)
from workbench.views.randomness import RandomnessView
from workbench.views.runs.view import RunsView
from workbench.views.sampler import SamplerView
from workbench.views.timing.view import TimingTab
from workbench.views.training.view import TrainingView
from workbench.views.visitors import (
    address,
    guests_notice,
    may_run_code,
    may_visit,
    refusal,
    remember_browser,
)
from workbench.views.ways_in import WaysIn

VIEWS: dict[str, Callable[[Engine], View]] = {
    "Sampler": SamplerView,
    "Randomness": RandomnessView,
    "Timing": TimingTab,
    "Training": TrainingView,
    "Debug": DebugView,
    "Runs": RunsView,
    "Offline": OfflineView,
    "Lessons": LessonsView,
}
_SUBJECT_VIEWS = ("Sampler", "Randomness", "Timing")
# Twice the jobs' rate, so that no snapshot is missed. A poll that finds nothing new is cheap.
POLL_MILLISECONDS = 100

_GONE_SECONDS = 5
_REST_SECONDS = 0.4
"""Between the turns that build a guest's page: long enough to answer another tab's control."""
_YOUNG_OBJECTS = 100_000
"""Between collections. A page makes about this many, and next to none of them is garbage."""
_MAKE_ROOM = "Closing any other tabs of yours makes room."
_THEME = {
    name: {"palette": {"primary": {"main": blue}}}
    for name, blue in (("light", "#14639b"), ("dark", "#7cc0f0"))
}
# In the address, the theme outlasts a reload. Each new control also reads it from there.
_NOTE_THEME = """
const url = new URL(location)
if (cb_obj.dark_theme) url.searchParams.set("theme", "dark")
else url.searchParams.delete("theme")
history.replaceState(null, "", url)
"""


class Views:
    """The tabs of one browser tab's page, and their views.

    A view, and its job, exist from the moment that its tab is first opened. The page's frame, a
    view and its models are each made in a turn of their own, so that other browser tabs are served
    in between.
    """

    def __init__(self, engine: Engine) -> None:
        self.heartbeat, self.link, self.store = Heartbeat(), Link(), BrowserStore()
        self._engine, self._address = engine, address()
        self._ticket: Ticket | None = None
        self._connected_at = self._built_at = time.monotonic()
        self._opened: dict[int, View] = {}
        self._placed: set[int] = set()
        self._started: set[int] = set()
        self._loaded = False
        self._queue = Text("verdict")
        self._holders = [pn.Column(sizing_mode="stretch_width") for _ in VIEWS]
        self._asked = requested()
        name = self.link.choose(VIEW, self._asked.pop(VIEW, next(iter(VIEWS))), list(VIEWS))
        self._asked_of: int | None = list(VIEWS).index(name) if name else 0
        self.tabs = pmui.Tabs(
            *zip(VIEWS, self._holders, strict=True),
            active=self._asked_of,
            sizing_mode="stretch_width",
        )
        self._holders[self.tabs.active].append(Text("hint", "Opening…"))
        self.ways_in = WaysIn(engine.guest, self.go_to)
        self.ways_in.visible = self.tabs.active == 0
        self._destination: Destination | None = None
        self._is_admitted()

    def start(self) -> None:
        self._loaded = True
        self._connected_at = self._built_at = time.monotonic()

    def refresh(self, session: Any) -> None:
        """Brings the view in front up to date. A slow or hidden browser skips snapshots."""
        connected = self._engine.is_connected = session.connection_count > 0
        if connected and not self._loaded:
            return  # The browser has its copy, and Panel drops changes to controls until it loads.
        if self._loaded and not connected:
            if time.monotonic() - self._connected_at > _GONE_SECONDS:
                self.close()
                session.request_expiration()  # Otherwise it would be polled for up to a minute.
            return
        self._connected_at = time.monotonic()
        # Before the queue is asked, since a queued tab needs its heartbeat too.
        keeps_up = not self._loaded or self.heartbeat.may_send()
        if not (self._is_admitted() and keeps_up):
            return
        index, is_resting = self.tabs.active, time.monotonic() - self._built_at < _REST_SECONDS
        if self._engine.guest and is_resting and index not in self._placed:
            return
        if index not in self._opened:
            self._open(index)
            self._built_at = time.monotonic()
            return
        view = self._opened[index]
        self.ways_in.visible = index == 0
        destination, self._destination = self._destination, None
        if destination and destination.view == list(VIEWS)[index]:
            self.link.follow(view, destination.settings)
            if destination.then:
                destination.then(view)
        if index not in self._placed:
            self._placed.add(index)
            view.refresh()
            self._holders[index].objects = [view]
        if self._loaded and index not in self._started:
            self._started.add(index)
            if isinstance(view, JobView) and view.runs_unasked:
                view.job.run()
        view.refresh()
        if self._loaded:
            self.link.write(view, self._state())
        if isinstance(view, RunsView) and view.destination:
            self.go_to(view.destination)
            view.destination = None

    def go_to(self, destination: Destination) -> None:
        self.tabs.active, self._destination = list(VIEWS).index(destination.view), destination

    def close(self) -> None:
        self._close_views()
        if self._ticket:
            shared_queue().leave(self._ticket)
        self._ticket = None

    def shown(self) -> Shown | None:
        index = self.tabs.active
        if index not in self._placed:
            return None
        query = query_of(self._state())
        return list(VIEWS)[index], self._opened[index], self._holders[index], query

    def _state(self) -> dict[str, str]:
        index = self.tabs.active
        return {VIEW: list(VIEWS)[index].lower(), **state_of(self._opened[index])}

    def _is_admitted(self) -> bool:
        if not self._engine.guest:
            return True
        self._ticket = self._ticket or shared_queue().join(self._address)
        if place := shared_queue().place_of(self._ticket):
            self._close_views()
            detail = f"This tab is number {place} in the queue, and starts by itself. {_MAKE_ROOM}"
            self._queue.show_verdict("warn", "The server is full.", detail)
            for holder in self._holders:
                if holder.objects != [self._queue.__panel__()]:
                    holder.objects = [self._queue.__panel__()]
        return not place

    def _open(self, index: int) -> None:
        self._opened[index] = view = list(VIEWS.values())[index](self._engine)
        view.refresh()
        if index == self._asked_of:
            self._asked_of = None
            self.link.follow(view, self._asked)
        else:
            self.link.follow(view, self._earlier_state(index))
        # One draw is there by the first paint. The rest wait until somebody can see them.
        if isinstance(view, JobView) and view.runs_unasked:
            view.job.step()

    def _earlier_state(self, index: int) -> dict[str, str]:
        """Returns a view's state before the reload, with the sampler last chosen in any view."""
        name, earlier = list(VIEWS)[index], self.link.earlier
        choosing = [n for n in _SUBJECT_VIEWS if earlier(n).get(SECTION) != PROFILE_SECTION]
        if name not in choosing:
            return earlier(name)
        is_first = sum(list(VIEWS)[opened] in choosing for opened in self._opened) == 1
        return with_subject_of(earlier(name), earlier(*choosing) if is_first else {})

    def _close_views(self) -> None:
        """Closes the views. They reopen when they can, the one in front with the same settings."""
        if not self._opened:
            return
        if front := self._opened.get(self.tabs.active):
            self._asked, self._asked_of = state_of(front), self.tabs.active
        for view in self._opened.values():
            view.close()
        self._engine.close()
        self._opened, self._placed, self._started = {}, set(), set()


@functools.cache
def prepare_server() -> None:
    """Sets up the server's process, once. Every tab waits while one page is built or collected."""
    install_message_filter()
    lock_deferred_events()
    # It is the same page, with the same callbacks, every time.
    settings.perform_document_validation = settings.perform_error_diagnostics = False
    # Each would be looked up in the environment, for every model or array.
    settings.compression_level = settings.compression_level()
    settings.simple_ids = settings.simple_ids()
    settings.serialize_include_defaults = settings.serialize_include_defaults()
    gc.collect()
    gc.freeze()  # Later collections skip the libraries, among which there is no garbage.
    gc.set_threshold(_YOUNG_OBJECTS)
    ALL_RUNS.latest()  # It reads the runs while the first page loads.


def build_page() -> Any:
    """Returns the page for the present visitor, or the reason why they get none."""
    if pn.state.curdoc:
        prepare_server()
    # Without this call, the browser loads every extension that Panel has imported.
    pn.extension(browser_info=False)
    if not may_visit():
        return refusal().__panel__()
    guest = not may_run_code()
    if guest and shared_queue().turns_away(address()):
        return Text("verdict", f"The server and its queue are full. {_MAKE_ROOM}").__panel__()
    engine = shared_engine().for_tab(guest, address(), remember_browser())
    views = Views(engine)
    logo = str(ASSETS / "logo.svg")
    pn.config.js_files = {"workbench": bokeh_script_url()}
    page = pmui.Page(
        title="RL workbench",
        logo=logo,
        favicon=logo,
        header=[Downloads(views.shown, engine).__panel__()],
        main=[
            *guests_notice(),
            views.link,
            views.ways_in,
            views.tabs,
            views.heartbeat,
            views.store,
        ],
        theme_config=_THEME,
        busy_indicator=None,
    )
    page.jscallback(dark_theme=_NOTE_THEME)
    # Panel's busy flag is global: left linked, one tab's click would redraw every other tab.
    with edit_readonly(page):
        page.busy = False
    if document := pn.state.curdoc:
        _keep_refreshed(views, document)
    return page


def _keep_refreshed(views: Views, document: Any) -> None:
    # A timer that Panel starts keeps its document, and with it `poll`, after the session's end.
    while_it_lasts = weakref.proxy(views)

    def refresh() -> None:
        while_it_lasts.refresh(document.session_context.session)
        while_it_lasts.store.send()

    async def poll() -> None:
        await send_as_one_message(document, refresh)

    views.store.serve(document)
    # Not pn.state.add_periodic_callback, which toggles the busy flag on every call.
    document.add_periodic_callback(poll, POLL_MILLISECONDS)
    document.on_change(restore_disabled)
    pn.state.onload(views.start)
    document.on_session_destroyed(lambda _: views.close())
