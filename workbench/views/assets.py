"""Finds the page's files: inside an installed package, or beside it in a checkout."""

import base64
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
ASSETS = next(
    folder for home in (_PACKAGE, _PACKAGE.parent) if (folder := home / "assets/page").is_dir()
)


def inline_script(name: str) -> str:
    """As a URL, since `panel serve` has no route to our files."""
    return f"data:text/javascript;base64,{base64.b64encode((ASSETS / name).read_bytes()).decode()}"
