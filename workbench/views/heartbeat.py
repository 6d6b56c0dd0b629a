"""A heartbeat between the server and the browser.

It tells the server whether the browser keeps up and shows the tab, which the socket's buffers
hide. It tells the browser that the server is still there.
"""

import time

import panel as pn
from bokeh.models import CustomJS, Spacer

from workbench.views.common.assets import ASSETS

_MOST_UNANSWERED = 2
_PING_SECONDS = 0.3
_REPEAT_SECONDS = 5

_ANSWER = """
const reply = () => { if (!document.hidden) answer.tags = cb_obj.tags }
document.onvisibilitychange = reply
setTimeout(reply)
"""
_WATCH_CONNECTION = (ASSETS / "connection.js").read_text(encoding="utf-8")


class Heartbeat:
    """Pings the browser, which answers while it shows the tab."""

    def __init__(self) -> None:
        self._pinged_at = 0.0
        self._ping = Spacer(name="ping", tags=[0], visible=False)
        self._answer = Spacer(name="answer", tags=[0])
        self._ping.js_on_change("tags", CustomJS(args={"answer": self._answer}, code=_ANSWER))
        self._ping.js_on_change("tags", CustomJS(code=_WATCH_CONNECTION))

    def may_send(self) -> bool:
        """Pings if it is time, and says whether the browser keeps up. Call it at each poll."""
        (sent,), now = self._ping.tags, time.monotonic()
        keeps_up = self._answer.tags in ([sent - behind] for behind in range(_MOST_UNANSWERED))
        # A ping is lost if the connection drops for a moment, so there is always another.
        if now - self._pinged_at >= (_PING_SECONDS if keeps_up else _REPEAT_SECONDS):
            self._pinged_at, self._ping.tags = now, [sent + 1]
        return keeps_up

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.pane.Bokeh(self._ping, margin=0)
