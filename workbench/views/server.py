"""The web server of `workbench serve`."""

import ipaddress
import secrets
import signal
import socket
import webbrowser
from collections.abc import Callable
from typing import Any

import panel as pn
import psutil
from panel.io.server import get_server

from workbench.errors import InputError
from workbench.views.assets import ASSETS
from workbench.views.intake import MAX_MESSAGE_BYTES
from workbench.views.page import build_page
from workbench.views.seats import shared_seats
from workbench.views.tuning.shortcuts import tune

_MAX_BODY_BYTES = 100_000  # Only the login form has one. Tornado would gather 100 MB from anybody.


def serve_page(
    address: str, port: int, password: str, show: bool, announce: Callable[[list[str]], None]
) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    shared_seats()  # A wrong number is refused now, not at the first visit.
    hosts, port = _hosts_at(address), _free_port(address, port)
    server = get_server(
        {"/": build_page},
        title="RL workbench",
        address=address,
        port=port,
        websocket_origin=[f"{host}:{port}" for host in (*hosts, "localhost")],
        websocket_max_message_size=MAX_MESSAGE_BYTES,
        http_server_kwargs={"max_body_size": _MAX_BODY_BYTES},
        # When a whole class arrives at once, a page may wait this long for its websocket.
        unused_session_lifetime_milliseconds=45_000,
        **_login(password),
    )
    loop: Any = server.io_loop
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.asyncio_loop.call_soon_threadsafe(loop.stop))
    tune()
    server.start()
    urls = [f"http://{host}:{port}/" for host in hosts]
    announce(urls)
    if show:
        webbrowser.open(urls[0])
    loop.start()


def _hosts_at(address: str) -> list[str]:
    """What visitors can type. For 0.0.0.0 that is each address of the machine, loopback first."""
    if not ipaddress.IPv4Address(address).is_unspecified:
        return [address]
    cards = psutil.net_if_addrs().values()
    found = [entry.address for card in cards for entry in card if entry.family == socket.AF_INET]
    return list(dict.fromkeys(["127.0.0.1", *found]))


def _free_port(address: str, port: int) -> int:
    try:
        with socket.create_server((address, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Port {port} is in use or not allowed at {address}. Choose another with --port."
        ) from error


def _login(password: str) -> dict[str, Any]:
    if not password:
        return {}
    # As `panel serve` does. It tells `visitors` of the login.
    pn.config.basic_auth = password  # type: ignore[misc]
    form = str(ASSETS / "login.html")  # Panel's own fetches its pictures from the internet.
    return {
        "basic_auth": password,
        "cookie_secret": secrets.token_urlsafe(32),
        "login_template": form,
        "logout_template": form,
    }
