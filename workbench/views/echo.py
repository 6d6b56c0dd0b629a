"""Tells whether the browser keeps up. Its own buffers hide that from the socket."""

import param
from panel.custom import JSComponent

_MOST_UNANSWERED = 2
_POLLS_PER_PING = 3


class Echo(JSComponent):
    sent = param.Integer(0)
    seen = param.Integer(0)

    _esm = """
    export function render({model}) {
      const answer = () => setTimeout(() => { model.seen = model.sent })
      model.on("sent", answer)
      answer()
    }"""

    def __init__(self) -> None:
        super().__init__(width=0, height=0, margin=0)  # type: ignore[no-untyped-call]
        self._polls = 0

    def may_send(self) -> bool:
        """Call it at each poll. A client that has never answered is not waited for."""
        if self.seen and self.sent - self.seen >= _MOST_UNANSWERED:
            return False
        self._polls += 1
        if self._polls % _POLLS_PER_PING == 0:
            self.sent += 1
        return True
