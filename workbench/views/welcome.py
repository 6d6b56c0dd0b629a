"""Tells the host where the token is, and a visitor without it what they lack."""

from typing import Any

from workbench.views.access import with_token
from workbench.views.text import Text
from workbench.views.visitors import allows_code, has_token, is_local, offers_token, own_url

_WHERE = "open the link with the token, which the server has printed in its terminal."
_WRONG = "The token in this link is wrong, or from an earlier start of the server."

_printed: set[str] = set()
"""Which forms have been printed: the whole `link`, or only its `query`."""


def print_link_once() -> None:
    """For `panel serve`, which runs none of our code before the first visit."""
    url = own_url()
    form = "link" if url else "query"
    if not _printed & {"link", form}:
        _printed.add(form)
        how = "open" if url else "add this to the page's address:"
        print(f"To run your own code in the workbench, {how} {with_token(url)}", flush=True)


def guests_notice() -> list[Any]:
    """For the host who came without the token. A student has no use for it."""
    if has_token() or not allows_code() or not (is_local() or offers_token()):
        return []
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
