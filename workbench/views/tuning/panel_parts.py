"""What Panel and Param work out for each component or page, though only the class matters."""

from collections.abc import Callable
from typing import Any

from panel.io.resources import Resources
from panel.io.state import state
from panel.reactive import Syncable
from panel.util import classproperty
from panel_material_ui.base import MaterialComponent
from param import parameterized

from workbench.views.intake import SET_BY_VISITORS

_GATHER_MILLISECONDS = 10
"""How long a control's change waits for others. Panel's 50 is a good part of the answer's time."""

_find_resources: Any = Resources.extra_resources
_make_model = MaterialComponent._get_model
_resources: dict[tuple[Any, ...], list[str]] = {}
_slot = object.__getattribute__


def _extra_resources(self: Any, files: list[str], kind: str) -> None:
    """Panel looks on disk for the files of every component that it has imported."""
    key = (self.mode, kind, state.rel_path, *(state._extensions or ()))
    if key not in _resources:
        found: list[str] = []
        _find_resources(self, found, kind)
        _resources[key] = found
    files += [name for name in _resources[key] if name not in files]


def _per_class(method: Callable[..., Any]) -> Callable[..., Any]:
    """The server's path is in the key, since these give URLs."""
    answers: dict[tuple[Any, ...], Any] = {}

    def remembered(kind: type, *arguments: Any, **named: Any) -> Any:
        key = (kind, state.rel_path, *arguments, *named.items())
        if key not in answers:
            answers[key] = method(kind, *arguments, **named)
        return answers[key]

    return remembered


def _own_parameter(parameter: Any, owner: Any = None) -> Any:
    """Param copies one for each component that sets it, through its slow attribute hooks."""
    copy: Any = object.__new__(type(parameter))
    for name in type(parameter)._all_slots_:
        value = _slot(parameter, name)
        if name != "default" and isinstance(value, list | dict | set):
            value = value.copy()
        object.__setattr__(copy, name, value)
    object.__setattr__(copy, "owner", owner)
    object.__setattr__(copy, "watchers", {})
    return copy


def _initial_values(component: Any) -> dict[str, Any]:
    """Panel lists the synchronised parameters anew for each parameter."""
    values = ((name, getattr(component, name)) for name in component._synced_params)
    return {name: value for name, value in values if value is not None}


def _model(component: Any, *arguments: Any, **named: Any) -> Any:
    """Panel only reads the parameters here, but Param would copy each for the component."""
    private = type(component)._param__private
    before, private.disable_instance_params = private.disable_instance_params, True
    try:
        return _make_model(component, *arguments, **named)
    finally:
        private.disable_instance_params = before


def _linked_properties(component: Any) -> tuple[str, ...]:
    """Panel would listen to every one, though a browser can change only these."""
    return tuple(name for name in SET_BY_VISITORS if name in component._data_model.properties())


def _material(name: str) -> Any:
    return classmethod(_per_class(getattr(MaterialComponent, name).__func__))


SHORTCUTS: list[tuple[Any, str, Any]] = [
    (Resources, "extra_resources", _extra_resources),
    (MaterialComponent, "_component_resource_path", _material("_component_resource_path")),
    (MaterialComponent, "_render_esm", _material("_render_esm")),
    (
        MaterialComponent,
        "_bundle_css",
        classproperty(_per_class(vars(MaterialComponent)["_bundle_css"].f)),
    ),
    (MaterialComponent, "_linked_properties", property(_linked_properties)),
    (MaterialComponent, "_get_model", _model),
    (MaterialComponent, "_debounce", _GATHER_MILLISECONDS),
    (Syncable, "_init_params", _initial_values),
    (parameterized, "_instantiate_param_obj", _own_parameter),
]
