"""Controls made from a settings class."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import panel as pn
import panel_material_ui as pmui
import param

from workbench.engine.quota import Account, admit
from workbench.errors import SettingError
from workbench.formats.probability_table import MAX_TABLE_CHARACTERS
from workbench.settings.base import Settings
from workbench.views.visitors import may_run_code

FULL_WIDTH: dict[str, Any] = {"sizing_mode": "stretch_width", "margin": (7, 4)}
CONTROL: dict[str, Any] = {"size": "small", **FULL_WIDTH}
_COMPACT = {"& input": {"padding": "6px 14px"}}  # as high as a Select


class SettingsForm:
    """Calls `apply` with each valid change. An invalid one only gets a message."""

    def __init__(self, settings: Settings, apply: Callable[[Settings], None]) -> None:
        self.asked, self._apply = settings, apply
        self._filling, self._visitor = False, Account(guest=not may_run_code())
        self.errors: dict[str | None, str] = {}
        self.widgets = {
            name: _widget(field, getattr(settings, name))
            for name, field in settings.fields().items()
        }
        for widget in self.widgets.values():
            widget.param.watch(self._changed, "value")

    def fill(self, values: Mapping[str, Any]) -> None:
        """Changes several controls as one change."""
        nested, self._filling = self._filling, True
        try:
            for name, value in values.items():
                widget = self.widgets[name]
                widget.value = _as_text(value) if isinstance(widget.value, str) else value
        finally:
            self._filling = nested
        self._changed()

    def mark(self, messages: Mapping[str | None, str]) -> list[str]:
        """Shows each message under its control. Returns those that have no place there."""
        left = dict(messages)
        for name, widget in self.widgets.items():
            if "helper_text" in widget.param:
                message = left.pop(name, "")
                text = message[:1].upper() + message[1:]
                if widget.helper_text != text:
                    widget.param.update(error_state=bool(text), helper_text=text)
        return list(left.values())

    def _changed(self, *_: object) -> None:
        """A wrong field keeps its last good value, so that the others can still be changed."""
        if self._filling:
            return
        values, self.errors = {name: widget.value for name, widget in self.widgets.items()}, {}
        while True:
            try:
                settings = self.asked.changed(values)
                admit(self._visitor, settings, typed=True)
                break
            except SettingError as error:
                if error.setting in self.errors:
                    return
                self.errors[error.setting] = error.problem
                values.pop(error.setting, None)
        if settings.values() != self.asked.values():
            self.asked = settings
            self._apply(settings)


def more_settings(rows: Iterable[Any]) -> Any:
    """Folded away. Not `pmui.Details`, which the keyboard cannot open."""
    compact = {
        "& .MuiAccordionSummary-root": {"minHeight": 36, "padding": "0 8px 0 14px"},
        "& .MuiAccordionSummary-content": {"margin": 0},
        "& .MuiAccordionDetails-root": {"padding": 0},
    }
    return pmui.Accordion(
        ("More settings", pn.Column(*rows, sizing_mode="stretch_width")),
        disable_gutters=True,
        title_variant="body1",
        variant="outlined",
        sx=compact,
        **FULL_WIDTH,
    )


def _widget(field: Any, value: Any) -> Any:
    common = {"label": field.label, "description": field.doc, **CONTROL}
    if isinstance(field, param.Selector):
        return pmui.Select(value=value, options=field.get_range(), **common)
    if isinstance(field, param.Boolean):
        return pmui.Switch(value=value, **common)
    if isinstance(field, param.String) and "\n" in field.default:
        # One more than the limit, so that a long paste is refused, not silently cut.
        return pmui.TextAreaInput(
            value=value,
            rows=6,
            max_length=MAX_TABLE_CHARACTERS + 1,
            sx={"& textarea": {"fontFamily": "monospace", "fontSize": 12}},
            **common,
        )
    # Numbers are typed as text: a number input would silently clamp or drop a wrong one.
    return pmui.TextInput(value=_as_text(value), sx=_COMPACT, **common)


def _as_text(value: Any) -> str:
    return "" if value is None else str(value)
