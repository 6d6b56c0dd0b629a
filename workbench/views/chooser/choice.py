"""What the user has chosen to test. A page has one `Choice`, which all of its views follow."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import panel as pn

from workbench.samplers.catalogue import CUDA, GALLERY, LANGUAGES, OURS
from workbench.views.chooser.draft import Draft

BUILT_IN, BROKEN, FILE, EDITOR = "built-in", "broken", "file", "editor"
MODES = {"Built-in": BUILT_IN, "Broken": BROKEN, "Your file": FILE, "Editor": EDITOR}

_choices: "WeakKeyDictionary[Any, Choice]" = WeakKeyDictionary()


@dataclass
class Choice:
    """The mode in use, and what was last chosen in each, so that going back loses nothing."""

    mode: str = BUILT_IN
    samplers: dict[str, str] = field(
        default_factory=lambda: {BUILT_IN: OURS, BROKEN: next(iter(GALLERY))}
    )
    """By mode: the sampler in its menu."""
    file: str = ""
    """As it was typed."""
    function: str = ""
    language: str = CUDA
    drafts: dict[str, Draft] = field(default_factory=lambda: {key: Draft(key) for key in LANGUAGES})
    """By language: the editor's text."""
    options: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {mode: {} for mode in MODES.values()}
    )
    """By mode: the options that were given, as typed."""

    @property
    def draft(self) -> Draft:
        return self.drafts[self.language]


def choice_of_page() -> Choice:
    """Returns the choice of the page that is being served. Outside a page, it is a new one."""
    return _choices.setdefault(pn.state.curdoc, Choice()) if pn.state.curdoc else Choice()
