"""Controls made from a settings class."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import panel as pn
import panel_material_ui as pmui
import param

from workbench.core.errors import SettingError
from workbench.core.settings import Settings
from workbench.engine.messages import Problem
from workbench.engine.quota import Account, admit
from workbench.formats.probability_table import MAX_TABLE_CHARACTERS
from workbench.views.visitors import may_run_code

FULL_WIDTH: dict[str, Any] = {"sizing_mode": "stretch_width", "margin": (7, 4)}
CONTROL: dict[str, Any] = {"size": "small", "css_classes": ["control"], **FULL_WIDTH}
TEXT_AREA = {
    "& textarea": {"fontFamily": "monospace", "fontSize": 12},
    # Here Enter only starts a line. The hint takes no room, lest a button move as it is clicked.
    "& .MuiInputBase-root:focus-within::after": {
        "content": '"To apply: Shift+Enter, or click away"',
        "position": "absolute",
        "right": 8,
        "bottom": 2,
        "fontSize": 11,
        "lineHeight": 1,
        "color": "text.secondary",
    },
}
_COMPACT = {"& input": {"padding": "6px 14px"}}  # as high as a Select
_HALF_ROW_LETTERS, _EMPTY_HALF_ROW_LETTERS = 14, 11  # An empty field's label is larger.


class _Widgets(dict[str, Any]):
    """A form's widgets by name, each made when first asked for, since most are never shown."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __missing__(self, name: str) -> Any:
        self[name] = self._make(name)
        return self[name]


class SettingsForm:
    """The controls for one settings class, which validates what is typed into them.

    It calls `apply` with each valid change, and `hold` with what is wrong, or None. While any input
    is refused, nothing is applied: the rest would be settings that are not on screen.
    """

    def __init__(
        self,
        settings: Settings,
        apply: Callable[[Settings], None],
        hold: Callable[[Problem | None], None],
    ) -> None:
        self.asked, self._apply, self._hold = settings, apply, hold
        """The valid part of what the controls show."""
        self.initial = settings
        """What they showed at first, which a view's preset may have chosen."""
        self._applied: Settings | None = settings
        self._objection = ""
        self._filling, self._visitor = False, Account(guest=not may_run_code())
        self.errors: dict[str | None, str] = {}
        self.widgets = _Widgets(self._make_widget)
        self._fields = settings.fields()
        self._unshown = {name: self._as_shown(name, v) for name, v in settings.values().items()}
        """The values that have no widget yet."""

    @property
    def is_refused(self) -> bool:
        return bool(self.errors or self._objection)

    def shown(self, name: str) -> Any:
        return self._unshown[name] if name in self._unshown else self.widgets[name].value

    def submit(self, values: Mapping[str, Any] | None = None, objection: str = "") -> None:
        """Does `fill` and `object_to` as one change, and applies even the same settings again."""
        self._applied, self._objection = None, objection
        self.fill(values or {})

    def object_to(self, why: str) -> None:
        """Refuses an input that the view keeps outside the form, until `why` is empty."""
        if why != self._objection:
            self._objection = why
            self._changed()

    def forget_errors(self, *names: str) -> None:
        """Resets wrong controls that are leaving the screen, where nobody could mend them."""
        if wrong := [name for name in names if name in self.errors]:
            self.fill({name: getattr(self.asked, name) for name in wrong})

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

    def mark(self, problem: Problem | None) -> None:
        """Shows each error, and the job's problem, under its control."""
        messages = ({problem.setting: problem.message} if problem else {}) | self.errors
        for name, widget in self.widgets.items():
            if "helper_text" in widget.param:
                message = messages.get(name, "").replace("`", "")
                text = message[:1].upper() + message[1:]
                if widget.helper_text != text:
                    widget.param.update(error_state=bool(text), helper_text=text)

    def _labelled(self, name: str | None, message: str) -> str:
        return f"{self._fields[name].label}: {message}" if name in self._fields else message

    def _make_widget(self, name: str) -> Any:
        widget = _widget(self._fields[name], self._unshown.pop(name), help_of(self.asked, name))
        widget.param.watch(self._changed, "value")
        return widget

    def _as_shown(self, name: str, value: Any) -> Any:
        if isinstance(self._fields[name], param.Selector | param.Boolean):
            return value
        return "" if value is None else str(value)

    def _changed(self, *_: object) -> None:
        if self._filling:
            return
        self._validate()
        messages = [self._labelled(*error) for error in self.errors.items()]
        refusal = "\n".join(filter(None, [*messages, self._objection]))
        if not refusal and not (self._applied and self._applied.values() == self.asked.values()):
            self._applied = self.asked
            self._apply(self.asked)
        self._hold(Problem(refusal, refused=True) if refusal else None)

    def _validate(self) -> None:
        """Sets `asked` and `errors`. After each wrong field, it tries again without that one."""
        values, self.errors = {name: self.shown(name) for name in self._fields}, {}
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


def side_by_side(*widgets: Any) -> Any:
    """Puts widgets in a row, or in a column if half of the side bar would cut a label off."""
    fits = len(widgets) < 2 or all(
        len(widget.label) <= (_EMPTY_HALF_ROW_LETTERS if widget.value == "" else _HALF_ROW_LETTERS)
        for widget in widgets
    )
    return (pn.Row if fits else pn.Column)(*widgets, sizing_mode="stretch_width")


def more_settings(rows: Callable[[], Iterable[Any]]) -> Any:
    """Returns a folded section, whose rows are made when it is first unfolded.

    It is not a `pmui.Details`, which the keyboard cannot open.
    """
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


def help_of(settings: Settings | type[Settings], name: str) -> str:
    """Returns a control's help. One field takes all the values of a flag that can be repeated."""
    several = " For several, put spaces between them." * (name in settings.repeatable)
    return f"{settings.fields()[name].doc}{several}"


def _widget(field: Any, value: Any, description: str) -> Any:
    common = {"label": field.label, "description": description, **CONTROL}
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
            sx=TEXT_AREA,
            **common,
        )
    # Numbers are typed as text: a number input would silently clamp or drop a wrong one.
    return pmui.TextInput(value=value, sx=_COMPACT, **common)
