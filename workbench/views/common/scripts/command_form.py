"""The form that says which script to watch, and how."""

import re
from collections.abc import Mapping
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import SettingError
from workbench.views.common.form import CONTROL, more_settings
from workbench.views.common.scripts.script_form import ScriptForm, texts_of
from workbench.views.common.scripts.command import WatchCommand

FIELDS = {
    "script": "the script",
    "arguments": "the arguments",
    "python": "the interpreter",
    "folder": "the working folder",
    "keep_going": "Keep going",
    "trace_from": "Trace from step",
    "ignore": "Codes to ignore",
}
"""Each field's name in a link, and in a sentence."""


def form_of(command: WatchCommand | None) -> dict[str, str] | None:
    """Gives the `texts` of a form that would start this command, if any would."""
    if not (command and (script := command.script)):
        return None
    step = "" if command.trace_from is None else str(command.trace_from)
    return texts_of(script) | _options(command.keep_going, step, " ".join(command.ignore))


def _options(keep_going: bool, trace_from: str, ignore: str) -> dict[str, str]:
    codes = " ".join(ignore.replace(",", " ").split())
    return {"keep_going": "true" * keep_going, "trace_from": trace_from.strip(), "ignore": codes}


class WatchForm:
    """A `ScriptForm` with the options of `workbench watch`."""

    def __init__(self) -> None:
        self._script = ScriptForm()
        self._keep_going = pmui.Switch(
            label=FIELDS["keep_going"],
            description="Do not stop when an optimiser's step spoils the weights.",
            **CONTROL,
        )
        self._trace_from = pmui.TextInput(
            label=FIELDS["trace_from"],
            helper_text="Traces every operation from this optimiser step on, which is slower.",
            **CONTROL,
        )
        self._ignore = pmui.TextInput(
            label=FIELDS["ignore"],
            helper_text="Their findings become notes. Put spaces between them.",
            **CONTROL,
        )

    @property
    def texts(self) -> dict[str, str]:
        options = self._keep_going.value, self._trace_from.value, self._ignore.value
        return self._script.texts | _options(*options)

    def fill(self, texts: Mapping[str, str]) -> None:
        self._script.fill(texts)
        whole = self.texts | dict(texts)
        self._keep_going.value = whole["keep_going"] == "true"
        self._trace_from.value, self._ignore.value = whole["trace_from"], whole["ignore"]

    def command(self) -> WatchCommand:
        """Raises a SettingError unless it can be started. `watch` itself checks the codes."""
        script, texts = self._script.script(), self.texts
        if not re.fullmatch("[0-9]{0,15}", step := texts["trace_from"]):
            problem = f"{FIELDS['trace_from']} takes a whole number, such as 1000, or nothing."
            raise SettingError("trace_from", problem)
        options = self._keep_going.value, int(step) if step else None, (*texts["ignore"].split(),)
        return WatchCommand(script.words, script.folder, *options, is_a_script=True)

    def __panel__(self) -> pn.viewable.Viewable:
        options: list[Any] = [self._keep_going, self._trace_from, self._ignore]
        return pn.Column(self._script, more_settings(lambda: options), sizing_mode="stretch_width")
