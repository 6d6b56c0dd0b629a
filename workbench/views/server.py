"""The web server of `workbench serve`."""

import signal
import socket
import webbrowser
from collections.abc import Callable
from typing import Any

from panel.io.server import get_server

from workbench.errors import InputError
from workbench.views.page import build_page

ADDRESS = "127.0.0.1"


def serve_page(port: int, show: bool, announce: Callable[[str], None]) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    try:
        with socket.create_server((ADDRESS, port)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(
            f"Port {port} is in use or not allowed. Choose another with --port."
        ) from error
    server = get_server(
        {"/": build_page},
        address=ADDRESS,
        port=port,
        websocket_origin=[f"{ADDRESS}:{port}", f"localhost:{port}"],
    )
    loop: Any = server.io_loop
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.asyncio_loop.call_soon_threadsafe(loop.stop))
    server.start()
    url = f"http://{ADDRESS}:{port}/"
    announce(url)
    if show:
        webbrowser.open(url)
    loop.start()
