"""A command that runs apart from the server, and the folder through which any server follows it.

No process id is ever stored, since another process may get it later. A launch is alive while its
keeper holds a lock, and is stopped by a file that the keeper looks for.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import workbench
from workbench.core.errors import InputError, writing
from workbench.core.files import replace_file, strict_json
from workbench.core.locks import hold, may_be_held
from workbench.runs.folder import LOCK, read_document

LAUNCHES = ".launches"
"""In a runs folder: the launches that are going on, and those that made no run."""
IN_RUN = "launch"
"""In a run's folder: the launch that made it, once that has ended."""
NOTES, OUTPUT, STOP, ENDING = "notes.json", "output.txt", "stop", "ending.json"

_SERVERS_OWN = ("WORKBENCH_TOKEN", "WORKBENCH_PASSWORD", "PANEL_", "BOKEH_")
_KEPT_WITHOUT_A_RUN = 20


class Ending(NamedTuple):
    """How a launch ended."""

    status: int | None
    """The command's exit status, or None if its keeper was killed too."""
    was_stopped: bool


def our_python(module: str) -> list[str]:
    """Gives the command that calls a module's `main` in this very copy of the package.

    Unlike with `-m` or PYTHONPATH, no file in the working folder shadows a library, and the user's
    script inherits no path of ours.
    """
    home = str(Path(workbench.__file__).parents[1])
    path = f"import sys; sys.path[:] = [*filter(None, sys.path)]; sys.path.insert(0, {home!r})"
    return [sys.executable, "-c", f"{path}; from {module} import main; main()"]


class Launch:
    """One start of a command. `keeper.py` is the process that writes its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def start(
        cls,
        root: Path,
        command: list[str],
        working_folder: Path,
        notes: Mapping[str, Any],
        variables: Mapping[str, str],
        after: "Launch | None" = None,
    ) -> "Launch":
        """Starts `command`, once `after` has ended, and returns at once.

        `root` is a runs folder, and `notes` are whatever the page needs to come back to it. The
        command gets the server's environment without its secrets, and then `variables`.
        """
        if sys.platform == "win32":
            raise InputError("Starting a script from the page needs Linux or macOS.")
        launch = cls(root / LAUNCHES / f"{time.time_ns()}-{os.getpid()}")
        for old in [each for each in launches_in(root) if each.ending()][_KEPT_WITHOUT_A_RUN:]:
            shutil.rmtree(old.folder, ignore_errors=True)
        inherited = {n: v for n, v in os.environ.items() if not n.startswith(_SERVERS_OWN)}
        places = [str(launch.folder), str(after.folder) if after else ""]
        with writing(root):
            launch.folder.mkdir(mode=0o700, parents=True)
            lock = (launch.folder / LOCK).open("wb")
        with lock:
            hold(lock.fileno())  # The keeper inherits it, so the launch never seems dead.
            with writing(root):
                replace_file(launch.folder / NOTES, strict_json(notes).encode(), durable=False)
            try:
                process = subprocess.Popen(
                    [*our_python("workbench.launching.keeper"), *places, *command],
                    cwd=working_folder,
                    env={**inherited, "PYTHONUNBUFFERED": "1", **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                shutil.rmtree(launch.folder, ignore_errors=True)
                raise InputError(f"It could not be started: {error}.") from error
        threading.Thread(target=process.wait, daemon=True).start()  # It forks, and ends at once.
        return launch

    @classmethod
    def of_run(cls, run: Path, name: str) -> "Launch | None":
        """Finds the launch of that name which made the run."""
        places = (run.parent / LAUNCHES / Path(name).name, run / IN_RUN) if name else ()
        return next((cls(place) for place in places if os.path.isfile(place / NOTES)), None)  # noqa: PTH113

    @property
    def started(self) -> float:
        """When it was started, in seconds since the epoch. It is 0 if its folder has moved."""
        with suppress(OSError):
            return (self.folder / NOTES).stat().st_mtime
        return 0.0

    @property
    def is_stopping(self) -> bool:
        return os.path.exists(self.folder / STOP)  # noqa: PTH110

    def notes(self) -> dict[str, Any]:
        with suppress(InputError):
            return read_document(self.folder / NOTES)
        return {}

    def output(self) -> str:
        with suppress(OSError), (self.folder / OUTPUT).open("rb") as file:
            return file.read(1_000_000).decode(errors="replace")
        return ""

    def ending(self) -> Ending | None:
        """Says how it ended, or gives None while it runs."""
        is_alive = may_be_held(self.folder / LOCK)  # First: it writes its ending before it dies.
        with suppress(InputError, TypeError):
            return Ending(**read_document(self.folder / ENDING))
        return None if is_alive else Ending(None, self.is_stopping)

    def stop(self) -> None:
        """Asks the keeper to end the command and all that it has started."""
        with writing(self.folder), suppress(FileNotFoundError):  # It has just ended.
            (self.folder / STOP).touch()


def launches_in(root: Path) -> list[Launch]:
    """Lists, newest first, the launches that are going on, and those that made no run."""
    with suppress(OSError):
        return [Launch(notes.parent) for notes in sorted(root.glob(f"{LAUNCHES}/*/{NOTES}"))][::-1]
    return []
