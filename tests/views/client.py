"""A browser tab without the browser: it sends and receives the page's own websocket messages."""

import asyncio
import html
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

from tornado.httpclient import AsyncHTTPClient, HTTPRequest
from tornado.websocket import websocket_connect

from tests.views.harness import TOKEN

GUEST = {}
HOST = {"Cookie": f"workbench-token-={TOKEN}"}
REMOTE = {"Host": "classroom.test"}
"""The connection stays on loopback. The name alone makes the visitor remote."""
_PATIENT = {"connect_timeout": 120, "request_timeout": 120}


def run(work):
    """Playwright may have a loop running on this thread."""
    with ThreadPoolExecutor() as apart:
        return apart.submit(asyncio.run, work).result()


async def log_in(url, password):
    """Returns the headers of a remote visitor who has."""
    form = {"method": "POST", "body": urlencode({"username": "student", "password": password})}
    address = f"http://{urlsplit(url).netloc}/login"
    request = HTTPRequest(address, headers=REMOTE, follow_redirects=False, **form, **_PATIENT)
    reply = await AsyncHTTPClient().fetch(request, raise_error=False)
    cookies = (cookie.split(";")[0] for cookie in reply.headers.get_list("Set-Cookie"))
    return REMOTE | {"Cookie": "; ".join(cookies)}


class Client:
    def __init__(self):
        self.models = {}
        """The attributes of each, by id."""
        self.updates = 0
        """How often the number of draws or steps has changed."""
        self.hidden = False
        self._status = self._ping = self._answer = self._query = None
        self._changed = asyncio.Event()
        self._numbers = itertools.count()

    @classmethod
    async def open(cls, url, headers=GUEST):
        client = cls()
        page = await AsyncHTTPClient().fetch(HTTPRequest(url, headers=headers, **_PATIENT))
        token = re.search(r'"token":"([^"]+)"', page.body.decode())[1]
        parts = urlsplit(url)
        socket = f"ws://{parts.netloc}{parts.path.rstrip('/')}/ws?{parts.query}"
        request = HTTPRequest(socket, headers=headers, **_PATIENT)
        client._socket = await websocket_connect(request, subprotocols=["bokeh", token])
        await client._receive()
        client._send("PULL-DOC-REQ", {})
        while "doc" not in (content := await client._receive()):
            pass
        client._learn(content["doc"]["roots"])
        client._event("document_ready")
        client._listening = asyncio.create_task(client._listen())
        return client

    def close(self):
        self._socket.close()

    @property
    def status(self):
        return _plain(self.models[self._status]["text"]) if self._status else ""

    @property
    def count(self):
        found = re.search(r"· ([\d,]+) (draw|of)", self.status)
        return int(found[1].replace(",", "")) if found else 0

    @property
    def query(self):
        """What a browser would show in its address bar, with & after the last part too."""
        return f"{self.models[self._query]['tags'][0]}&"

    @property
    def text(self):
        """Of all that it has been sent, shown or not."""
        names = ("text", "helper_text")
        said = (model.get(name) for model in self.models.values() for name in names)
        return "\n".join(_plain(words) for words in said if words and isinstance(words, str))

    async def until(self, condition, seconds=90):
        async def wait():
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        await asyncio.wait_for(wait(), seconds)

    async def sees(self, pattern):
        try:
            await self.until(lambda: re.search(pattern, self.text))
        except asyncio.TimeoutError:
            raise AssertionError(f"never saw {pattern!r} in:\n{self.text}") from None

    def options(self):
        return [model["options"] for model in self.models.values() if "options" in model]

    def has(self, label):
        return any(model.get("label") == label for model in self.models.values())

    def set(self, label, value):
        self._change(self._labelled(label)["data"]["id"], "value", value)

    def newest(self, component):
        """The properties of the newest Material component of that class."""
        model = next(m for m in reversed(self.models.values()) if m.get("class_name") == component)
        return self.models[model["data"]["id"]]

    def change(self, component, name, value):
        self._change(self.newest(component)["id"], name, value)

    async def send_buffers(self, *buffers):
        """As parts of one message that never ends. Returns once the server has hung up."""
        for part in ({"msgid": "0", "msgtype": "PATCH-DOC", "num_buffers": 10**6}, {}, {}):
            self._socket.write_message(json.dumps(part))
        for number, buffer in enumerate(buffers):
            self._socket.write_message(json.dumps({"id": str(number)}))
            self._socket.write_message(buffer, binary=True)
        await asyncio.wait_for(self._listening, 90)

    def press(self, label):
        self._event("dom_event", model={"id": self._labelled(label)["id"]}, node="click", data={})

    def tell(self, label, message, content=None):
        """What a control's `send_msg` does. `content` becomes the message's `data`."""
        data = {"data": {"type": "bytes", "data": {"id": "0"}}} if content else {}
        model = {"id": self._labelled(label)["id"]}
        self._event("data_event", content, model=model, data=_map(message | data))

    def hide(self, hidden):
        self.hidden = hidden
        self._answer_ping()

    def _labelled(self, label):
        holders = (model for model in reversed(self.models.values()) if "bundle" in model)
        return next(m for m in holders if self.models[m["data"]["id"]].get("label") == label)

    def _change(self, model, name, value):
        event = {"kind": "ModelChanged", "model": {"id": model}, "attr": name, "new": value}
        self._send("PATCH-DOC", {"events": [event]})

    def _event(self, name, buffer=None, **values):
        data = {"type": "event", "name": name, "values": _map(values)}
        event = {"kind": "MessageSent", "msg_type": "bokeh_event", "msg_data": data}
        self._send("PATCH-DOC", {"events": [event]}, buffer)

    def _send(self, kind, content, buffer=None):
        header = {"msgid": str(next(self._numbers)), "msgtype": kind}
        header |= {"num_buffers": 1} if buffer else {}
        for part in (header, {}, content, *([{"id": "0"}] if buffer else [])):
            self._socket.write_message(json.dumps(part))
        if buffer:
            self._socket.write_message(buffer, binary=True)

    async def _receive(self):
        """None once the connection has closed."""
        parts = []
        while len(parts) < 3 + (2 * parts[0].get("num_buffers", 0) if parts else 0):
            if (part := await self._socket.read_message()) is None:
                return None
            parts.append(part if parts else json.loads(part))
        return json.loads(parts[2])

    async def _listen(self):
        while (content := await self._receive()) is not None:
            before = self.count
            for event in content.get("events", []):
                if event["kind"] == "ModelChanged" and event["attr"] != "data":
                    self._learn(event["new"])
                    self._note(event["model"]["id"], {event["attr"]: event["new"]})
                    if event["model"]["id"] == self._ping:
                        self._answer_ping()
            self.updates += self.count != before
            self._changed.set()

    def _answer_ping(self):
        if not self.hidden and self._socket.protocol and not self._socket.protocol.is_closing():
            self._change(self._answer, "tags", self.models[self._ping]["tags"])

    def _learn(self, value):
        if isinstance(value, dict) and value.get("type") == "object" and "id" in value:
            self._note(value["id"], {"id": value["id"], **value.get("attributes", {})})
        if isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                self._learn(part)

    def _note(self, model, attributes):
        self.models.setdefault(model, {}).update(attributes)
        if re.search("class=&quot;status", str(attributes.get("text"))):
            self._status = model
        if attributes.get("name") in ("ping", "answer", "query"):
            setattr(self, f"_{attributes['name']}", model)


def _map(values):
    return {"type": "map", "entries": list(values.items())}


def _plain(markup):
    return html.unescape(re.sub("<[^>]*>", "", html.unescape(markup)))
