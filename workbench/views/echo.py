"""Tells whether the browser keeps up. Its own buffers hide that from the socket."""

import panel as pn
from bokeh.models import CustomJS, Spacer

_MOST_UNANSWERED = 2
_POLLS_PER_PING = 3


class Echo:
    def __init__(self) -> None:
        self._polls = 0
        self._ping, self._answer = Spacer(tags=[0], visible=False), Spacer(tags=[0])
        code = "setTimeout(() => { answer.tags = cb_obj.tags })"
        self._ping.js_on_change("tags", CustomJS(args={"answer": self._answer}, code=code))

    def may_send(self) -> bool:
        """Call it at each poll. A client that has never answered is not waited for."""
        (sent,), (seen,) = self._ping.tags, self._answer.tags
        if seen and sent - seen >= _MOST_UNANSWERED:
            return False
        self._polls += 1
        if self._polls % _POLLS_PER_PING == 0:
            self._ping.tags = [sent + 1]
        return True

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.pane.Bokeh(self._ping, margin=0)
