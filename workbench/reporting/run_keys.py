"""How a link names a run: `NAME~DIGEST`, its folder's name and a digest of the folder above.

The key gives away no path, tells apart runs of one name in two folders, and outlasts renaming the
run in the page. `RunIndex.find` turns it back into a folder.
"""

import functools
import hashlib
import os
import re
from pathlib import Path, PurePath
from urllib.parse import quote, unquote_to_bytes


@functools.lru_cache(1024)
def folder_digest(root: PurePath) -> str:
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:8]


def run_key(folder: PurePath) -> str:
    """Gives the run's key, which has no comma or slash, so that a link can list several."""
    return f"{quote(os.fsencode(folder.name), safe='')}~{folder_digest(folder.parent)}"


def split_key(key: str) -> tuple[str, str]:
    """Gives a key's folder name and digest. A link may also give the name alone.

    The name is empty unless it is that of a folder directly inside another, and not a hidden one.
    """
    name, digest = key, ""
    if parts := re.fullmatch(r"([!-~]+)~([0-9a-f]{8})", key):
        name, digest = os.fsdecode(unquote_to_bytes(parts[1])), parts[2]
    is_plain = Path(name).name == name and not name.startswith(".") and "\0" not in name
    return name * is_plain, digest
