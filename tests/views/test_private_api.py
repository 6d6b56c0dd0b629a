"""The installed Bokeh and Panel have the private parts that we use, and no other module uses any.

What each use achieves is tested on a real server, in test_guests.py and test_sharing.py.
"""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import bokeh
import numpy as np
import panel as pn
import panel_material_ui as pmui
import pytest
from bokeh.document import Document
from bokeh.models import ColumnDataSource, Spacer
from bokeh.protocol import Protocol
from bokeh.protocol.receiver import Receiver
from bokeh.server.connection import ServerConnection
from bokeh.server.session import ServerSession
from tornado.ioloop import IOLoop

from tests.views.client import run
from workbench.views import private_api
from workbench.views.common.assets import ASSETS


def test_a_receiver_shows_the_message_that_it_is_gathering():
    async def gather():
        receiver = Receiver(Protocol())
        header = '{"msgid": "0", "msgtype": "PATCH-DOC", "num_buffers": 2}'
        for frame in (header, "{}", "{}", '{"id": "0"}', b"abc"):
            await private_api._filtered_consume(receiver, frame)
        return [bytes(buffer.data) for buffer in receiver._partial.buffers]

    assert run(gather()) == [b"abc"]


@pytest.mark.parametrize(("length", "buffers"), [(3, 0), (100_000, 1)])
def test_all_changes_of_a_refresh_arrive_in_one_message(length, buffers):
    document, source, sent = Document(), ColumnDataSource({"x": []}), []
    document.add_root(spacer := Spacer(tags=[source]))
    browser = Document.from_json(document.to_json(deferred=False))

    def change():
        spacer.width, source.data = 7, {"x": np.arange(float(length))}

    def add_a_model():
        spacer.tags = [source, ColumnDataSource(name="new")]

    async def send_message(message):
        sent.append(message)

    async def serve():
        session = ServerSession("id", document, IOLoop.current())
        context = SimpleNamespace(session=session)
        document._session_context = lambda: context
        ServerConnection(Protocol(), SimpleNamespace(send_message=send_message), None, session)
        for each in (change, add_a_model, lambda: None):
            await private_api.send_as_one_message(document, each)

    run(serve())
    assert [len(message.buffers) for message in sent] == [buffers, 0]
    for message in sent:
        message.apply_to_document(browser)
    (copy,) = browser.roots
    assert (copy.width, copy.tags[0].data["x"][-1], copy.tags[1].name) == (7, length - 1, "new")


def test_an_upload_button_has_the_handler_that_we_replace():
    assert "upload_event" in inspect.getsource(pmui.FileInput._handle_msg)
    assert callable(pmui.FileInput._send_msg)


def test_bokehjs_has_what_our_script_names():
    library = (Path(bokeh.__file__).parent / "server/static/js/bokeh.js").read_text("utf-8")
    modules = re.findall(r'require\("(.+?)"\)\.(\w+)', (ASSETS / "bokeh.js").read_text("utf-8"))
    members = ("_after_resize()", "_after_layout()", "compute_layout()", "is_managed", "events_el")
    wanted = [*members, *(f'"{path}"' for path, _ in modules), *(f"class {c} " for _, c in modules)]
    assert (len(modules), [name for name in wanted if name not in library]) == (4, [])


def test_panel_bundles_the_editor():
    path = private_api.ace_url().partition("static/extensions/panel/")[2]
    assert (Path(pn.__file__).parent / "dist" / path).is_file()


def test_no_other_view_reaches_into_an_object():
    own = Path(private_api.__file__)
    views = next(folder for folder in own.parents if folder.name == "views")
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for path in {*views.rglob("*.py")} - {own}
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_(?!_|replace$|asdict$|fields$)\w+", node.attr)
        and ast.unparse(node.value) not in ("self", "cls")
    ]
    assert found == []
