"""The form that says which script to run under a tool, and how."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import SettingError
from workbench.views.common.form import CONTROL, more_settings
from workbench.views.common.scripts.command import ScriptCommand
from workbench.views.common.scripts.script_form import ScriptForm, texts_of
from workbench.views.common.scripts.tools import Option, Tool, spelt, switch

_SCRIPT_FIELDS = {
    "script": "the script",
    "arguments": "the arguments",
    "python": "the interpreter",
    "folder": "the working folder",
}


def form_of(command: ScriptCommand | None) -> dict[str, str] | None:
    """Gives the `texts` of a form that would start this command, if any would."""
    if not (command and (script := command.script)):
        return None
    return texts_of(script) | {name: spelt(value) for name, value in command.options.items()}


class CommandForm:
    """A `ScriptForm` with the options of a tool."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self._script = tool, ScriptForm()
        self._controls = {name: _control(option) for name, option in tool.options.items()}
        self.fields = _SCRIPT_FIELDS | {name: each.label for name, each in tool.options.items()}
        """Each field's name in a link, and in a sentence."""

    @property
    def texts(self) -> dict[str, str]:
        """What is on screen, by field, spelt in one way."""
        texts = {name: spelt(control.value).strip() for name, control in self._controls.items()}
        for name, option in self._tool.options.items():
            with suppress(ValueError):
                texts[name] = spelt(option.parse(texts[name]))
        return self._script.texts | texts

    def fill(self, texts: Mapping[str, str]) -> None:
        self._script.fill(texts)
        for name, control in self._controls.items():
            control.value = switch(texts[name]) if isinstance(control.value, bool) else texts[name]

    def command(self) -> ScriptCommand:
        """Raises a SettingError unless it can be started."""
        script, texts, settings = self._script.script(), self.texts, {}
        for name, option in self._tool.options.items():
            try:
                settings[name] = option.parse(texts[name])
            except ValueError as wanted:
                raise SettingError(name, f"{option.label} takes {wanted}, or nothing.") from None
        return ScriptCommand(self._tool, script.words, script.folder, settings, is_a_script=True)

    def __panel__(self) -> pn.viewable.Viewable:
        shown: list[Any] = [self._script]
        folded: list[Any] = []
        for name, option in self._tool.options.items():
            (folded if option.is_folded else shown).append(self._controls[name])
        return pn.Column(*shown, more_settings(lambda: folded), sizing_mode="stretch_width")


def _control(option: Option) -> Any:
    if option.parse is switch:
        return pmui.Switch(label=option.label, description=option.help, **CONTROL)
    return pmui.TextInput(label=option.label, helper_text=option.help, **CONTROL)
