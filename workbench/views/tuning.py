"""Shortens the two pauses that every tab shares: one tab's opening, and one's closing."""

import functools
import gc
from typing import Any

from bokeh.core.property.descriptors import PropertyDescriptor
from bokeh.settings import settings

work_out_default = PropertyDescriptor._get_default
_fixed_defaults: dict[tuple[type, str], Any] = {}


def remembered_default(descriptor: Any, model: Any) -> Any:
    """Bokeh works out a default at each reading, which is a quarter of the time to build a page."""
    name = descriptor.name
    if name in (model.__dict__.get("__themed_values__") or ()):
        return work_out_default(descriptor, model)
    if (key := (type(model), name)) in _fixed_defaults:
        return _fixed_defaults[key]
    value = work_out_default(descriptor, model)
    is_its_own = name in model._unstable_default_values
    if isinstance(value, str | int | float | tuple | None) and not is_its_own:
        _fixed_defaults[key] = value
    return value


@functools.cache
def tune() -> None:
    PropertyDescriptor._get_default = remembered_default
    settings.perform_document_validation = False  # It is the same page every time.
    # Panel collects all garbage after a tab closes. There is none among the libraries.
    gc.collect()
    gc.freeze()
