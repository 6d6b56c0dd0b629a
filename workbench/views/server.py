"""The web server of `workbench serve`."""

import ipaddress
import secrets
import signal
import socket
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from html import escape
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import panel as pn
import psutil
from panel.auth import BasicAuthProvider
from panel.io.server import get_server
from tornado.web import RedirectHandler

from workbench.core.errors import InputError
from workbench.views.common.assets import ASSETS
from workbench.views.guest_queue import shared_queue
from workbench.views.page import build_page, prepare_server
from workbench.views.private_api import MAX_MESSAGE_BYTES
from workbench.views.visitors import carries_token, server_token, with_token

_MAX_BODY_BYTES = 100_000  # Only the login form has one. Tornado would gather 100 MB from anybody.
_OPENING_SECONDS = 120


def serve_page(
    address: str,
    port: int,
    password: str,
    show: bool,
    announce: Callable[[list[str]], None],
    query: str = "",
) -> None:
    """Serves the page until Ctrl-C or SIGTERM. `announce` is given the links to it, of which the
    host's has the `query`.
    """
    shared_queue(), server_token()  # Wrong values are refused now, not at the first visit.
    hosts, port = _hosts_at(address), _free_port(address, port)
    server = get_server(
        {"/": build_page},
        # `panel serve` has the page there, and a link should open under either command.
        extra_patterns=[("/app", RedirectHandler, {"url": "./", "permanent": False})],
        title="RL workbench",
        address=address,
        port=port,
        location=False,  # `Link` keeps the URL, so Panel need not mirror it for each page.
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
    prepare_server()
    server.start()
    urls = [f"http://{host}:{port}/" for host in hosts]
    link = with_token(urls[0]) + f"&{query}" * bool(query)
    announce([link, *urls[1:]])
    with ExitStack() as opening:
        if show:
            with suppress(OSError):  # The link is printed, too.
                webbrowser.open(opening.enter_context(_forwarding_page(link)).as_uri())
            loop.call_later(_OPENING_SECONDS, opening.close)
        loop.start()


@contextmanager
def _forwarding_page(link: str) -> Iterator[Path]:
    """A private file that leads to the link, since any account can read a browser's arguments.

    It lies in the home folder, because a browser from a snap cannot read the temporary one.
    """
    with NamedTemporaryFile("w", prefix="workbench-", suffix=".html", dir=Path.home()) as file:
        file.write(f'<!DOCTYPE html><meta http-equiv="refresh" content="0; url={escape(link)}">')
        file.flush()
        yield Path(file.name)


def _hosts_at(address: str) -> list[str]:
    """Returns the hosts that visitors can type: for 0.0.0.0, all the machine's, loopback first."""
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
    login = _PasswordOrToken(login_template=form, logout_template=form)  # type: ignore[no-untyped-call]
    return {"auth_provider": login, "cookie_secret": secrets.token_urlsafe(32)}


class _PasswordOrToken(BasicAuthProvider):
    """Panel's login form, which the holder of the token need not fill in."""

    @property
    def get_user(self) -> Callable[[Any], str | None]:
        logged_in = super().get_user

        def user_of(handler: Any) -> str | None:
            cookies = {name: cookie.value for name, cookie in handler.request.cookies.items()}
            is_host = carries_token(handler.request.arguments, cookies)
            return logged_in(handler) or ("host" if is_host else None)

        return user_of
