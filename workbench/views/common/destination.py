"""Where a button leads, when that is another view."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Destination(NamedTuple):
    """A view to open, and how. Unlike a link, it leaves the page's other views as they are."""

    view: str
    """The name of its tab."""
    settings: dict[str, str]
    """As a link would give them."""
    then: Callable[[Any], None] | None = None
    """What the button does in that view besides, which no link may."""
