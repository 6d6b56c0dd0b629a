"""Who is looking at the page. Decided here alone, on the server."""

import ipaddress
from urllib.parse import urlsplit

import panel as pn

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


def is_local() -> bool:
    """On this machine, under a local name, and through no proxy.

    The name defeats DNS rebinding. Proxies and tunnels connect from loopback, but say so.
    """
    context = pn.state.curdoc.session_context if pn.state.curdoc else None
    request = getattr(context, "request", None)
    if request is None:
        return False
    if any(name.lower().startswith(_FORWARDING_HEADERS) for name in request.headers):
        return False
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
        names = [request.remote_ip, *([] if host == "localhost" else [host])]
        return all(ipaddress.ip_address(name).is_loopback for name in names)
    except ValueError:
        return False
