"""Temporary files that do not pile up, even if their process is killed.

Their owner holds a lock on them, which the system releases however it ends. The next process to
come by removes those that nobody holds.
"""

import os
import shutil
import stat
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.core.errors import is_out_of_room, writing
from workbench.core.locks import hold, may_be_held

GRACE_SECONDS = 60
"""Covers the moment between making a file and locking it."""


class ScratchFolder(tempfile.TemporaryDirectory[str]):
    def __init__(self, purpose: str) -> None:
        with writing("the temporary folder (TMPDIR)"):
            remove_abandoned(Path(tempfile.gettempdir()), "workbench-*.scratch")
            super().__init__(".scratch", f"workbench-{purpose}-")
            if sys.platform != "win32":
                descriptor = os.open(self.name, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                hold(descriptor)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if isinstance(error, OSError) and is_out_of_room(error):
            with writing(f"the temporary folder {Path(self.name).parent} (TMPDIR)"):
                raise error


def remove_abandoned(folder: Path, pattern: str) -> None:
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):
                facts = path.lstat()
                if time.time() - facts.st_mtime < GRACE_SECONDS or may_be_held(path):
                    continue
                if stat.S_ISDIR(facts.st_mode):
                    shutil.rmtree(path)
                else:
                    path.unlink()
