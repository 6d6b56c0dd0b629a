"""A part of a view's state that belongs in its link, but is not simply one control's value."""

from collections.abc import Callable


class Linked:
    """Stands for a control in a view's `linked`. `write` raises InputError to refuse a text.

    A text that `needs_trust` names a file or code. It is written only for a trusted visitor, who
    has confirmed the link. The entries that follow it in `linked` are then written again.
    """

    def __init__(
        self, read: Callable[[], str], write: Callable[[str], None], needs_trust: bool = False
    ) -> None:
        self._read, self._write, self.needs_trust = read, write, needs_trust

    @property
    def value(self) -> str:
        return self._read()

    @value.setter
    def value(self, text: str) -> None:
        self._write(text)
