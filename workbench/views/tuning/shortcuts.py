"""Replaces parts of the page's libraries with quicker ones that give the same page."""

import functools
from importlib.metadata import version
from typing import Any

from bokeh.settings import settings

from workbench.views.tuning.garbage import collect_seldom

CHECKED_WITH = {"bokeh": "3.9", "panel": "1.9", "panel-material-ui": "0.16", "param": "2.5"}
"""The shortcuts rely on private parts, so any other release runs without them, only slower."""


def shortcuts() -> list[tuple[Any, str, Any]]:
    """Each is a class or module, one of its attributes, and what replaces that."""
    if not all(version(name).startswith(f"{known}.") for name, known in CHECKED_WITH.items()):
        return []
    from workbench.views.tuning import bokeh_models, panel_parts

    return [*bokeh_models.SHORTCUTS, *panel_parts.SHORTCUTS]


@functools.cache
def tune() -> None:
    """For a server's process alone."""
    for owner, name, replacement in shortcuts():
        setattr(owner, name, replacement)
    # It is the same page, with the same callbacks, every time.
    settings.perform_document_validation = settings.perform_error_diagnostics = False
    # Each would be looked up in the environment, for every model.
    settings.simple_ids = settings.simple_ids()
    settings.serialize_include_defaults = settings.serialize_include_defaults()
    collect_seldom()
