"""A view's state as the query of a URL, and back.

A view takes part through two attributes, both optional: `linked`, its controls by name, which are
set first, and `form`, whose settings declare the rest.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import panel as pn
import panel_material_ui as pmui
import param
from bokeh.models import CustomJS, Spacer

from workbench.core.errors import SettingError, suggest
from workbench.core.settings import Settings, setting_name
from workbench.engine.quota import UNTRUSTED
from workbench.views.common.form import SettingsForm
from workbench.views.common.text import Text
from workbench.views.visitors import TOKEN_ARGUMENT, may_run_code

MAX_QUERY_CHARACTERS = 6000
VIEW, OMITTED = "view", "omitted"
_NOT_OURS = (TOKEN_ARGUMENT, "theme", "next", "bokeh_", "utm_")
_MOST_REMARKS = 5

# Replaced rather than pushed: each change of a setting would otherwise be a step of Back.
_WRITE = """
const theme = new URLSearchParams(location.search).get("theme")
const query = [cb_obj.tags[0], theme && new URLSearchParams({theme})].filter(Boolean).join("&")
history.replaceState(null, "", query ? `?${query}` : location.pathname)
"""


def requested() -> dict[str, str]:
    """What the URL of this browser tab asks for."""
    given = {
        setting_name(name): values[-1].decode(errors="replace")
        for name, values in pn.state.session_args.items()
    }
    return {name: value for name, value in given.items() if not name.startswith(_NOT_OURS)}


def state_of(view: object) -> dict[str, str]:
    """Returns a view's linked controls, and the settings that differ from their defaults."""
    texts = {name: _text(control.value) for name, control in _controls(view).items()}
    state = {name: text for name, text in texts.items() if text}
    if form := _form(view):
        for name, field in form.asked.fields().items():
            if (value := getattr(form.asked, name)) != field.default:
                state[name] = _text(value)
    return state


def query_of(state: Mapping[str, str]) -> str:
    """Encodes a state as a query. The longest values are left out, and named, until it fits."""
    kept, omitted = dict(state), []
    while sum(map(len, kept.values())) > MAX_QUERY_CHARACTERS or (
        len(urlencode(kept)) > MAX_QUERY_CHARACTERS
    ):
        omitted.append(max(kept, key=lambda name: len(kept[name])))
        del kept[omitted[-1]]
    return urlencode(kept | ({OMITTED: ",".join(omitted)} if omitted else {}), safe=",()/")


class Link:
    """Follows the URL that opened the tab, and then keeps it up to date."""

    def __init__(self) -> None:
        self._trusted = may_run_code()
        self._query = Spacer(name="query", tags=[""], visible=False)
        self._query.js_on_change("tags", CustomJS(code=_WRITE))
        self._written: dict[str, str] = {}
        self._remarks: list[str] = []
        self._layout = pn.Column(pn.pane.Bokeh(self._query), sizing_mode="stretch_width", margin=0)
        """The hidden model that writes the URL, and then any banner."""

    def write(self, state: dict[str, str]) -> None:
        if state != self._written:
            self._written, self._query.tags = state, [query_of(state)]

    def choose(self, name: str, text: str, options: list[Any]) -> Any:
        """Returns the option that `text` spells, or else notes a remark and returns None."""
        by_text = {_text(option).lower(): option for option in options}
        if text.strip().lower() not in by_text:
            self._remarks.append(f"{name}: {text[:40]!r} is unknown. {suggest(text, by_text)}")
        return by_text.get(text.strip().lower())

    def follow(self, view: Any, values: Mapping[str, str]) -> None:
        left = dict(values)
        if omitted := left.pop(OMITTED, ""):
            self._remarks.append(f"{omitted[:80]}: too long for a link, so this is the default.")
        # Setting one control may bring others, as a preset brings its settings.
        while name := next((name for name in _controls(view) if name in left), None):
            self._set(name, _controls(view)[name], left.pop(name))
            view.refresh()
        form, held = _form(view), {}
        if form and left:
            held = self._fill(form, left)
        elif left:
            self._remarks.append(f"{', '.join(left)[:80]}: this view has no such setting.")
        self._show(form, held)

    def _set(self, name: str, control: Any, text: str) -> None:
        if (options := getattr(control, "values", None)) is not None:
            if (option := self.choose(name, text, options)) is not None:
                control.value = option
        elif isinstance(control.value, str):
            control.value = text
        elif isinstance(control.value, bool):
            control.value = bool(self.choose(name, text, [False, True]))
        else:
            try:
                control.value = type(control.value)(text)
            except (TypeError, ValueError):
                self._remarks.append(f"{name}: {text[:40]!r} is not allowed here.")

    def _fill(self, form: SettingsForm, values: dict[str, str]) -> dict[str, Any]:
        """Fills in the form, and returns the values that the visitor must first confirm."""
        settings = self._valid(form.asked, values)
        changes = {n: v for n, v in settings.values().items() if v != getattr(form.asked, n)}
        fields = settings.fields()
        # Text that is harmless today, such as a macro, would be compiled with tomorrow's kernel.
        held = {
            name: value
            for name, value in changes.items()
            if isinstance(fields[name], param.String) and name not in settings.plain_text
        }
        rest = {name: value for name, value in changes.items() if name not in held}
        if type(settings)(**form.asked.values() | rest).names_server_files:
            held, rest = changes, {}
        if held and not self._trusted and settings.names_server_files:
            self._remarks.append(f"{', '.join(held)}: {UNTRUSTED}")
        elif not self._trusted:
            rest = changes
        form.fill(rest)
        # Its control may be folded away.
        self._remarks += [f"{name}: {problem}" for name, problem in form.errors.items()]
        return held if self._trusted else {}

    def _valid(self, settings: Settings, values: dict[str, str]) -> Settings:
        """Applies the values, leaving out wrong ones so that the others still count."""
        while values:
            try:
                return settings.changed(values)
            except SettingError as error:
                self._remarks.append(str(error)[:300])
                if values.pop(error.setting, None) is None:
                    values.clear()
        return settings

    def _show(self, form: SettingsForm | None, held: dict[str, Any]) -> None:
        if not (self._remarks or held):
            return
        parts: list[Any] = []
        buttons = [self._button("Ignore it" if held else "OK", "outlined", None, {})]
        if self._remarks:
            parts.append(Text("verdict"))
            remarks = "\n".join(self._remarks[:_MOST_REMARKS])
            parts[-1].show_verdict("warn", "Part of this link was not used.", remarks)
        if held:
            parts += [Text("verdict"), Text("code")]
            warning = "They may run code or open files on the server, with your rights."
            parts[-2].show_verdict("warn", "This link has more settings.", warning)
            parts[-1].show("\n".join(f"{name} = {value}" for name, value in held.items()))
            buttons.append(self._button("I trust this link", "contained", form, held))
        self._layout.objects = [self._layout[0], *parts, pn.Row(*buttons)]
        self._remarks = []

    def _button(
        self, label: str, variant: str, form: SettingsForm | None, values: dict[str, Any]
    ) -> Any:
        def act(_: object) -> None:
            self._layout.objects = [self._layout[0]]
            if form:
                form.fill(values)

        return pmui.Button(label=label, variant=variant, size="small", margin=(4, 8), on_click=act)

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout


def _controls(view: object) -> Mapping[str, Any]:
    return getattr(view, "linked", {})


def _form(view: object) -> SettingsForm | None:
    form = getattr(view, "form", None)
    return form if isinstance(form, SettingsForm) else None


def _text(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
