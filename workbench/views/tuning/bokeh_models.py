"""Bokeh visits every property of a model to make, search or send it. These visit those in use."""

import functools
from typing import Any, NamedTuple

from bokeh.core import has_props
from bokeh.core.has_props import HasProps, MetaHasProps
from bokeh.core.properties import DataSpec, Nothing, String
from bokeh.core.property.descriptors import PropertyDescriptor
from bokeh.core.property.singletons import Intrinsic, Undefined
from bokeh.core.property.vectorization import Field, Value
from bokeh.core.property.wrappers import PropertyValueContainer
from bokeh.core.serialization import Serializer
from bokeh.model import util

_work_out_default = PropertyDescriptor._get_default
_list_values = HasProps.properties_with_values


class _Defaults(NamedTuple):
    """Of one class. Bokeh calls a default unstable if each model keeps its own."""

    fixed: dict[str, Any]
    kept: dict[str, Any]
    """Immutable, but unstable in Bokeh's eyes, which means that it is sent."""
    empty: dict[str, type]
    """Containers, made when first read."""
    made: list[Any]
    """The descriptors of the other unstable ones, such as models."""


@functools.cache
def _defaults_of(kind: Any) -> _Defaults:
    defaults, overridden = _Defaults({}, {}, {}, []), kind._overridden_defaults()
    for name in kind.properties(_with_props=True):
        descriptor = kind.lookup(name)
        unstable = descriptor.has_unstable_default(kind)
        if not isinstance(descriptor, PropertyDescriptor) or callable(
            overridden.get(name, descriptor.property._default)
        ):
            defaults.made.extend([descriptor] * unstable)
            continue
        value = descriptor.class_default(kind)
        if value is Undefined or isinstance(value, str | int | float | tuple | None):
            (defaults.kept if unstable else defaults.fixed)[name] = value
        elif unstable and isinstance(value, PropertyValueContainer) and not value:
            defaults.empty[name] = type(value)
        elif unstable:
            defaults.made.append(descriptor)
    return defaults


def _start_model(model: Any, **properties: Any) -> None:
    super(HasProps, model).__init__()
    defaults = _defaults_of(model.__class__)
    vars(model).update(
        _property_values={},
        _unstable_default_values=dict(defaults.kept),
        _unstable_themed_values={},
    )
    for name, value in properties.items():
        if value is not Undefined and value is not Intrinsic:
            setattr(model, name, value)
    for descriptor in defaults.made:
        if descriptor.name not in properties:
            descriptor._get(model)
    model._initialized = True


def _themed(model: Any) -> Any:
    return model.__dict__.get("__themed_values__")


def _default(descriptor: Any, model: Any) -> Any:
    name, own = descriptor.name, model._unstable_default_values
    if name not in (_themed(model) or ()):
        if name in own:
            return own[name]
        defaults = _defaults_of(model.__class__)
        if name in defaults.fixed:
            return defaults.fixed[name]
        if name in defaults.empty:
            own[name] = container = defaults.empty[name]()
            container._register_owner(model, descriptor)
            return container
    return _work_out_default(descriptor, model)


def _in_use(model: Any) -> dict[str, Any]:
    """Only the keys mean anything."""
    return {**model._unstable_default_values, **model._property_values, **(_themed(model) or {})}


def _visit_references(value: Any, visitor: Any) -> None:
    if not isinstance(value, HasProps):
        util.visit_value_and_its_immediate_references(value, visitor)
        return
    given, own = value._property_values, value._unstable_default_values
    themed = _themed(value) or ()
    for name in value.properties_with_refs():
        if name in given:
            child = given[name]
        else:
            child = getattr(value, name) if name in themed else own.get(name)
        if isinstance(child, list | dict):
            if not child:
                continue
        elif child is None or type(child) is str:
            continue
        util.visit_value_and_its_immediate_references(child, visitor)


def _values(model: Any, *, include_defaults: bool = True, include_undefined: bool = False) -> Any:
    if include_defaults or include_undefined:
        return _list_values(
            model, include_defaults=include_defaults, include_undefined=include_undefined
        )
    in_use, themed, values = _in_use(model), _themed(model) or (), {}
    for name in model.properties(_with_props=True):
        if name in in_use and (descriptor := model.lookup(name)).serialized:
            value = descriptor.get_value(model)
            untouched = name in model._unstable_default_values and name not in themed
            if not (untouched and isinstance(value, PropertyValueContainer)):
                values[name] = value
    return values


_value_types: dict[int, tuple[Any, Any]] = {}


def _value_or_field(spec: Any, model: Any, name: str, given: Any) -> Any:
    """Bokeh builds the type of a glyph's plain values anew for each that it sends."""
    if (
        id(spec) not in _value_types
    ):  # A spec has no hash. It is kept, so that its id stays its own.
        _value_types[id(spec)] = spec, spec.value_type.replace(String, Nothing())
    if _value_types[id(spec)][1].is_valid(given):
        return Value(given)
    return Field(given) if isinstance(given, str) else given


_definitions: dict[type, Any] = {}


def _definition(kind: Any, serializer: Any) -> Any:
    """Each page is sent the definition of every Material component."""
    if kind in _definitions:
        serializer.add_ref(kind, {"id": kind.__qualified_model__})
        return _definitions[kind]
    known = len(serializer._references)
    definition = has_props._HasProps_to_serializable(kind, serializer)
    if len(serializer._references) == known + 1 and "extends" not in definition:
        _definitions[kind] = definition
    return definition


SHORTCUTS: list[tuple[Any, str, Any]] = [
    (HasProps, "__init__", _start_model),
    (HasProps, "themed_values", _themed),
    (HasProps, "properties_with_values", _values),
    (PropertyDescriptor, "_get_default", _default),
    (DataSpec, "to_serializable", _value_or_field),
    (util, "visit_immediate_value_references", _visit_references),
    (Serializer, "_encoders", Serializer._encoders | {MetaHasProps: _definition}),
]
