"""Who is looking at the page, and what they may do. This is decided here alone, on the server.

Whoever has the server's token is the host, and may run code. An address proves nothing: other
accounts on the machine, tunnels and proxies all look local.
"""

import functools
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import panel as pn
from bokeh.models import CustomJS

from workbench.core.errors import InputError
from workbench.views.common.text import Text

TOKEN_ARGUMENT = "token"
TOKEN_COOKIE = "workbench-token-"
"""The port follows, because browsers send a cookie to all ports of a host."""
_VARIABLE = "WORKBENCH_TOKEN"
_TOKEN = r"[A-Za-z0-9_-]{16,}"


_FORWARDING_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_SESSION_ARGUMENTS = {"bokeh-session-id", "bokeh-token"}
_BROWSER_COOKIE = "workbench-browser"

# `panel serve` lets an app set no header, so the browser sets the cookies itself.
_REMEMBER = f"""
const secure = location.protocol == "https:" ? "; Secure" : ""
const keep = (name, value) => {{
  document.cookie = `${{name}}=${{value}}; Path=${{location.pathname}}; SameSite=Lax${{secure}}`
}}
keep("{_BROWSER_COOKIE}", browser)
if (token) keep(`{TOKEN_COOKIE}${{location.port}}`, token)
const url = new URL(location)
if (url.searchParams.has("{TOKEN_ARGUMENT}")) {{
  url.searchParams.delete("{TOKEN_ARGUMENT}")
  history.replaceState(null, "", url)
}}
// After a restart, the new token may be opened in any tab. This one then follows its link again.
// The server says which token it was sent, since the new one may have come while the page loaded.
const link = location.href
if (outdated) {{
  const timer = setInterval(() => {{
    if (document.cookie.includes(outdated)) return
    clearInterval(timer)
    location.replace(link)
  }}, 500)
}}
"""


_WHERE = "open the link with the token, which the server has printed in its terminal."
_WRONG = "The token in this link is wrong, or from an earlier start of the server."

_printed: set[str] = set()
"""Which forms have been printed: the whole `link`, or only its `query`."""


@functools.cache
def server_token() -> str:
    """Returns the token, which is new at each start unless the host has chosen one."""
    token = os.environ.get(_VARIABLE, "").strip() or secrets.token_hex(24)
    if not re.fullmatch(_TOKEN, token):
        raise InputError(
            f"{_VARIABLE} must be 16 or more letters, digits, - or _. "
            "`openssl rand -hex 24` makes one."
        )
    return token


def with_token(url: str) -> str:
    return f"{url}?{TOKEN_ARGUMENT}={server_token()}"


def carries_token(arguments: Mapping[str, list[bytes]], cookies: Mapping[str, str]) -> bool:
    """Whether a request has it in its link, or in the cookie that an earlier visit left."""
    offered = [*arguments.get(TOKEN_ARGUMENT, [])]
    offered += [text.encode() for name, text in cookies.items() if name.startswith(TOKEN_COOKIE)]
    return any(hmac.compare_digest(each, server_token().encode()) for each in offered)


def may_visit() -> bool:
    """A visitor from another machine needs the token or the password."""
    return _request() is None or is_local() or has_token() or _is_logged_in()


def may_run_code() -> bool:
    """Loading code and naming a file need the token, or a login if the host allows that."""
    if not allows_code() or _may_be_shared():
        return False
    return has_token() or (_is_logged_in() and _is_on("WORKBENCH_ALLOW_CODE"))


def allows_code() -> bool:
    return not _is_on("WORKBENCH_NO_CODE")


def has_token() -> bool:
    request = _request()
    return request is not None and carries_token(request.arguments, request.cookies)


def offers_token() -> bool:
    """Whether the link holds a token, right or wrong."""
    return TOKEN_ARGUMENT in getattr(_request(), "arguments", ())


def remember_browser() -> str:
    """Leaves cookies, so that trust and a guest's runs outlast a reload, and takes the token out
    of the address bar, from where links are copied. Returns this browser's random name.
    """
    given = getattr(_request(), "cookies", {}).get(_BROWSER_COOKIE, "")
    browser = given if re.fullmatch("[0-9a-f]{32}", given) else secrets.token_hex(16)
    if document := pn.state.curdoc:
        token = server_token() if has_token() and not _may_be_shared() else ""
        outdated = "" if _may_be_shared() else _outdated_token()
        arguments = {"browser": browser, "token": token, "outdated": outdated}
        script = CustomJS(args=arguments, code=_REMEMBER)
        document.js_on_event("document_ready", script)
    return browser


def _outdated_token() -> str:
    """Returns the token of an earlier server on this port, if the browser holds only that."""
    request = _request()
    port = str(getattr(request, "host", "")).rpartition(":")[2]
    cookie = TOKEN_COOKIE + (port if port.isdecimal() else "")
    held: str = getattr(request, "cookies", {}).get(cookie, "")
    return held if re.fullmatch(_TOKEN, held) and not has_token() else ""


def _is_logged_in() -> bool:
    has_login = bool(pn.config.basic_auth or pn.config.oauth_provider)
    return has_login and pn.state.user not in (None, "", "guest")


def _may_be_shared() -> bool:
    """Whether the link names its session or embeds the page, so that its author could join."""
    request = _request()
    named = _SESSION_ARGUMENTS & set(getattr(request, "query_arguments", ()))
    return bool(named) or str(getattr(request, "path", "")).endswith("/autoload.js")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def address() -> str:
    """Returns the visitor's IP address. Everyone behind one proxy has the same."""
    return str(getattr(_request(), "remote_ip", ""))


def own_url() -> str:
    """The page's address, from the server's own socket: a Host header could name any site."""
    request = _request()
    try:
        host, port = request.connection.stream.socket.getsockname()[:2]
    except (AttributeError, OSError, ValueError):  # No request, a websocket or a Unix socket.
        return ""
    host = f"[{host}]" if ":" in host else host
    return f"{request.connection.context.protocol}://{host}:{port}{request.path}"


def _request() -> Any:
    context = pn.state.curdoc.session_context if pn.state.curdoc else None
    return getattr(context, "request", None)


def is_local() -> bool:
    """Whether the visitor is on this machine, under a local name, with no visible proxy.

    The name defeats DNS rebinding. No browser speaks HTTP/1.0, but nginx does by default. A proxy
    can still pass for local, so this gives no more than a guest's rights.
    """
    if (request := _request()) is None or request.version == "HTTP/1.0":
        return False
    if any(name.lower().startswith(_FORWARDING_HEADERS) for name in request.headers):
        return False
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
        names = [request.remote_ip, *([] if host == "localhost" else [host])]
        return all(ipaddress.ip_address(name).is_loopback for name in names)
    except ValueError:
        return False


def print_link_once() -> None:
    """Prints the link with the token at the first visit, before which `panel serve` cannot."""
    url = own_url()
    form = "link" if url else "query"
    if not _printed & {"link", form}:
        _printed.add(form)
        how = "open" if url else "add this to the page's address:"
        print(f"To run your own code in the workbench, {how} {with_token(url)}", flush=True)


def guests_notice() -> list[Any]:
    """Returns a hint for a host who came without the token, and nothing for a student."""
    if has_token() or not allows_code() or not (is_local() or offers_token()):
        return []
    if _outdated_token() and not offers_token():
        notice = Text("verdict")
        detail = f"For your own code, files and runs, {_WHERE} This tab then goes on by itself."
        notice.show_verdict("warn", "The server has restarted, and has a new token.", detail)
        return [notice.__panel__()]
    cause = _WRONG if offers_token() else "You are a guest."
    return [Text("hint", f"{cause} For your own code, files and runs, {_WHERE}").__panel__()]


def refusal() -> Text:
    notice = Text("verdict")
    notice.show_verdict(
        "warn",
        _WRONG if offers_token() else "From another machine, this page needs its token.",
        f"If you started the server, {_WHERE} Students need a class password: "
        "see `workbench serve --help`.",
    )
    return notice
