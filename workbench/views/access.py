"""The server's token. Whoever has it is the host, and may run code.

An address proves nothing: other accounts on the machine, tunnels and proxies all look local.
"""

import functools
import hmac
import os
import re
import secrets
from collections.abc import Mapping

from workbench.core.errors import InputError

TOKEN_ARGUMENT = "token"
TOKEN_COOKIE = "workbench-token-"
"""The port follows, because browsers send a cookie to all ports of a host."""
_VARIABLE = "WORKBENCH_TOKEN"


@functools.cache
def server_token() -> str:
    """New at each start, unless the host has chosen one."""
    token = os.environ.get(_VARIABLE, "").strip() or secrets.token_hex(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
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
