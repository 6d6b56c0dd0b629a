"""Who is looking at the page. Decided here alone, on the server."""

import ipaddress
import os
from typing import Any
from urllib.parse import urlsplit

import panel as pn

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_SESSION_ARGUMENTS = {"bokeh-session-id", "bokeh-token"}


def may_run_code() -> bool:
    """Loading Python and naming a file are for local visitors, or logged-in ones if allowed."""
    if _is_on("WORKBENCH_NO_CODE") or _may_be_shared():
        return False
    has_login = bool(pn.config.basic_auth or pn.config.oauth_provider)
    logged_in = has_login and pn.state.user not in (None, "", "guest")
    return is_local() or (logged_in and _is_on("WORKBENCH_ALLOW_CODE"))


def _may_be_shared() -> bool:
    """Whoever wrote a link that names its session, or embeds the page, can join that session."""
    request = _request()
    named = _SESSION_ARGUMENTS & set(getattr(request, "query_arguments", ()))
    return bool(named) or str(getattr(request, "path", "")).endswith("/autoload.js")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def address() -> str:
    """As the connection shows it. Everyone behind one proxy has the same."""
    return str(getattr(_request(), "remote_ip", ""))


def _request() -> Any:
    context = pn.state.curdoc.session_context if pn.state.curdoc else None
    return getattr(context, "request", None)


def is_local() -> bool:
    """On this machine, under a local name, and through no proxy.

    The name defeats DNS rebinding. Proxies and tunnels connect from loopback, but say so.
    """
    if (request := _request()) is None:
        return False
    if any(name.lower().startswith(_FORWARDING_HEADERS) for name in request.headers):
        return False
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
        names = [request.remote_ip, *([] if host == "localhost" else [host])]
        return all(ipaddress.ip_address(name).is_loopback for name in names)
    except ValueError:
        return False
