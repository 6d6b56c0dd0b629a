"""Finds the page's files: inside an installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
ASSETS = next(
    folder for home in (_PACKAGE, _PACKAGE.parent) if (folder := home / "assets/page").is_dir()
)
