"""A link reproduces its view: whatever is done to its controls, in every view of the page."""

import random
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import panel as pn
import panel_material_ui as pmui
import pytest
from bokeh.document import Document
from panel.io.state import set_curdoc
from panel.layout.base import ListLike, NamedListLike

from tests.runs.made_up import make_run
from tests.support import wait_until
from workbench.engine.pool import Engine
from workbench.engine.scheduler import Scheduler
from workbench.learn.offline.settings import OfflineSettings
from workbench.learn.presets import settings_of_run
from workbench.reporting.run_keys import run_key
from workbench.runs.folder import read_manifest
from workbench.views import links, visitors
from workbench.views.common.visible_runs import ALL_RUNS
from workbench.views.export.buttons import Downloads
from workbench.views.lessons.view import LessonsView
from workbench.views.page import VIEWS

STORED = Path(__file__).parents[1] / "stored/format-1"
NUMBERS = ["0", "1", "2", "0.5", "64"]
"""Few, so that they often meet a default, or a preset's value."""
NOT_IN_A_LINK = ("Share with guests", "Interpreter")
"""The first is kept on disk. Of the second, a link has only a whole choice: its path."""
RESPELT = ("Show run", "Watched run", "Script", "Working folder")
"""A link names the run that "the newest" has led to, and makes paths absolute."""


@pytest.fixture
def engine(runs, monkeypatch):
    """A trusted visitor's, whose jobs never start."""
    monkeypatch.setattr(Scheduler, "_serve", lambda *_: None)
    monkeypatch.setattr(visitors, "has_token", lambda: True)
    engine = Engine(workers=1)
    with set_curdoc(Document()):
        yield engine.for_tab(guest=False)
    engine.close()


def with_runs(runs):
    made = [make_run(runs, seed, clip=clip) for seed, clip in ((0, 0.1), (1, 0.5), (2, 0.1))]
    ALL_RUNS.outdate()
    wait_until(lambda: (listing := ALL_RUNS.latest()) and run_key(made[-1]) in listing.by_key)
    return made


class Visit:
    def __init__(self, name, engine, query=""):
        self.view, link = VIEWS[name](engine), links.Link()
        self.refresh()
        link.follow(self.view, dict(parse_qsl(query, keep_blank_values=True)), confirmed=True)
        self.layout = self.view.__panel__()
        self.refresh()

    @property
    def query(self):
        return links.query_of(links.state_of(self.view))

    def refresh(self):
        self.view._polled_at = 0
        self.view.refresh()

    def controls(self):
        found = [each for each in _controls_in(self.layout) if each.label not in NOT_IN_A_LINK]
        if isinstance(self.view, LessonsView):  # The browser keeps the answers.
            found = found[:1]
        return {each.label or str(each.options): each for each in found}

    def set(self, label, value):
        self.controls()[label].value = value
        self.refresh()

    def state(self):
        """Some controls may spell the same choice in another way, so there the link must agree."""
        shown = {label: _meant(control.value) for label, control in self.controls().items()}
        return shown | dict.fromkeys(RESPELT) | {"link": self.query}


def _meant(value):
    return float(value) if re.fullmatch(r"[0-9.]+", str(value)) else value


def _controls_in(thing):
    thing = thing if isinstance(thing, pn.viewable.Viewable) else thing.__panel__()
    if not thing.visible:
        return
    if isinstance(thing, pmui.Accordion):
        thing.active = [0]
    if isinstance(thing, ListLike | NamedListLike):
        for part in thing.objects:
            yield from _controls_in(part)
    elif isinstance(thing, pmui.Switch | pmui.TextInput | pmui.IntInput) or hasattr(
        thing, "values"
    ):
        yield thing


def _some_value(control, rng):
    if isinstance(control, pmui.MultiChoice):
        return rng.sample(control.values, min(2, len(control.values)))
    if isinstance(control, pmui.Switch):
        return not control.value
    if isinstance(control, pmui.IntInput):
        return rng.randrange(3)
    return rng.choice(NUMBERS if isinstance(control, pmui.TextInput) else control.values or [None])


@pytest.mark.parametrize("name", VIEWS)
def test_after_any_changes_a_link_gives_the_state_that_made_it(name, engine, runs):
    with_runs(runs)
    rng, sender = random.Random(name), Visit(name, engine)
    for _ in range(4):
        for _ in range(8):
            controls = sender.controls()
            menus = [label for label in controls if hasattr(controls[label], "values")]
            if not (among := rng.choice([list(controls), menus]) or list(controls)):
                break
            control = controls[label := rng.choice(among)]
            before = control.value
            sender.set(label, _some_value(control, rng))
            if getattr(getattr(sender.view, "form", None), "errors", None):
                control.value = before  # A link holds only what is valid.
        sender.refresh()
        assert Visit(name, engine, sender.query).state() == sender.state()


def test_a_setting_at_its_own_default_outlasts_a_preset_with_another(engine):
    sender = Visit("Offline", engine)
    sender.set("Data", "Catch, perfect play")
    assert Visit("Offline", engine, "data=Catch, perfect play").view.form.asked.epsilon == 0
    sender.set("Random share", "1")
    assert Visit("Offline", engine, sender.query).view.form.asked.epsilon == 1


def test_a_report_has_the_status_command_and_link_of_the_run_that_is_shown(engine, runs):
    def report():
        saved = Downloads(lambda: None).html_report("", visit.view, visit.layout, visit.query)
        return saved.html().decode()

    earlier, _, newest = with_runs(runs)
    visit = Visit("Training", engine, "seed=9")
    assert f"run={run_key(newest)}" in report()
    assert 'class="status"' not in report()  # It is that of the run which the tab has prepared.
    (earlier / "status.json").write_text('{"state": "paused", "step": 2}')
    visit.set("Show run", run_key(earlier))
    saved = report()
    for part in ("Paused · 2 of", "Paused.", "--seed 0", f"run={run_key(earlier)}"):
        assert part in saved
    assert not re.search("--resume|seed=9", saved)


def test_stored_runs_open_with_their_settings(engine, runs):
    shutil.copytree(STORED, runs)
    for folder in (path.parent for path in runs.glob("*/manifest.json")):
        manifest = read_manifest(folder)
        if manifest["command"] == "train":
            stored = settings_of_run(folder)
            for name in ["Training", *["Offline"] * isinstance(stored, OfflineSettings)]:
                view = Visit(name, engine, urlencode({"run": run_key(folder)})).view
                assert (view.folder, view.form.asked.total_steps) == (folder, stored.total_steps)
