"""A view's state as the query of a URL, and back.

A view takes part through two attributes, both optional: `linked`, its controls by name, which are
set first, and `form`, whose settings declare the rest. With `resumes_after_reload`, what it was
using in this browser tab needs no second confirmation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode

import panel as pn
import panel_material_ui as pmui
import param
from bokeh.models import CustomJS, Spacer

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.settings import Settings, setting_name
from workbench.engine.quota import UNTRUSTED
from workbench.views.common.assets import ASSETS
from workbench.views.common.form import SettingsForm
from workbench.views.common.text import Text
from workbench.views.visitors import TOKEN_ARGUMENT, may_run_code

MAX_QUERY_CHARACTERS = 6000
VIEW, OMITTED = "view", "omitted"
_UNUSED = "unused"
"""link.js adds it to a link that it keeps, if a part of that was held or refused."""
_NOT_OURS = (TOKEN_ARGUMENT, "theme", "next", "bokeh_", "utm_")
_MOST_REMARKS = 5
_SCRIPT = (ASSETS / "link.js").read_text(encoding="utf-8")


def requested() -> dict[str, str]:
    """What the URL of this browser tab asks for."""
    given = {
        setting_name(name): values[-1].decode(errors="replace")
        for name, values in pn.state.session_args.items()
    }
    return {name: value for name, value in given.items() if not name.startswith(_NOT_OURS)}


def state_of(view: object) -> dict[str, str]:
    """Returns a view's linked controls, and the settings that differ from their defaults.

    A preset has defaults of its own, so a setting that differs from either is included.
    """
    texts = {name: _text(control.value) for name, control in _controls(view).items()}
    state = {name: text for name, text in texts.items() if text}
    if form := _form(view):
        for name, value in form.asked.values().items():
            if not value == getattr(form.initial, name) == form.asked.fields()[name].default:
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


@dataclass
class _Unused:
    """The part of a link that one view has not used."""

    remarks: list[str] = field(default_factory=list)
    held: dict[str, str] = field(default_factory=dict)
    """What may run code or open files, and so waits for a trusted visitor's word."""
    then: dict[str, str] = field(default_factory=dict)
    """The controls to set again after that."""
    refused: dict[str, str] = field(default_factory=dict)
    """What this visitor may not use, but might after a reload with the token."""
    banner: list[Any] = field(default_factory=list)


class Link:
    """Follows the URL that opened the tab, and then keeps it up to date.

    The browser tab also keeps the last link of every view, so a reload loses none of them.
    """

    def __init__(self) -> None:
        self._trusted = may_run_code()
        self._query = Spacer(name="query", tags=[""], visible=False)
        self._earlier = Spacer(name="earlier")
        script = CustomJS(args={"query": self._query, "earlier": self._earlier}, code=_SCRIPT)
        self._query.js_on_change("tags", script)
        if document := pn.state.curdoc:
            document.js_on_event("document_ready", script)
        self._written: tuple[dict[str, str], bool] = {}, False
        self._unused = _Unused()
        self._unused_by: dict[object, _Unused] = {}
        self._layout = pn.Column(pn.pane.Bokeh(self._query), sizing_mode="stretch_width", margin=0)
        """The hidden model that writes the URL, and then any banner."""

    def write(self, view: object, state: dict[str, str]) -> None:
        """Shows the banner of the view in front, and puts its state into the address.

        What is held or refused stays there until the banner is answered, lest a reload lose it.
        """
        unused = self._unused_by.get(view) or _Unused()
        if getattr(view, "resumes_after_reload", False) and self._was_in_use(unused.held):
            self.follow(view, unused.held | unused.then, confirmed=True)
            return
        if self._layout.objects[1:] != unused.banner:
            self._layout.objects = [self._layout[0], *unused.banner]
        waiting = unused.held | unused.refused
        state = state | {name: text for name, text in waiting.items() if name not in state}
        if (written := (state, bool(waiting))) != self._written:
            self._written, self._query.tags = written, [query_of(state), bool(waiting)]

    def earlier(self, *views: str) -> dict[str, str]:
        """Returns the last state that any view of these names had in this browser tab."""
        names = [view.lower() for view in views]
        state = next((each for each in self._earlier_states() if each.get(VIEW) in names), {})
        return {name: text for name, text in state.items() if name not in (VIEW, _UNUSED)}

    def _earlier_states(self) -> list[dict[str, str]]:
        """Each view's, the newest first."""
        return [
            dict(parse_qsl(query, keep_blank_values=True))
            for query in reversed(self._earlier.tags)
            if isinstance(query, str) and len(query) <= 2 * MAX_QUERY_CHARACTERS
        ]

    def _was_in_use(self, held: dict[str, str]) -> bool:
        """Whether this browser tab itself was using all of these values before the page loaded."""
        if not held:
            return False
        used = (state for state in self._earlier_states() if _UNUSED not in state)
        return held.items() <= {item for state in used for item in state.items()}

    def choose(self, name: str, text: str, options: list[Any]) -> Any:
        """Returns the option that `text` spells, or else notes a remark and returns None."""
        by_text = {_text(option).lower(): option for option in options}
        if text.strip().lower() not in by_text:
            self._unused.remarks.append(
                f"{name}: {text[:40]!r} is unknown. {suggest(text, by_text)}"
            )
        return by_text.get(text.strip().lower())

    def follow(self, view: Any, values: Mapping[str, str], confirmed: bool = False) -> None:
        left, unused = dict(values), self._unused
        if omitted := left.pop(OMITTED, ""):
            self._unused.remarks.append(
                f"{omitted[:80]}: too long for a link, so it is not in this one."
            )
        # Setting one control may bring others, as a preset brings its settings.
        while name := next((name for name in _controls(view) if name in left), None):
            control, text = _controls(view)[name], left.pop(name)
            if getattr(control, "needs_trust", False) and text and not confirmed:
                self._hold({name: text})
                continue
            unused.then |= {name: text} if unused.held else {}
            self._set(name, control, text)
            view.refresh()
        if (form := _form(view)) and left:
            self._fill(form, left, confirmed)
        elif left:
            self._unused.remarks.append(f"{', '.join(left)[:80]}: this view has no such setting.")
        unused.banner = self._banner(view, unused)
        self._unused_by[view], self._unused = unused, _Unused()

    def _hold(self, texts: dict[str, str]) -> None:
        if self._trusted:
            self._unused.held |= texts
        elif texts:
            self._unused.refused |= texts
            self._unused.remarks.append(f"{', '.join(texts)}: {UNTRUSTED}")

    def _set(self, name: str, control: Any, text: str) -> None:
        if (options := getattr(control, "values", None)) is not None:
            if (option := self.choose(name, text, options)) is not None:
                control.value = option
        elif isinstance(control.value, str):
            try:
                control.value = text
            except InputError as error:
                self._unused.refused[name] = text
                self._unused.remarks.append(f"{name}: {error}")
        elif isinstance(control.value, bool):
            control.value = bool(self.choose(name, text, [False, True]))
        else:
            try:
                control.value = type(control.value)(text)
            except (TypeError, ValueError):
                self._unused.remarks.append(f"{name}: {text[:40]!r} is not allowed here.")

    def _fill(self, form: SettingsForm, values: dict[str, str], confirmed: bool) -> None:
        """Fills in the form, but for the values that the visitor must first confirm."""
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
        if confirmed or not (self._trusted or settings.names_server_files):
            held, rest = {}, changes
        self._hold({name: _text(value) for name, value in held.items()})
        form.fill(rest)
        # Its control may be folded away.
        self._unused.remarks += [f"{name}: {problem}" for name, problem in form.errors.items()]

    def _valid(self, settings: Settings, values: dict[str, str]) -> Settings:
        """Applies the values, leaving out wrong ones so that the others still count."""
        while values:
            try:
                return settings.changed(values)
            except SettingError as error:
                self._unused.remarks.append(str(error)[:300])
                if values.pop(error.setting, None) is None:
                    values.clear()
        return settings

    def _banner(self, view: object, unused: _Unused) -> list[Any]:
        def button(label: str, variant: str, values: dict[str, str]) -> Any:
            def act(_: object) -> None:
                self.follow(view, values, confirmed=True)

            look = {"variant": variant, "size": "small", "margin": (4, 8)}
            return pmui.Button(label=label, on_click=act, **look)

        if not (unused.remarks or unused.held):
            return []
        parts: list[Text] = []
        buttons = [button("Ignore it" if unused.held else "OK", "outlined", {})]
        if unused.remarks:
            parts.append(Text("verdict"))
            remarks = "\n".join(unused.remarks[:_MOST_REMARKS])
            parts[-1].show_verdict("warn", "Part of this link was not used.", remarks)
        if unused.held:
            parts += [Text("verdict"), Text("code")]
            warning = "They may run code or open files on the server, with your rights."
            parts[-2].show_verdict("warn", "This link has more settings.", warning)
            parts[-1].show("\n".join(f"{name} = {text}" for name, text in unused.held.items()))
            buttons.append(button("I trust this link", "contained", unused.held | unused.then))
        return [*(part.__panel__() for part in parts), pn.Row(*buttons)]

    def __panel__(self) -> pn.viewable.Viewable:
        return self._layout


def _controls(view: object) -> Mapping[str, Any]:
    return getattr(view, "linked", {})


def _form(view: object) -> SettingsForm | None:
    form = getattr(view, "form", None)
    return form if isinstance(form, SettingsForm) else None


def _text(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
