"""The shortcuts through Bokeh and Panel give the page that the libraries would."""

import json
import re

import panel_material_ui as pmui
import pytest
from bokeh.document import Document
from bokeh.plotting import figure
from panel.io.resources import Resources

from workbench.engine.pool import Engine
from workbench.views.page import VIEWS
from workbench.views.tuning.shortcuts import shortcuts


@pytest.fixture
def take_shortcuts(monkeypatch):
    def take():
        assert shortcuts(), "check them against these releases, then update CHECKED_WITH"
        for owner, name, replacement in shortcuts():
            monkeypatch.setattr(owner, name, replacement)

    return take


def as_sent(engine):
    """With its models numbered in the order of their appearance."""
    document, numbers = Document(), {}
    views = [VIEWS[name](engine) for name in ("Sampler", "Randomness", "Training")]
    pmui.Page(main=views).server_doc(document)
    text = json.dumps(document.to_json(deferred=False), indent=0, default=repr)
    names = r"\bp\d{4,}\b|\b[0-9a-f-]{32,36}\b|(?<=[A-Za-z])\d{5}\b"
    text = re.sub(names, lambda found: str(numbers.setdefault(found[0], len(numbers))), text)
    return text.splitlines(), len(document.models), Resources(mode="server").css_files


def test_the_browser_is_sent_the_same_page(take_shortcuts):
    (engine := Engine(workers=1)).close()
    slow = as_sent(engine)
    take_shortcuts()
    assert as_sent(engine) == slow
    assert as_sent(engine) == slow, "and again, from what they remember"


def test_a_default_is_not_shared_and_its_changes_and_theme_count(take_shortcuts):
    take_shortcuts()
    plots, heard = [figure(), figure()], []
    plots[0].on_change("tags", lambda attr, old, new: heard.append(list(new)))
    plots[0].tags.append("mine")
    assert (heard, plots[1].tags) == ([["mine"]], [])
    assert plots[0].properties_with_values(include_defaults=False)["tags"] == ["mine"]
    plots[1].title.apply_theme({"text_color": "red"})
    assert [plot.title.text_color for plot in plots] == ["#444444", "red"]
    pmui.Button().param.variant.objects.append("mine")
    assert "mine" not in pmui.Button().param.variant.objects
