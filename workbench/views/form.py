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
_HALF_ROW_LETTERS, _EMPTY_HALF_ROW_LETTERS = 14, 11  # An empty field's label is larger.


class _Widgets(dict[str, Any]):
    """Each is made when first asked for, since most are never shown."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __missing__(self, name: str) -> Any:
        self[name] = self._make(name)
        return self[name]


class SettingsForm:
    """Calls `apply` with each valid change. An invalid one only gets a message."""

    def __init__(self, settings: Settings, apply: Callable[[Settings], None]) -> None:
        self.asked, self._apply = settings, apply
        self._filling, self._visitor = False, Account(guest=not may_run_code())
        self.errors: dict[str | None, str] = {}
        self.widgets = _Widgets(self._make_widget)
        self._fields = settings.fields()
        self._unshown = {name: self._as_shown(name, v) for name, v in settings.values().items()}
        """The values that have no widget yet."""

    def fill(self, values: Mapping[str, Any]) -> None:
        """Changes several controls as one change."""
        nested, self._filling = self._filling, True
        try:
            for name, value in values.items():
                if name in self._unshown:
                    self._unshown[name] = self._as_shown(name, value)
                else:
                    self.widgets[name].value = self._as_shown(name, value)
        finally:
            self._filling = nested
        self._changed()

    def mark(self, messages: Mapping[str | None, str]) -> list[str]:
        """Shows each message under its control. Returns those that have no place there."""
        left = dict(messages)
        for name, widget in self.widgets.items():
            if "helper_text" in widget.param:
                message = left.pop(name, "").replace("`", "")
                text = message[:1].upper() + message[1:]
                if widget.helper_text != text:
                    widget.param.update(error_state=bool(text), helper_text=text)
        return [
            f"{self._fields[name].label}: {message}" if name in self._fields else message
            for name, message in left.items()
        ]

    def _make_widget(self, name: str) -> Any:
        widget = _widget(self._fields[name], self._unshown.pop(name))
        widget.param.watch(self._changed, "value")
        return widget

    def _as_shown(self, name: str, value: Any) -> Any:
        if isinstance(self._fields[name], param.Selector | param.Boolean):
            return value
        return "" if value is None else str(value)

    def _changed(self, *_: object) -> None:
        """A wrong field keeps its last good value, so that the others can still be changed."""
        if self._filling:
            return
        given = self._unshown | {name: widget.value for name, widget in self.widgets.items()}
        values, self.errors = {name: given[name] for name in self._fields}, {}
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


def side_by_side(*widgets: Any) -> Any:
    """Or one above the other, if half of the side bar would cut a label off."""
    fits = len(widgets) < 2 or all(
        len(widget.label) <= (_EMPTY_HALF_ROW_LETTERS if widget.value == "" else _HALF_ROW_LETTERS)
        for widget in widgets
    )
    return (pn.Row if fits else pn.Column)(*widgets, sizing_mode="stretch_width")


def more_settings(rows: Callable[[], Iterable[Any]]) -> Any:
    """Made when first unfolded. Not `pmui.Details`, which the keyboard cannot open."""
    inside = pn.Column(sizing_mode="stretch_width")

    def unfold(_: object) -> None:
        if not inside.objects:
            inside.objects = list(rows())

    compact = {
        "& .MuiAccordionSummary-root": {"minHeight": 36, "padding": "0 8px 0 14px"},
        "& .MuiAccordionSummary-content": {"margin": 0},
        "& .MuiAccordionDetails-root": {"padding": 0},
    }
    folder = pmui.Accordion(
        ("More settings", inside),
        disable_gutters=True,
        title_variant="body1",
        variant="outlined",
        sx=compact,
        **FULL_WIDTH,
    )
    folder.param.watch(unfold, "active")
    return folder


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
    return pmui.TextInput(value=value, sx=_COMPACT, **common)
